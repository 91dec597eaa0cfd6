"""`python -m tuner` is the `nestune` command."""

import sys

from tuner.ui.cli.main import main

sys.exit(main())
