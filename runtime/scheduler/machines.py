"""One machine's total and available resources."""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.records import CPU, GPU, UNIT, ResourceRequest
from runtime.scheduler import gpu_selection
from runtime.scheduler.records import Allocation, Attempt


class Resources(Struct):
    """Amounts in fixed point. `cpus` is negative when blocked tasks resume on a full machine."""

    cpus: int
    others: dict[str, int]  # Memory and custom resources.
    gpu_fractions: dict[str, int]  # By GPU id.

    def copy(self) -> Resources:
        """Return an independent copy."""
        return Resources(self.cpus, dict(self.others), dict(self.gpu_fractions))

    def add_attempt(self, attempt: Attempt, sign: int) -> None:
        """Add (`sign` = 1) or subtract (`sign` = -1) what `attempt` holds."""
        if not attempt.is_blocked:
            self.cpus += sign * attempt.request.cpus
        for name, amount in attempt.request.others:
            self.others[name] += sign * amount
        for gpu_id in attempt.allocation.gpu_ids:
            self.gpu_fractions[gpu_id] += sign * attempt.allocation.gpu_fraction

    def reserve(self, request: ResourceRequest, allocation: Allocation, names: Collection[str]) -> None:
        """Subtract the parts of `request` whose resource is in `names`."""
        if CPU in names:
            self.cpus -= request.cpus
        for name, amount in request.others:
            if name in names:
                self.others[name] -= amount
        if GPU in names:
            for gpu_id in allocation.gpu_ids:
                self.gpu_fractions[gpu_id] -= allocation.gpu_fraction

    def with_released(self, attempts: Iterable[Attempt]) -> Resources:
        """Return the amounts that will be available once `attempts` have released theirs."""
        resources = self.copy()
        for attempt in attempts:
            resources.add_attempt(attempt, +1)
        return resources

    def to_amounts(self) -> dict[str, int]:
        """Return the amounts by resource name."""
        return {CPU: self.cpus, GPU: sum(self.gpu_fractions.values()), **self.others}


class Machine:
    """A machine's resources, and the attempts that hold some of them."""

    def __init__(
        self, machine_id: int, amounts: dict[str, int], gpus: list[GpuStatus], share_gpus: bool
    ) -> None:
        self.id = machine_id
        self.gpus = gpus
        self.share_gpus = share_gpus
        others = {name: amount for name, amount in amounts.items() if name != CPU}
        self.total = Resources(amounts[CPU], others, {gpu.id: UNIT for gpu in gpus})
        self.available = self.total.copy()
        self.attempts: dict[int, Attempt] = {}
        self.is_above_soft_memory_limit = False
        self.is_suspended = False
        self.barrier_seconds = 0.0  # The duration of the last GPU barrier.
        self._allocation_without_gpus = Allocation(machine_id)

    def find_allocation(self, request: ResourceRequest, resources: Resources) -> Allocation | None:
        """Return an allocation for `request` within `resources`, or None if it does not fit."""
        if request.cpus and request.cpus > resources.cpus:
            return None
        for name, amount in request.others:
            if amount > resources.others.get(name, 0):
                return None
        if not (request.gpus or request.gpu_memory):
            return self._allocation_without_gpus
        gpus = gpu_selection.select_gpus(self.gpus, resources.gpu_fractions, request, self.share_gpus)
        if not gpus:
            return None
        fraction = gpu_selection.get_required_fraction(gpus[0], request)
        return Allocation(self.id, tuple(gpu.id for gpu in gpus), fraction)

    def get_missing_resources(self, request: ResourceRequest, resources: Resources) -> list[str]:
        """Return the names of the resources of which `resources` has less than `request`."""
        names = [CPU] if request.cpus and request.cpus > resources.cpus else []
        names += [name for name, amount in request.others if amount > resources.others.get(name, 0)]
        if request.uses_gpu and not gpu_selection.select_gpus(
            self.gpus, resources.gpu_fractions, request, self.share_gpus
        ):
            names.append(GPU)
        return names

    def get_infeasible_resources(self, request: ResourceRequest) -> list[str]:
        """Return the names of the resources that would be missing even if the machine were idle."""
        names = self.get_missing_resources(replace(request, gpus=0, gpu_memory=0), self.total)
        feasible_count = sum(gpu_selection.is_feasible(gpu, request) for gpu in self.gpus)
        if request.uses_gpu and feasible_count < gpu_selection.get_gpu_count(request):
            names.append(GPU)
        return names

    def get_externally_held_gpus(self, request: ResourceRequest) -> list[GpuStatus]:
        """Return the GPUs that another run or an external process keeps `request` off."""
        free_fractions = self.available.gpu_fractions
        return [
            gpu
            for gpu in self.gpus
            if request.uses_gpu
            and gpu_selection.is_held_externally(gpu, request, free_fractions[gpu.id], self.share_gpus)
        ]

    def get_gpu(self, gpu_id: str) -> GpuStatus:
        """Return the latest status of one of its GPUs."""
        return next(gpu for gpu in self.gpus if gpu.id == gpu_id)

    def check_invariants(self) -> None:
        """Assert that its allocations add up, and that nothing but CPUs is overcommitted."""
        assert self.available.with_released(self.attempts.values()) == self.total
        assert min([0, *self.available.others.values(), *self.available.gpu_fractions.values()]) == 0
