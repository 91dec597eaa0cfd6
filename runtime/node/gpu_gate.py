"""Connects a machine's GPUs to the event loop: keeps the scheduler's statuses current, and runs the barrier."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from runtime.machine.gpus.manager import GpuManager
from runtime.node.loop import EventLoop
from runtime.node.scheduler_interface import SchedulerInterface
from runtime.protocol.gpu_status import GpuStatus
from runtime.scheduler.events import GpusChanged, NoticeRequested
from runtime.scheduler.instructions import StartAttempt

_STATUS_INTERVAL = 0.05  # While a GPU request is queued.
_SAMPLE_INTERVAL = 0.25  # While a GPU is allocated.
# The barrier's interval is a part of its duration so far, within these bounds.
_BARRIER_INTERVAL_RATIO, _MIN_BARRIER_INTERVAL, _MAX_BARRIER_INTERVAL = 0.01, 0.002, 0.02
_GPU_LIBRARIES = frozenset(
    [
        "torch",
        "keras",
        "tensorflow",
        "jax",
        "lightning",
        "pytorch_lightning",
        "transformers",
        "xgboost",
        "cupy",
    ]
)


class _PendingRelease(NamedTuple):
    started_at: float
    callback: Callable[[float], None]


class GpuGate:
    """Every GPU worker is claimed here before its fork, and released here after its exit."""

    def __init__(
        self,
        loop: EventLoop,
        scheduler: SchedulerInterface,
        machine_id: int,
        manager: GpuManager,
        print_notice: Callable[[str], None],
    ) -> None:
        self.statuses = manager.read_statuses()  # As last sent to the scheduler.
        self.ids = list(manager.gpus)
        self.get_fork_server_environment = manager.get_fork_server_environment
        self._loop, self._scheduler, self._machine_id, self._manager = loop, scheduler, machine_id, manager
        self._print_notice = print_notice
        self._is_polling = False
        self._worker_ids: set[int] = set()
        self._pending_releases: dict[int, _PendingRelease] = {}

    def poll_if_requested(self) -> None:
        """Start refreshing the statuses if a GPU request is queued."""
        if self.ids and not self._is_polling and self._scheduler.has_queued_gpu_request():
            self._poll_statuses()

    def claim(self, worker_id: int, start: StartAttempt) -> bool:
        """Allocate the attempt's GPUs. Return False if the scheduler chose them from outdated statuses."""
        statuses = self._manager.read_statuses()
        if any(map(_is_outdated, statuses, self.statuses, strict=True)):
            self._publish_statuses(statuses)
            return False
        options = start.options
        is_reusable = options.max_calls != 1 and not options.actor
        is_auto = options.resources.gpu_auto
        if not self._manager.claim(
            worker_id, start.gpu_ids, start.gpu_fraction, is_auto=is_auto, is_reusable=is_reusable
        ):
            self._publish_statuses(
                [
                    replace(status, leased=True) if status.id in start.gpu_ids else status
                    for status in statuses
                ]
            )
            self._schedule_poll()
            return False
        if not self._worker_ids:
            self._loop.call_later(_SAMPLE_INTERVAL, self._sample_periodically)
        self._worker_ids.add(worker_id)
        self._publish_statuses(self._manager.get_statuses())
        self._schedule_poll()
        return True

    def get_worker_environment(
        self, worker_id: int, fork_server_environment: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the variables that a claimed worker sets after its fork."""
        return self._manager.get_worker_environment(worker_id, fork_server_environment)

    def get_visible_ids(self, gpu_ids: Sequence[str]) -> tuple[str, ...]:
        """Return the entries for `gpu_ids` in CUDA_VISIBLE_DEVICES."""
        return tuple(self._manager.gpus[gpu_id].visible_id for gpu_id in gpu_ids)

    def attach(self, worker_id: int, pid: int) -> None:
        """Record the pid of a claimed worker."""
        self._manager.attach(worker_id, pid, self._loop.now)

    def begin_attempt(self, worker_id: int) -> None:
        """Record that a task has been sent to the worker."""
        for gpu in self._manager.get_worker_gpus(worker_id):
            gpu.begin_attempt(worker_id, self._loop.now)

    def record_progress(self, worker_id: int) -> None:
        """Record that the worker's task has sent a message, which for a trial is a report."""
        for gpu in self._manager.get_worker_gpus(worker_id):
            gpu.record_progress(worker_id, self._loop.now)

    def end_attempt(self, worker_id: int, succeeded: bool, out_of_memory: bool) -> int | None:
        """Return the peak memory of the worker's task, on the GPU where it was highest, if it is known."""
        peaks = []
        for gpu in self._manager.get_worker_gpus(worker_id):
            gpu.sample_memory(self._loop.now)
            peaks.append(
                gpu.end_attempt(worker_id, self._loop.now, succeeded=succeeded, out_of_memory=out_of_memory)
            )
        return max((peak for peak in peaks if peak is not None), default=None)

    def sample_memory(self) -> None:
        """Read the allocated GPUs. Call it before killing a worker, so that the barrier sees the drop."""
        for gpu in self._manager.gpus.values():
            gpu.sample_memory(self._loop.now)

    def release(self, worker_id: int, callback: Callable[[float], None]) -> None:
        """Run the barrier for a reaped worker, and then call `callback` with its duration in seconds."""
        self._manager.release(worker_id, self._loop.now)
        self._pending_releases[worker_id] = _PendingRelease(self._loop.now, callback)
        self._poll_barriers()

    def warn_about_idle_gpus(self, task_name: str, imported_modules: Iterable[str]) -> None:
        """Warn once if a trial without a GPU imports a GPU library. Otherwise it would only be slow."""
        if self._worker_ids or self._is_polling:
            return
        if all(status.leased or status.external_bytes * 2 > status.total_bytes for status in self.statuses):
            return
        if libraries := _GPU_LIBRARIES.intersection(name.partition(".")[0] for name in imported_modules):
            text = (
                f"The task {task_name} imports {min(libraries)} but requested no GPU, so it sees none, while "
                'GPUs are idle. To use one, write with_resources(trainable, {"gpu": 1}) or num_gpus=1.'
            )
            self._scheduler.send_event(NoticeRequested("idle GPUs", text))

    def close(self) -> None:
        """Release all leases."""
        self._manager.close()

    def _poll_barriers(self) -> None:
        if warnings := self._manager.poll(self._loop.now):
            self._refresh_statuses()  # It may be another run's turn now.
        for worker_id, warning in warnings.items():
            if warning:
                self._print_notice(warning)
            self._worker_ids.discard(worker_id)
            started_at, callback = self._pending_releases.pop(worker_id)
            callback(self._loop.now - started_at)
        if self._pending_releases:
            waited = self._loop.now - max(release.started_at for release in self._pending_releases.values())
            interval = min(
                max(_BARRIER_INTERVAL_RATIO * waited, _MIN_BARRIER_INTERVAL), _MAX_BARRIER_INTERVAL
            )
            self._loop.call_later(interval, self._poll_barriers)

    def _sample_periodically(self) -> None:
        if self._worker_ids:
            self.sample_memory()
            self._loop.call_later(_SAMPLE_INTERVAL, self._sample_periodically)

    def _poll_statuses(self) -> None:
        is_waiting = self._scheduler.has_queued_gpu_request()
        self._manager.set_waiting(is_waiting)
        self._refresh_statuses()
        self._is_polling = False
        if is_waiting:
            self._schedule_poll()

    def _schedule_poll(self) -> None:
        if not self._is_polling:
            self._is_polling = True
            self._loop.call_later(_STATUS_INTERVAL, self._poll_statuses)

    def _refresh_statuses(self) -> None:
        self._manager.read_statuses()
        self._manager.update_packers(
            self._loop.now, has_queued_request=self._scheduler.has_queued_gpu_request()
        )
        self._publish_statuses(self._manager.get_statuses())

    def _publish_statuses(self, statuses: list[GpuStatus]) -> None:
        if statuses != self.statuses:
            self.statuses = statuses
            self._scheduler.send_event(GpusChanged(self._machine_id, statuses))


def _is_outdated(current: GpuStatus, expected: GpuStatus) -> bool:
    """Return whether the scheduler might have chosen otherwise from `current` than from `expected`."""
    return (
        current.leased > expected.leased
        or current.occupied > expected.occupied
        or current.external_bytes != expected.external_bytes
        or current.driver_bytes != expected.driver_bytes
    )
