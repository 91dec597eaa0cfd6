"""The environment of a fit: package versions and the git commit."""

import contextlib
import os
import sys
from functools import cache

_GIT_TIMEOUT_S = 5


@cache
def get_package_versions() -> dict[str, str]:
    """Read versions from the names of `.dist-info` directories. `importlib.metadata` is slower than many fits."""
    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    for directory in sys.path:
        with contextlib.suppress(OSError):
            for entry in sorted(os.listdir(directory)):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions.setdefault(name.lower().replace("_", "-"), version)
    return versions


def get_git_commit(launch_directory: str) -> str | None:
    """Return the commit of the checkout that contains `launch_directory`, or else the script."""
    for start in (launch_directory, sys.path[0] if sys.path else ""):
        directory = os.path.abspath(start)
        while not os.path.exists(f"{directory}/.git") and directory != "/":
            directory = os.path.dirname(directory)
        for marker in (".git/logs/HEAD", ".git"):  # A commit changes their modification time.
            with contextlib.suppress(OSError):
                return _read_head_commit(directory, os.stat(f"{directory}/{marker}").st_mtime_ns)
    return None


@cache
def _read_head_commit(checkout: str, cache_key: int) -> str | None:
    import subprocess

    command = ["git", "-C", checkout, "rev-parse", "HEAD"]
    try:
        process = subprocess.run(command, capture_output=True, timeout=_GIT_TIMEOUT_S)
    except OSError, subprocess.TimeoutExpired:
        return None
    return process.stdout.decode().strip() if process.returncode == 0 else None
