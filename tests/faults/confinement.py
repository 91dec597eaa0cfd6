"""Lets a process exhaust a disk and its process slots without touching the machine's own."""

import os
import pwd
import resource
import subprocess
import sys

import psutil

SETUP_SCRIPT = (
    'mount -t tmpfs -o size=8m none "$0" && mount -t tmpfs -o size=8m none /dev/shm'
    ' && ip link set lo up && exec "$@"'
)


def build_confinement_prefix(base_directory):
    """Return a command prefix that provides, as far as the machine allows:

    - a network namespace with only the loopback interface;
    - a small tmpfs at base_directory/disk and another at /dev/shm, which no other process sees;
    - for root, to whom RLIMIT_NPROC doesn't apply, an unused uid. It can still read an interpreter in root's home.
    """
    (base_directory / "disk").mkdir()
    root_mapping = ["--map-root-user"] if os.geteuid() else []
    prefix = _test_prefix(
        ["unshare", *root_mapping, "--mount", "--net", "sh", "-c", SETUP_SCRIPT, base_directory / "disk"]
    )
    if os.geteuid():
        return prefix
    used_uids = {user.pw_uid for user in pwd.getpwall()}
    used_uids |= {uids.real for process in psutil.process_iter(["uids"]) if (uids := process.info["uids"])}
    uid = max(set(range(50_000, 60_000)) - used_uids)
    read_capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    if user_prefix := _test_prefix(
        ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *read_capability]
    ):
        for directory in (base_directory, base_directory / "disk"):
            os.chown(directory, uid, uid)
    return prefix + user_prefix


def _test_prefix(prefix):
    try:
        subprocess.run([*prefix, sys.executable, "-S", "-c", ""], capture_output=True, check=True)
    except OSError, subprocess.CalledProcessError:
        return []
    return prefix


def is_process_limit_enforced():
    original_limits = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, original_limits[1]))
    try:
        subprocess.run(["true"])
    except BlockingIOError:
        return True
    else:
        return False
    finally:
        resource.setrlimit(resource.RLIMIT_NPROC, original_limits)
