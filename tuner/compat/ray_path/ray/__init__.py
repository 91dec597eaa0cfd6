"""nestune under the name `ray`. `tuner.install_ray_alias()` puts this package on `sys.path`."""

import sys

import runtime
from tuner.compat.aliases import forward_attributes

__version__ = "2.61.0"  # The release whose API nestune follows; libraries compare it.
forward_attributes(sys.modules[__name__], runtime)
