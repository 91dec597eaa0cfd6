"""What differs between operating systems, behind one interface. NESTUNE_PORTABLE=1 selects macOS's on Linux."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or (sys.platform == "linux" and os.environ.get("NESTUNE_PORTABLE", "0") in ("", "0")):
    from runtime.system.linux import *  # noqa: F403
else:
    from runtime.system.portable import *  # noqa: F403
