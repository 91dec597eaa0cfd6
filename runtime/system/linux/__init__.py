"""The Linux implementation. Its docstrings specify the interface for both."""

from runtime.system.linux.files import (
    MAX_OPEN_FILES,
    Poller,
    append_file_range,
    connect_socket,
    create_anonymous_file,
    make_send_atomic,
    send_fds,
)
from runtime.system.linux.memory import PeakMemoryTracker, measure_memory_shares, read_memory_counters
from runtime.system.linux.processes import (
    CAN_FORK,
    adopt_orphans,
    find_orphans,
    get_parent_pid,
    is_stopped,
    list_children,
    read_process_table_version,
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
    "is_stopped",
    "list_children",
    "make_send_atomic",
    "measure_memory_shares",
    "read_memory_counters",
    "read_process_table_version",
    "send_fds",
    "set_parent_death_signal",
]  # fmt: skip
