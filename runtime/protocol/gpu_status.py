"""The state of one GPU, as a node reports it to the scheduler."""

from typing import Any

import msgspec

from runtime.protocol.records import UNIT

# The nominal GPU fraction of one slot. A task with num_gpus="auto" takes one slot, or more after it has
# run out of memory. `GpuStatus.auto_concurrency`, not the sum of these fractions, limits how many start.
AUTO_GPU_FRACTION = UNIT // 50


class GpuStatus(msgspec.Struct, frozen=True):
    """One GPU or MIG instance. The encoded field names are the keys of `runtime.state()`."""

    id: str
    total_bytes: int = msgspec.field(default=0, name="total")  # 0 if unknown.
    # Memory that processes outside the run use, and that a request may therefore wait for.
    external_bytes: int = msgspec.field(default=0, name="foreign")
    leased: bool = False  # Another run holds the GPU's lease, or is ahead in the queue for it.
    shareable: bool = True  # False in exclusive-process compute mode.
    holder: str = ""  # A description of the process that holds the lease or the most external memory.
    combinable: bool = True  # False for a MIG instance: a process can use only one.
    occupied: bool = False  # The GPU is in exclusive-process mode, and another process has a context on it.
    # Memory that the script or a task without an allocation holds. Nothing waits for it.
    driver_bytes: int = 0
    auto_concurrency: int = 1  # The number of slots for tasks with num_gpus="auto".
    fixed_fraction: int = 0  # The sum of the other tasks' GPU fractions, in fixed point.

    def describe(self) -> dict[str, Any]:
        """Return the status as an entry of `runtime.state()`."""
        return {key: value for key, value in msgspec.to_builtins(self).items() if key != "fixed_fraction"}
