"""The resources that the run may use on this machine: init's arguments, or else the detected limits."""

from runtime.machine.gpus.manager import GpuManager
from runtime.machine.resource_limits import Limit, ResourceLimits, detect_resource_limits
from runtime.protocol.records import CPU, MEMORY, RunSettings, to_fixed_point
from runtime.units import format_size

_STORE_MEMORY_RATIO = 0.3


class Capacity:
    """Raises ValueError if `settings` requests more GPUs than exist."""

    def __init__(self, settings: RunSettings, limits: ResourceLimits | None = None) -> None:
        limits = self._limits = limits or detect_resource_limits()
        self.gpus = GpuManager(settings.gpus, settings.driver_pid)
        self.notes = [*limits.warnings, *self.gpus.warnings]  # Warnings to print when the run starts.
        self.cpus = limits.cpus if settings.cpus is None else Limit(settings.cpus, "init(num_cpus=...)")
        self.memory = Limit(settings.memory, "init(memory=...)") if settings.memory else limits.memory
        for requested, detected, format_amount in [
            (self.cpus, limits.cpus, "{:g} CPUs".format),
            (self.memory, limits.memory, format_size),
        ]:
            if requested.amount > detected.amount:
                self.notes.append(
                    f"{requested.source} requests {format_amount(requested.amount)}, but the limit is "
                    f"{format_amount(detected.amount)} (from {detected.source})."
                )
        self.store_bytes = settings.store_memory or int(self.memory.amount * _STORE_MEMORY_RATIO)
        self.amounts = {name: to_fixed_point(amount) for name, amount in settings.resources}
        self.amounts |= {CPU: to_fixed_point(self.cpus.amount), MEMORY: int(self.memory.amount)}

    def describe(self) -> dict[str, object]:
        """Return each limit with its source, under the keys that `runtime.allowance()` documents."""
        return {
            "cpus": self.cpus._asdict(),
            "memory": self.memory._asdict(),
            "cpu_figures": [limit._asdict() for limit in self._limits.cpu_limits],
            "memory_figures": [limit._asdict() for limit in self._limits.memory_limits],
            "gpu_source": self.gpus.source,
        }
