"""One GPU of the run: its readings, lease, barrier and packer, and the run's allocations on it."""

from itertools import count

import msgspec

from runtime import system
from runtime.machine.gpus.attribution import MemoryAttributor
from runtime.machine.gpus.barrier import BARRIER_TIMEOUT, TOLERANCE_BYTES, Barrier, MemorySample
from runtime.machine.gpus.lease import Lease
from runtime.machine.gpus.nvml import EXCLUSIVE_PROCESS, Device
from runtime.machine.gpus.packing import Packer
from runtime.machine.processes import describe_process, list_ancestors
from runtime.protocol.gpu_status import AUTO_GPU_FRACTION, GpuStatus
from runtime.protocol.records import UNIT
from runtime.units import format_size

_ROUNDING_STEPS = 64  # Sizes in a status are rounded down to this part of the GPU, which hides noise.
_MAX_PID = 1 << 22  # Any user can lock a lease file, with any length.


class Allocation(msgspec.Struct):
    """One worker's part of a GPU, from its claim until it has passed the barrier."""

    fraction: int  # In fixed point.
    is_auto: bool
    is_reusable: bool
    claimed_at: float
    pid: int | None = None
    packer_key: int | None = None  # Set while the worker runs a task with num_gpus="auto".
    peak_bytes: int | None = None  # Of the current task. None while no memory could be attributed to it.


class Gpu:
    """Without a `device`, the GPU is logical: it is scheduled, but neither monitored nor leased."""

    def __init__(
        self,
        id: str,
        visible_id: str,
        driver_pid: int,
        device: Device | None = None,
        lease: Lease | None = None,
    ) -> None:
        self.id = id
        self.visible_id = visible_id  # Its entry in a worker's CUDA_VISIBLE_DEVICES.
        self.lease = lease
        self.packer = Packer()
        self.allocations: dict[int, Allocation] = {}
        self.status = GpuStatus(id)
        self._device = device
        self._attributor = MemoryAttributor(driver_pid)
        self._barrier: Barrier | None = None  # Exists while there are allocations.
        self._idle_sample: MemorySample | None = None  # The latest sample without allocations.
        self._lists_processes = False  # In `_idle_sample`. Later samples must be comparable with it.
        self._residual_bytes = 0  # Left by exited workers. No process will free it, so nothing waits for it.
        self._max_allocation_seconds = 0.0
        self._packer_keys = count()

    def read_status(self, now: float) -> GpuStatus:
        """Read the lease and the device, and update `status`."""
        if not (device := self._device):
            return self.status
        is_leased, holder = False, ""
        if self.lease and (not self.lease.is_available(now) or self._should_yield(self.lease, now)):
            pid = self.lease.get_holder_pid()
            is_leased = True
            holder = describe_process(pid) if pid and pid < _MAX_PID else "another script, whose turn it is"
        is_occupied = not self._barrier and device.is_occupied()
        total_bytes, external_bytes = self.status.total_bytes, self.status.external_bytes
        driver_bytes = self.status.driver_bytes
        if sample := self._read_sample():
            total_bytes, step = sample.total_bytes, max(1, sample.total_bytes // _ROUNDING_STEPS)
            attribution = self._attributor.attribute_memory(*self._exclude_allocations(sample), now)
            external_bytes = min(attribution.external_bytes, sample.used_bytes) // step * step
            driver_bytes = attribution.driver_bytes // step * step
            if (external_bytes or is_occupied) and attribution.largest_external_pid and not holder:
                holder = describe_process(attribution.largest_external_pid)
            if attribution.driver_bytes and not attribution.largest_external_pid:
                is_occupied = False  # The one context is the script's. The task fails rather than hangs.
        self.status = GpuStatus(
            self.id,
            total_bytes,
            external_bytes,
            leased=is_leased,
            shareable=device.compute_mode != EXCLUSIVE_PROCESS,
            holder=holder,
            combinable=not device.is_mig_instance,
            occupied=is_occupied,
            driver_bytes=driver_bytes,
        )
        return self.status

    def add_allocation(
        self, worker_id: int, fraction: int, now: float, *, is_auto: bool, is_reusable: bool
    ) -> None:
        """Record the baseline for a worker that is about to start. The lease must be held."""
        sample = self._read_sample()
        self._barrier = self._barrier or Barrier(self._idle_sample)
        capacity = AUTO_GPU_FRACTION * self.packer.concurrency if is_auto else UNIT
        self._barrier.add_allocation(worker_id, min(1.0, fraction / capacity), sample)
        self.allocations[worker_id] = Allocation(fraction, is_auto, is_reusable, now)

    def attach(self, worker_id: int, pid: int, now: float) -> None:
        """Record the worker's pid. The wait for its fork server is no part of a task's startup."""
        allocation = self.allocations[worker_id]
        allocation.pid = pid
        if allocation.packer_key is not None:
            self.packer.start_task(allocation.packer_key, allocation.fraction // AUTO_GPU_FRACTION, now)

    def begin_attempt(self, worker_id: int, now: float) -> None:
        """Start measuring the worker's next task."""
        allocation = self.allocations[worker_id]
        allocation.peak_bytes = None
        if allocation.is_auto:
            allocation.packer_key = next(self._packer_keys)
            self.packer.start_task(allocation.packer_key, allocation.fraction // AUTO_GPU_FRACTION, now)

    def record_progress(self, worker_id: int, now: float) -> None:
        """Record that the worker's task has finished its startup or a step."""
        if (key := self.allocations[worker_id].packer_key) is not None:
            if self.packer.is_starting(key):
                self.sample_memory(now)  # From now on, its peak predicts those of other tasks.
            self.packer.record_progress(key, now)

    def end_attempt(self, worker_id: int, now: float, *, succeeded: bool, out_of_memory: bool) -> int | None:
        """Stop measuring the worker's task, and return its peak memory."""
        allocation = self.allocations[worker_id]
        if allocation.packer_key is not None:
            self.packer.end_task(allocation.packer_key, now, succeeded=succeeded, out_of_memory=out_of_memory)
            allocation.packer_key = None
        return allocation.peak_bytes

    def sample_memory(self, now: float) -> None:
        """Read the device, for the barrier and for the allocations' peaks."""
        if self._barrier:
            sample = self._read_sample()
            self._barrier.add_sample(sample, now)
            if sample:
                self._record_peaks(sample, self._barrier)

    def update_packer(self, now: float, *, has_queued_request: bool) -> None:
        """Recompute the number of slots for tasks with num_gpus="auto"."""
        if not (self.allocations or has_queued_request):
            self.packer = Packer()  # The next search may train another model.
        elif not self.allocations or any(allocation.is_auto for allocation in self.allocations.values()):
            memory = self._device and self._device.read_memory()
            self.packer.update(*(memory or (0, 0)), now)

    def mark_exited(self, worker_id: int, now: float) -> None:
        """Start the barrier for a worker whose processes have been reaped."""
        assert self._barrier
        self.end_attempt(worker_id, now, succeeded=False, out_of_memory=False)
        self.allocations[worker_id].pid = None
        self._barrier.mark_exited(worker_id, now)

    def pop_passed(self, now: float) -> dict[int, str | None]:
        """Remove the workers that have passed the barrier, and return a warning for each that timed out."""
        assert self._barrier
        warnings: dict[int, str | None] = {}
        for result in self._barrier.pop_passed(self._read_sample(), now):
            warnings[result.worker_id] = None
            held_seconds = now - self.allocations.pop(result.worker_id).claimed_at
            self._max_allocation_seconds = max(self._max_allocation_seconds, held_seconds)
            if result.timed_out:
                warnings[result.worker_id] = self._format_timeout_warning(result.remaining_bytes)
                self._residual_bytes += max(0, result.remaining_bytes or 0)
                self._idle_sample = None
        if not self.allocations:
            self._barrier, self._max_allocation_seconds = None, 0.0
            self.release_unused_lease()
        return warnings

    def release_unused_lease(self) -> None:
        """Release the lease if there are no allocations."""
        if self.lease and self.lease.is_held and not self.allocations:
            self.lease.release()

    def _should_yield(self, lease: Lease, now: float) -> bool:
        """Overlapping fractions or a reused worker would hold the lease indefinitely, so drain the GPU.

        An allocation that lasts far longer than earlier ones may be an actor, or be waiting for the very
        tasks that draining would delay. Then the GPU would never become empty.
        """
        if not (lease.is_held and lease.has_waiters()):
            return False
        allocations = self.allocations.values()
        if any(allocation.is_reusable and allocation.fraction >= UNIT for allocation in allocations):
            return True
        oldest_claim = min(allocation.claimed_at for allocation in allocations)
        return now - oldest_claim < 2 * self._max_allocation_seconds

    def _find_owners(self, live_pids: frozenset[int]) -> dict[int, int]:
        """Return the worker id of each of `live_pids` that belongs to an allocation."""
        worker_ids = {allocation.pid: worker_id for worker_id, allocation in self.allocations.items()}
        return {
            pid: worker_ids[ancestor]
            for pid in (live_pids if worker_ids else ())
            for ancestor in ([pid] if pid in worker_ids else list_ancestors(pid))
            if ancestor in worker_ids
        }

    def _exclude_allocations(self, sample: MemorySample) -> tuple[dict[int, int], int]:
        """Return the memory of other live processes by pid, and other memory that has no pid here."""
        other_pids = sample.live_pids - sample.worker_ids_by_pid.keys()
        if self._barrier:
            # A new pid that does not exist here may be a worker's, as the host numbers it.
            host_pids = self._barrier.idle_pids - sample.live_pids
            unknown_bytes = self._barrier.idle_bytes + sum(
                sample.bytes_by_pid.get(pid, 0) for pid in host_pids
            )
        else:
            unknown_bytes = sample.get_unattributed_bytes(frozenset())
            self._residual_bytes = max(0, min(self._residual_bytes, unknown_bytes))
        unknown_bytes -= self._residual_bytes
        unknown_bytes = unknown_bytes if unknown_bytes > TOLERANCE_BYTES else 0
        return {pid: sample.bytes_by_pid[pid] for pid in other_pids}, unknown_bytes

    def _record_peaks(self, sample: MemorySample, barrier: Barrier) -> None:
        sizes = {worker_id: sample.get_worker_bytes(worker_id) for worker_id in self.allocations}
        unattributed_bytes = sample.get_unattributed_bytes(barrier.idle_pids) - barrier.idle_bytes
        is_listed = any(sizes.values())
        for worker_id, allocation in self.allocations.items():
            # Where NVML does not identify the workers, only their mean is known.
            size = sizes[worker_id] if is_listed else max(0, unattributed_bytes) // len(sizes)
            if is_listed or len(sizes) == 1:
                allocation.peak_bytes = max(size, allocation.peak_bytes or 0)
            if allocation.packer_key is not None:
                self.packer.record_memory(allocation.packer_key, size)

    def _read_sample(self) -> MemorySample | None:
        if not self._device:
            return None
        # Liveness is checked last, so that the memory of a process that exits meanwhile is unattributed.
        bytes_by_pid = self._device.list_processes() if self._lists_processes or not self._barrier else None
        if (memory := self._device.read_memory()) is None:
            return None
        live_pids = frozenset(pid for pid in bytes_by_pid or () if system.get_parent_pid(pid) is not None)
        sample = MemorySample(
            memory.total, memory.used, bytes_by_pid or {}, live_pids, self._find_owners(live_pids)
        )
        if not self._barrier:
            self._idle_sample, self._lists_processes = sample, bytes_by_pid is not None
        return sample

    def _format_timeout_warning(self, remaining_bytes: int | None) -> str:
        assert self._device
        problem = (
            "cannot be read"
            if remaining_bytes is None
            else f"still uses {format_size(remaining_bytes)} more than before"
        )
        return (
            f"GPU {self._device.gpu_index} ({self.id}) {problem}, {BARRIER_TIMEOUT:.0f} s after its worker "
            "exited. It is reassigned anyway. nvidia-smi shows which other processes use it."
        )
