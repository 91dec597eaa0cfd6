"""On a command's PYTHONPATH: replaces itself with the installed `wandb`, whose logs then become reports."""

import importlib
import os
import sys

_search_path = sys.path[:]
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    del sys.modules["wandb"]
    _wandb = importlib.import_module("wandb")
finally:
    sys.path[:] = _search_path
importlib.import_module("tuner.integration.command.wandb_capture").patch_wandb(_wandb)
