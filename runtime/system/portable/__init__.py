"""The same from POSIX and psutil, written for macOS."""

from runtime.system.portable.files import (
    MAX_OPEN_FILES,
    Poller,
    append_file_range,
    connect_socket,
    create_anonymous_file,
    make_send_atomic,
    reopen_file,
    send_fds,
)
from runtime.system.portable.memory import PeakMemoryTracker, measure_memory_shares, read_memory_counters
from runtime.system.portable.processes import (
    CAN_FORK,
    adopt_orphans,
    find_orphans,
    get_parent_pid,
    list_children,
    set_parent_death_signal,
)

__all__ = [
    "CAN_FORK",
    "MAX_OPEN_FILES",
    "PeakMemoryTracker",
    "Poller",
    "adopt_orphans",
    "append_file_range",
    "connect_socket",
    "create_anonymous_file",
    "find_orphans",
    "get_parent_pid",
    "list_children",
    "make_send_atomic",
    "measure_memory_shares",
    "read_memory_counters",
    "reopen_file",
    "send_fds",
    "set_parent_death_signal",
]  # fmt: skip
