"""The run's machines, indexed by request so that no placement has to scan all of them."""

from collections import OrderedDict
from collections.abc import Iterable

from runtime.protocol.records import UNIT, ResourceRequest
from runtime.scheduler.events import ClusterStatus
from runtime.scheduler.machines import Machine

_MAX_INDEXED_REQUESTS = 64  # Each is updated whenever a machine gains resources.
_MAX_CACHED_REQUESTS = 1024


class MachineIndex:
    """The machines by id, and the candidates for each request."""

    def __init__(self) -> None:
        self.by_id: dict[int, Machine] = {}
        self.total_cpus = 0
        self.cluster_status: ClusterStatus | None = None  # None for a run on one machine.
        self._feasible: dict[ResourceRequest, list[Machine]] = {}
        # All machines, except those that were found full and have gained no resources since.
        self._candidates: dict[ResourceRequest, OrderedDict[int, Machine]] = {}

    @property
    def can_scale_up(self) -> bool:
        """Whether more machines can join."""
        return self.cluster_status is not None and self.cluster_status.can_scale_up

    def add(self, machine: Machine) -> None:
        """Add a machine."""
        self.by_id[machine.id] = machine
        self.total_cpus += machine.total.cpus
        self._clear_caches()

    def remove(self, machine_id: int) -> None:
        """Remove a machine whose attempts have been released."""
        self.total_cpus -= self.by_id.pop(machine_id).total.cpus
        self._clear_caches()

    def get_feasible_machines(self, request: ResourceRequest) -> list[Machine]:
        """Return the machines whose total resources satisfy `request`."""
        machines = self._feasible.get(request)
        if machines is None:
            if len(self._feasible) >= _MAX_CACHED_REQUESTS:
                self._feasible.clear()
            machines = self._feasible[request] = [
                machine for machine in self.by_id.values() if not machine.get_infeasible_resources(request)
            ]
        return machines

    def get_candidates(self, request: ResourceRequest) -> Iterable[Machine]:
        """Return every machine whose available resources satisfy `request`, and possibly others."""
        if len(self.by_id) == 1:
            return self.by_id.values()
        candidates = self._candidates.get(request)
        if candidates is None:
            if len(self._candidates) >= _MAX_INDEXED_REQUESTS:
                del self._candidates[next(iter(self._candidates))]
            candidates = self._candidates[request] = OrderedDict(self.by_id)
        return candidates.values()

    def remove_candidates(self, request: ResourceRequest, machine_ids: Iterable[int]) -> None:
        """Omit machines that lack the resources for `request`, until `record_release` adds them again."""
        if candidates := self._candidates.get(request):
            for machine_id in machine_ids:
                del candidates[machine_id]

    def is_waiting_for_machine(self, request: ResourceRequest) -> bool:
        """Return whether `request` needs a machine to join the cluster, or to be resumed."""
        return self.cluster_status is not None and all(
            machine.is_suspended for machine in self.get_feasible_machines(request)
        )

    def record_release(self, machine: Machine) -> None:
        """Make `machine` a candidate again, after its available resources have increased."""
        for candidates in self._candidates.values():
            candidates[machine.id] = machine

    def record_allocation(self, machine: Machine, request: ResourceRequest) -> None:
        """Spread requests that hold no CPU. Others fill one machine first, so that idle ones can retire."""
        candidates = self._candidates.get(request)
        if not candidates or machine.id not in candidates:
            return
        if not request.cpus or len(machine.attempts) * UNIT > machine.total.cpus:
            candidates.move_to_end(machine.id)

    def check_invariants(self) -> None:
        """Assert that the index omits no machine that has the resources for a request."""
        assert self.total_cpus == sum(machine.total.cpus for machine in self.by_id.values())
        for machine in self.by_id.values():
            machine.check_invariants()
            for request, candidates in self._candidates.items():
                assert machine.id in candidates or not machine.find_allocation(request, machine.available)

    def _clear_caches(self) -> None:
        self._feasible.clear()
        self._candidates.clear()
