"""The `searchers` package under Ray's name for it."""

import sys

import searchers
from searchers import *  # noqa: F403
from tuner.compat.aliases import forward_attributes

__path__: list[str] = []  # Ray's submodules are aliases in tuner.compat.
forward_attributes(sys.modules[__name__], searchers)
