"""Limits and usage of this process's control groups and their ancestors, in cgroup v1 or v2."""

import os
import re
from typing import NamedTuple

from runtime.system.kernel_files import parse_field, read_file

PROC_SELF = "/proc/self"
UNLIMITED = 1 << 60  # Version 1 writes "no limit" as nearly 2**63.
# A line of mountinfo. The groups are the root, the mount point, the file system type and its options.
_MOUNT_PATTERN = r"(?m)^(?:[^ \n]+ ){3}([^ \n\0]+) ([^ \n\0]+) .* - (cgroup2?) .* (.+)"


class MemoryCgroup(NamedTuple):
    """One cgroup of the memory controller."""

    directory: str
    version: int
    limit_bytes: int | None
    source: str

    def read_used_bytes(self) -> int:
        """Return the memory that the kernel cannot reclaim, which excludes the page cache."""
        stat = read_file(f"{self.directory}/memory.stat")
        if self.version == 1:
            cache = parse_field(stat, b"total_active_file ") + parse_field(stat, b"total_inactive_file ")
            return parse_field(stat, b"total_rss ") + max(0, parse_field(stat, b"total_cache ") - cache)
        cache = sum(
            parse_field(stat, name) for name in (b"active_file ", b"inactive_file ", b"slab_reclaimable ")
        )
        return (_read_integer(f"{self.directory}/memory.current") or 0) - cache


def read_oom_kill_count(groups: list[MemoryCgroup]) -> int:
    """Return the number of processes that the kernel has killed for lack of memory in the first of `groups`.

    In version 2, a cgroup without the memory controller has no counter, and its nearest ancestor counts for it.
    """
    for group in groups:
        name = "memory.oom_control" if group.version == 1 else "memory.events"
        if events := read_file(f"{group.directory}/{name}"):
            return parse_field(events, b"oom_kill ")
    return 0


def list_memory_cgroups() -> list[MemoryCgroup]:
    """Return this process's memory cgroup, followed by its ancestors."""
    version, directories = _find_directories("memory")
    groups = []
    for directory in directories:
        # Above memory.high a job is throttled until it makes almost no progress, so that is a limit too.
        names = ["memory.limit_in_bytes"] if version == 1 else ["memory.max", "memory.high"]
        limits = [(_read_integer(f"{directory}/{name}"), name) for name in names]
        if version == 1 and directory == directories[-1]:  # Covers the ancestors that a container hides.
            stat = read_file(f"{directory}/memory.stat")
            limits.append((parse_field(stat, b"hierarchical_memory_limit "), "memory.stat"))
        finite_limits = [(limit, name) for limit, name in limits if limit and limit < UNLIMITED]
        limit, name = min(finite_limits) if finite_limits else (None, "")
        groups.append(MemoryCgroup(directory, version, limit, f"the cgroup's {directory}/{name}"))
    return groups


def read_cpu_quotas() -> list[tuple[float, str]]:
    """Return each CPU quota on this process, in CPUs, with its source."""
    version, directories = _find_directories("cpu")
    quotas = []
    for directory in directories:
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        words = b" ".join(read_file(f"{directory}/{name}") for name in names).split()
        if len(words) == 2 and all(map(bytes.isdigit, words)) and int(words[1]):  # Otherwise "max" or -1.
            quotas.append((int(words[0]) / int(words[1]), f"the cgroup's {directory}/{names[0]}"))
    return quotas


def _find_directories(controller: str) -> tuple[int, list[str]]:
    """Both versions can be mounted at once. A controller that version 1 lists belongs to version 1."""
    rows = re.findall(r"(?m)^\d+:([^:\n]*):([^\n\0]*)", os.fsdecode(read_file(f"{PROC_SELF}/cgroup")))
    paths = {name: path for controllers, path in rows for name in controllers.split(",")}
    version = 1 if controller in paths else 2
    path = paths.get(controller if version == 1 else "", "")
    mounts = re.findall(_MOUNT_PATTERN, os.fsdecode(read_file(f"{PROC_SELF}/mountinfo")))
    for *escaped_paths, file_system, options in mounts:
        root, mount_point = map(_unescape_path, escaped_paths)  # A container may mount only its subtree.
        has_controller = controller in options.split(",") if version == 1 else file_system == "cgroup2"
        if has_controller and f"{path}/".startswith(f"{root.rstrip('/')}/"):
            parts = [part for part in path[len(root) :].split("/") if part]
            return version, ["/".join([mount_point, *parts[:depth]]) for depth in range(len(parts), -1, -1)]
    return version, []


def _unescape_path(path: str) -> str:
    """The kernel writes a space, tab, newline or backslash in octal, and systemd's names have backslashes."""
    return re.sub(r"\\(040|011|012|134)", lambda match: chr(int(match[1], 8)), path)


def _read_integer(path: str) -> int | None:
    text = read_file(path).strip()
    return int(text) if text.isdigit() else None
