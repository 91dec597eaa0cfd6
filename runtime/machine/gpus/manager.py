"""All GPUs of one machine, as its node uses them."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runtime.machine.batch import has_gpu_shards
from runtime.machine.gpus import environment, nvml, visibility
from runtime.machine.gpus.lease import Lease
from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.records import UNIT

if TYPE_CHECKING:
    from runtime.machine.gpus.gpu import Gpu


class GpuManager:
    """A worker's allocation goes through `claim`, `attach`, `release`, and then `poll` until it passes.

    `gpu_count` is init's num_gpus. Raises ValueError if fewer exist. Times are those of `time.monotonic`.
    """

    def __init__(self, gpu_count: int | None, driver_pid: int) -> None:
        self.warnings: list[str] = []
        self.gpus: dict[str, Gpu] = {}
        self._gpus_by_worker: dict[int, list[Gpu]] = {}  # The GPUs whose barrier the worker has not passed.
        self._warnings_by_exited_worker: dict[int, list[str]] = {}
        # A claim and a release both reset this, which moves the run to the end of every lease's queue.
        self._waiting_since_ns: int | None = None
        self._pci_order = False
        # The batch system has scheduled other jobs on these GPUs, so neither leases nor their memory count.
        self._has_shards = has_gpu_shards(os.environ)
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        if gpu_count == 0:
            self.source = "init(num_gpus=0)"
        elif (devices := nvml.find_devices(self.warnings)) is None:
            self.source = "init(num_gpus=), without a driver" if gpu_count else "no NVIDIA driver"
            mask = os.environ.get("HIP_VISIBLE_DEVICES") or mask
            for gpu_id in visibility.list_logical_ids(os.environ, gpu_count or 0):
                self._add_gpu(gpu_id, gpu_id, driver_pid)
        else:
            self.source = "NVML" if mask is None else f"NVML and CUDA_VISIBLE_DEVICES={mask!r}"
            self._pci_order = visibility.are_indices_reliable(devices, os.environ)
            for device in visibility.select_visible_devices(devices, os.environ, self.warnings)[:gpu_count]:
                visible_id = str(device.gpu_index) if self._pci_order else device.uuid
                self._add_gpu(device.uuid, visible_id, driver_pid, device)
        if gpu_count and gpu_count > len(self.gpus):
            origin = "this machine has" if mask is None else f"the list of visible devices ({mask!r}) leaves"
            raise ValueError(
                f"init(num_gpus={gpu_count}) requests more GPUs than the {len(self.gpus)} that {origin}. Omit "
                "num_gpus. To run several tasks on one GPU, give each a fraction, such as num_gpus=0.5."
            )

    def set_waiting(self, is_waiting: bool) -> None:
        """Join or leave the leases' queues. A turn that is unused at the next call passes to the next run."""
        self._waiting_since_ns = (self._waiting_since_ns or time.monotonic_ns()) if is_waiting else None
        for gpu in self.gpus.values():
            if gpu.lease:
                gpu.lease.set_waiting(self._waiting_since_ns, time.monotonic())

    def read_statuses(self) -> list[GpuStatus]:
        """Read every GPU, and return `get_statuses()`."""
        for gpu in self.gpus.values():
            gpu.read_status(time.monotonic())
        return self.get_statuses()

    def get_statuses(self) -> list[GpuStatus]:
        """Return the latest reading of each GPU, with its current allocations and number of slots."""
        return [
            replace(
                gpu.status,
                external_bytes=0 if self._has_shards else gpu.status.external_bytes,
                auto_concurrency=gpu.packer.concurrency,
                fixed_fraction=sum(
                    allocation.fraction for allocation in gpu.allocations.values() if not allocation.is_auto
                ),
            )
            for gpu in self.gpus.values()
        ]

    def claim(
        self,
        worker_id: int,
        gpu_ids: Sequence[str],
        fraction: int = UNIT,
        *,
        is_auto: bool = False,
        is_reusable: bool = False,
    ) -> bool:
        """Allocate `fraction` of each GPU. If another run has leased one, allocate none and return False."""
        now = time.monotonic()
        gpus = [self.gpus[gpu_id] for gpu_id in gpu_ids]
        if not all(gpu.lease is None or gpu.lease.acquire(now) for gpu in gpus):
            for gpu in gpus:
                gpu.release_unused_lease()
            return False
        for gpu in gpus:
            gpu.add_allocation(worker_id, fraction, now, is_auto=is_auto, is_reusable=is_reusable)
        self._gpus_by_worker[worker_id], self._waiting_since_ns = gpus, None
        return True

    def attach(self, worker_id: int, pid: int, now: float) -> None:
        """Record the pid of a worker that has been forked."""
        for gpu in self._gpus_by_worker[worker_id]:
            gpu.attach(worker_id, pid, now)

    def get_worker_gpus(self, worker_id: int) -> list[Gpu]:
        """Return the GPUs on which the worker has an allocation."""
        return self._gpus_by_worker[worker_id]

    def get_fork_server_environment(self, uses_gpu: bool) -> dict[str, str]:
        """Return the variables that override a fork server's inherited environment."""
        visible_ids = [gpu.visible_id for gpu in self.gpus.values()] if uses_gpu else []
        return environment.get_fork_server_variables(visible_ids, pci_order=self._pci_order)

    def get_worker_environment(self, worker_id: int, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that a worker sets after its fork. `inherited` is its fork server's."""
        gpus = self._gpus_by_worker[worker_id]
        variables = environment.get_visibility_variables(
            [gpu.visible_id for gpu in gpus], pci_order=self._pci_order
        )
        driver_bytes = max(gpu.status.driver_bytes for gpu in gpus)
        variables[environment.GRANTED_GPUS_VARIABLE] = ",".join(gpu.id for gpu in gpus)
        variables[environment.DRIVER_BYTES_VARIABLE] = str(driver_bytes)
        is_shared = any(
            gpu.allocations[worker_id].fraction < UNIT or gpu.status.external_bytes for gpu in gpus
        )
        if is_shared or driver_bytes or self._has_shards:
            variables |= environment.get_sharing_variables(inherited)
        return variables

    def update_packers(self, now: float, *, has_queued_request: bool) -> None:
        """Recompute each GPU's number of slots for tasks with num_gpus="auto"."""
        for gpu in self.gpus.values():
            gpu.update_packer(now, has_queued_request=has_queued_request)

    def release(self, worker_id: int, now: float) -> None:
        """Start the barrier. The worker's processes must have been reaped."""
        self._warnings_by_exited_worker[worker_id] = []
        for gpu in self._gpus_by_worker[worker_id]:
            gpu.mark_exited(worker_id, now)

    def poll(self, now: float) -> dict[int, str | None]:
        """Return the workers that have passed the barrier, with a warning for each that timed out."""
        exited = self._warnings_by_exited_worker
        for gpu in {gpu for worker_id in exited for gpu in self._gpus_by_worker[worker_id]}:
            for worker_id, warning in gpu.pop_passed(now).items():
                self._gpus_by_worker[worker_id].remove(gpu)
                exited[worker_id] += [warning] if warning else []
        passed_ids = [worker_id for worker_id in exited if not self._gpus_by_worker[worker_id]]
        for worker_id in passed_ids:
            del self._gpus_by_worker[worker_id]
            self._waiting_since_ns = None
        return {worker_id: "\n".join(exited.pop(worker_id)) or None for worker_id in passed_ids}

    def close(self) -> None:
        """Release all leases."""
        for gpu in self.gpus.values():
            if gpu.lease:
                gpu.lease.close()
                gpu.lease = None

    def _add_gpu(
        self, gpu_id: str, visible_id: str, driver_pid: int, device: nvml.Device | None = None
    ) -> None:
        from runtime.machine.gpus.gpu import Gpu  # A node without GPUs starts sooner without this import.

        lease = self._open_lease(device, driver_pid) if device else None
        self.gpus[gpu_id] = Gpu(gpu_id, visible_id, driver_pid, device, lease)

    def _open_lease(self, device: nvml.Device, driver_pid: int) -> Lease | None:
        granted_ids = os.environ.get(environment.GRANTED_GPUS_VARIABLE, "").split(",")
        if self._has_shards or device.uuid in granted_ids:
            return None
        try:
            return Lease(device.uuid, driver_pid)
        except OSError as error:
            self.warnings.append(
                f"GPU {device.gpu_index} cannot be leased ({error}), so this script will not alternate with "
                "other scripts on it. Set NESTUNE_LEASES, for all of them, to a writable local directory."
            )
            return None
