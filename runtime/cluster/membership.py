"""Dask's workers as the driver's node sees them: which to invite, and which an adaptive cluster may retire."""

from collections.abc import Callable

from runtime.cluster.messages import DaskWorkers, ReportDemand
from runtime.scheduler.events import ClusterStatus, MachineSuspended

_RETIRABLE_IDLE_SECONDS = 1.0
# Updates from Dask's scheduler before a machine that it was allowed to retire is used again. An adaptive
# cluster acts on its choice at once, so by then a worker that it has chosen is seen to be closing.
_UPDATES_BEFORE_RESUME = 3


class Membership:
    """Has no side effects except through `send_event`, which delivers to the scheduler."""

    def __init__(self, send_event: Callable[[MachineSuspended], None], max_machines: float) -> None:
        self.max_machines = max_machines
        self.is_running_by_address: dict[str, bool] = {}
        self.machine_ids: dict[str, int] = {}  # Of the workers that have joined, by address.
        self.refusal_reasons: dict[str, str] = {}  # By address.
        self.scheduler_error = ""  # Why Dask's scheduler is unreachable.
        self._send_event = send_event
        self._is_adaptive = False
        self._retirable_addresses: set[str] = set()
        self._resume_countdowns: dict[str, int] = {}  # By address: the updates still to wait for.

    def update_workers(self, workers: DaskWorkers) -> None:
        """Apply an update from Dask's scheduler."""
        self.is_running_by_address, self._is_adaptive = workers.is_running_by_address, workers.is_adaptive
        for address in self.refusal_reasons.keys() - self.is_running_by_address.keys():
            del self.refusal_reasons[address]
        for address in list(self._resume_countdowns):
            self._resume_countdowns[address] -= 1
            if self._resume_countdowns[address] <= 0 and self.is_running_by_address.get(address):
                del self._resume_countdowns[address]
                self._send_event(MachineSuspended(self.machine_ids[address], False))

    def remove_worker(self, address: str) -> None:
        """Record that the worker's machine is lost."""
        self.machine_ids.pop(address, None)
        self._retirable_addresses.discard(address)
        self._resume_countdowns.pop(address, None)

    def get_joinable_addresses(self) -> list[str]:
        """Return the running workers that have neither joined nor been refused."""
        return [
            address
            for address, is_running in self.is_running_by_address.items()
            if is_running and address not in self.machine_ids and address not in self.refusal_reasons
        ]

    def update_demand(
        self, needed_machine_ids: set[int], missing_count: int, get_idle_seconds: Callable[[int], float]
    ) -> ReportDemand:
        """Suspend the machines that Dask may retire, and return what to report to it."""
        for address, machine_id in self.machine_ids.items():
            idle_seconds = get_idle_seconds(machine_id)
            is_unneeded = self._is_adaptive and machine_id not in needed_machine_ids
            if address in self._retirable_addresses:
                if not is_unneeded:
                    self._retirable_addresses.remove(address)
                    self._resume_countdowns[address] = _UPDATES_BEFORE_RESUME
            elif is_unneeded and idle_seconds >= _RETIRABLE_IDLE_SECONDS:
                self._retirable_addresses.add(address)
                self._resume_countdowns.pop(address, None)
                self._send_event(MachineSuspended(machine_id, True))
        if self.refusal_reasons and not self.machine_ids:
            missing_count = 0  # More workers would have the same specification as the refused ones.
        pending_count = len(self.get_joinable_addresses()) + len(self._resume_countdowns)
        return ReportDemand(max(0, missing_count - pending_count), list(self._retirable_addresses))

    def get_status(self) -> ClusterStatus:
        """Return what the scheduler must know about machines that can still join."""
        if self.scheduler_error:
            return ClusterStatus(
                False, remark=f" The Dask scheduler is out of reach: {self.scheduler_error}."
            )
        worker_count, is_any_joinable = len(self.is_running_by_address), bool(self.get_joinable_addresses())
        has_planned_workers = self.max_machines > worker_count or not worker_count
        return ClusterStatus(
            can_scale_up=has_planned_workers or is_any_joinable or bool(self._resume_countdowns),
            # An adaptive cluster creates all its workers from one specification.
            is_homogeneous=self._is_adaptive and bool(self.machine_ids) and not is_any_joinable,
            remark=f" {self.describe_refusal(next(iter(self.refusal_reasons)))}"
            if self.refusal_reasons
            else "",
        )

    def describe_refusal(self, address: str) -> str:
        """Return a sentence that says why the worker is refused."""
        return f"The Dask worker {address} is refused: {self.refusal_reasons[address]}."
