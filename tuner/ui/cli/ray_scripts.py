"""`nestune run-ray`."""

import os
import sys
from importlib import resources
from typing import NoReturn


def run_script(script: str, arguments: list[str]) -> NoReturn:
    """Replace this process with `python script arguments`, with nestune's `ray` package first on its path."""
    os.stat(script)  # Raises the error that names a missing script.
    ray_directory = str(resources.files("tuner") / "compat/ray_path")
    python_path = os.pathsep.join(filter(None, [ray_directory, os.environ.get("PYTHONPATH")]))
    os.execve(
        sys.executable, [sys.executable, "--", script, *arguments], os.environ | {"PYTHONPATH": python_path}
    )
