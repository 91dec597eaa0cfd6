"""Divides the memory on a GPU that belongs to none of the run's allocations between its possible holders.

A request may wait for external processes, but never for the script: that is blocked in `get` or `fit`.
"""

import os
import re
from typing import NamedTuple

from runtime.machine.processes import list_ancestors
from runtime.system.kernel_files import read_file

# Seconds for which memory is assumed to be external, where nothing shows whether the script holds it.
UNKNOWN_HOLDER_TIMEOUT = 5.0
CONTROL_DEVICE = "/dev/nvidiactl"
_CONTEXT_MAPPING_PATTERN = rb"/dev/nvidia(-uvm|ctl)"  # A process with a CUDA context maps these devices.


class Attribution(NamedTuple):
    """The memory on one GPU, apart from the run's allocations."""

    external_bytes: int
    driver_bytes: int
    largest_external_pid: int | None


class MemoryAttributor:
    """Attributes the memory of one GPU."""

    def __init__(self, driver_pid: int) -> None:
        # A script that a trial or a notebook has started blocks its ancestors too.
        self._script_pids = {driver_pid, *list_ancestors(driver_pid)}
        self._node_pid = None if os.getpid() == driver_pid else os.getpid()
        self._unknown_since: float | None = None

    def attribute_memory(self, bytes_by_pid: dict[int, int], unknown_bytes: int, now: float) -> Attribution:
        """Divide the memory of the live processes in `bytes_by_pid`, and `unknown_bytes` that has no pid."""
        own = {pid: size for pid, size in bytes_by_pid.items() if self._is_own(pid)}
        external = {pid: size for pid, size in bytes_by_pid.items() if pid not in own}
        external_bytes, driver_bytes = sum(external.values()), sum(own.values())
        if not unknown_bytes:
            self._unknown_since = None
        elif bytes_by_pid:  # NVML lists this namespace's processes, though perhaps without their sizes.
            if 0 in own.values():
                driver_bytes += unknown_bytes
            else:
                external_bytes += unknown_bytes
        elif not os.path.exists(CONTROL_DEVICE):  # As under WSL, where no mapping reveals a CUDA context.
            self._unknown_since = self._unknown_since or now
            if now - self._unknown_since < UNKNOWN_HOLDER_TIMEOUT:
                external_bytes += unknown_bytes
            else:
                driver_bytes += unknown_bytes
        elif any(
            re.search(_CONTEXT_MAPPING_PATTERN, read_file(f"/proc/{pid}/maps")) for pid in self._script_pids
        ):
            driver_bytes += unknown_bytes
        else:
            external_bytes += unknown_bytes
        return Attribution(
            external_bytes, driver_bytes, max(external, key=external.__getitem__, default=None)
        )

    def _is_own(self, pid: int) -> bool:
        return pid in self._script_pids or self._node_pid in list_ancestors(pid)
