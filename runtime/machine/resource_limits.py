"""The CPUs and memory that this job may use, and the source of each limit."""

import os
from operator import attrgetter
from typing import NamedTuple

from runtime.machine import cgroups
from runtime.machine.batch import BatchJob, Limit

__all__ = ["Limit", "ResourceLimits", "detect_resource_limits"]


class ResourceLimits(NamedTuple):
    """Every limit on this process. Among equal limits the first is reported."""

    cpu_limits: list[Limit]
    memory_limits: list[Limit]
    warnings: list[str]

    @property
    def cpus(self) -> Limit:
        """The lowest CPU limit."""
        return min(self.cpu_limits, key=attrgetter("amount"))

    @property
    def memory(self) -> Limit:
        """The lowest memory limit."""
        return min(self.memory_limits, key=attrgetter("amount"))


def detect_resource_limits() -> ResourceLimits:
    """Collect the limits of the batch job, the cgroups and the hardware, in that order."""
    job = BatchJob(os.environ)
    # Whole CPUs, and at least one: a quota of half a CPU must still run a default task.
    cpu_limits = job.cpu_limits + [
        Limit(max(1, int(quota)), source) for quota, source in cgroups.read_cpu_quotas()
    ]
    cpu_count = os.cpu_count() or 1
    if (affinity_count := os.process_cpu_count() or cpu_count) < cpu_count:
        cpu_limits.append(Limit(affinity_count, "the CPU affinity"))
    cpu_limits.append(Limit(cpu_count, "the machine's CPU count"))

    memory_limits = job.memory_limits + [
        Limit(group.limit_bytes, group.source) for group in cgroups.list_memory_cgroups() if group.limit_bytes
    ]
    memory_limits.append(Limit(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the machine's RAM"))
    return ResourceLimits(cpu_limits, memory_limits, job.warnings)
