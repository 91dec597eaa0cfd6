"""The resources that a batch system has granted to this job on this host."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

_MIB = 1 << 20
_QSTAT_TIMEOUT = 3.0
_SLURM_CONFIG_PATHS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")  # The second if configless.


class Limit(NamedTuple):
    """An upper bound on CPUs or bytes."""

    amount: float
    source: str  # Completes "the limit of 32 GB (from ...)".


class BatchJob:
    """The limits that a job's variables state. A variable that cannot be parsed adds a warning."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.cpu_limits: list[Limit] = []
        self.memory_limits: list[Limit] = []
        self.warnings: list[str] = []
        self._environment = environment
        self._read_slurm()
        self._read_pbs()
        self._read_lsf()
        self._read_sge()
        self._read_condor()

    def _read_slurm(self) -> None:
        def parse_node_entry(text: str) -> int:  # "8(x2),4" means 8, 8, 4.
            node_index = int(self._environment.get("SLURM_NODEID", 0))
            for entry in text.split(","):
                cpu_count, _, repeat_count = entry.removesuffix(")").partition("(x")
                node_index -= int(repeat_count or 1)
                if node_index < 0:
                    return int(cpu_count)
            raise ValueError(text)

        # The batch script has the CPUs of all tasks on its node. Each of srun's tasks has only its own.
        task_cpus = 0
        if self._parse_variable("SLURM_STEP_NUM_TASKS", int) > 1:
            task_cpus = self._add_cpu_limit("SLURM_CPUS_PER_TASK")
        cpu_count = (
            self._add_cpu_limit("SLURM_CPUS_ON_NODE")
            or self._add_cpu_limit("SLURM_JOB_CPUS_PER_NODE", parse_node_entry)
            or task_cpus
            or self._add_cpu_limit("SLURM_CPUS_PER_TASK")
        )
        gpu_count = self._parse_variable("SLURM_GPUS_ON_NODE", int)
        self._add_memory_limit("SLURM_MEM_PER_NODE", _parse_bytes)
        if cpu_count:
            self._add_memory_limit("SLURM_MEM_PER_CPU", _parse_bytes, cpu_count, "CPUs")
        if gpu_count:
            self._add_memory_limit("SLURM_MEM_PER_GPU", _parse_bytes, gpu_count, "GPUs")
        # A job has only one of the three options, but also inherits the variable of the job that submitted
        # it. Which is which cannot be told. If the largest is the inherited one, the cgroup corrects it.
        self.memory_limits = sorted(self.memory_limits)[-1:]

    def _read_pbs(self) -> None:
        self._add_cpu_limit("MOAB_PROCCOUNT")
        if not any(name.startswith("PBS_") for name in self._environment):
            return  # NCPUS alone may be unrelated to PBS.
        self._add_cpu_limit("PBS_NP")
        # PBS Pro sets NCPUS, and its node file has a line for each MPI rank. Torque's has one for each slot.
        cpu_count = (
            self._add_cpu_limit("NCPUS")
            or self._add_cpu_limit("PBS_NODEFILE", lambda path: _count_this_host(_read_text(path)))
            or self._add_cpu_limit("PBS_NUM_PPN")
        )
        if size := self._parse_variable("PBS_JOBID", lambda job_id: _query_pbs_memory(job_id, cpu_count)):
            self.memory_limits.append(Limit(size, "PBS_JOBID through qstat -f"))

    def _read_lsf(self) -> None:
        def count_host_slots(text: str) -> int:
            words = text.split()
            pairs = zip(words[::2], words[1::2], strict=True)
            return sum(int(slot_count) for host, slot_count in pairs if _is_this_host(host))

        host_slots = self._add_cpu_limit("LSB_MCPU_HOSTS", count_host_slots) or self._add_cpu_limit(
            "LSB_HOSTS", _count_this_host
        )
        job_slots = self._add_cpu_limit("LSB_DJOB_NUMPROC")
        # At some sites the limit is for each slot. Where it is for the whole job, the cgroup shows that.
        if slot_count := min(filter(None, (host_slots, job_slots)), default=0):
            self._add_memory_limit("LSB_CG_MEMLIMIT", lambda text: int(text, 0), slot_count, "slots")

    def _read_sge(self) -> None:
        def count_host_slots(path: str) -> int:
            rows = [line.split()[:2] for line in _read_text(path).splitlines() if line.strip()]
            return sum(int(slot_count) for host, slot_count in rows if _is_this_host(host))

        self._add_cpu_limit("PE_HOSTFILE", count_host_slots)
        self._add_cpu_limit("NSLOTS")

    def _read_condor(self) -> None:
        variable = "_CONDOR_MACHINE_AD"
        self._add_cpu_limit(variable, lambda path: int(_find_attribute(_read_text(path), "Cpus")))
        self._add_memory_limit(
            variable, lambda path: _parse_bytes(_find_attribute(_read_text(path), "Memory"))
        )

    def _add_cpu_limit(self, name: str, parse: Callable[[str], int] = int) -> int:
        if cpu_count := self._parse_variable(name, parse):
            self.cpu_limits.append(Limit(cpu_count, name))
        return cpu_count

    def _add_memory_limit(
        self, name: str, parse: Callable[[str], int], count: int = 1, unit: str = ""
    ) -> None:
        if size := self._parse_variable(name, lambda text: parse(text) * count):
            self.memory_limits.append(Limit(size, f"{name} x {count} {unit}" if unit else name))

    def _parse_variable(self, name: str, parse: Callable[[str], int]) -> int:
        """Return 0 for no limit, which is also what SLURM's --mem=0 means."""
        if not (text := self._environment.get(name, "").strip()):
            return 0
        try:
            if not 0 <= (amount := parse(text)) < 1 << 63:
                raise ValueError("out of range")
        except (ValueError, OSError) as error:
            self.warnings.append(
                f"Could not read the job's resource limit from {name}={text!r:.200} ({error!s:.200}), so it is "
                "ignored. Set the limits with init(num_cpus=..., memory=...)."
            )
            return 0
        return amount


def get_granted_gpus(environment: Mapping[str, str]) -> list[str]:
    """Return the indices or UUIDs from a batch system that grants GPUs without hiding the others."""
    with suppress(OSError, ValueError):  # Torque sets the variable even in a job that has no such file.
        rows = [line.rpartition("-gpu") for line in _read_text(environment.get("PBS_GPUFILE", "")).split()]
        return list(dict.fromkeys(index for host, _, index in rows if _is_this_host(host)))
    words = (environment.get("SGE_HGR_gpu") or environment.get("SGE_HGR_gpu_card", "")).split()
    return list(dict.fromkeys(word.removeprefix("gpu") for word in words))


def has_gpu_shards(environment: Mapping[str, str]) -> bool:
    """Return whether SLURM has granted parts of GPUs (--gres=shard or mps) that other jobs use too."""
    return environment.get("SLURM_SHARDS_ON_NODE", "0") not in ("", "0") or (
        "SLURM_JOB_ID" in environment and "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in environment
    )


def is_rss_summed(environment: Mapping[str, str]) -> bool:
    """Return whether the site limits the sum of resident sets, which counts a shared page in each process."""
    if override := environment.get("NESTUNE_SUM_RSS"):
        return override != "0"
    if "SLURM_JOB_ID" in environment:
        for path in (environment.get("SLURM_CONF", ""), *_SLURM_CONFIG_PATHS):
            with suppress(OSError, ValueError):
                options = _find_attribute(_read_text(path), "JobAcctGatherParams").lower()
                return "overmemorykill" in options and not re.search("usepss|noshare", options)
    return False


def _query_pbs_memory(job_id: str, cpu_count: int) -> int:
    """PBS and Torque export no variable with the memory request, so only the server has it."""
    import shutil
    import subprocess

    if not shutil.which("qstat"):
        return 0
    try:
        listing = subprocess.check_output(
            ["qstat", "-f", job_id],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_QSTAT_TIMEOUT,
        )
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from error
    job_bytes = _parse_bytes(_find_attribute(listing, "Resource_List.mem"), unit=1)
    return job_bytes or cpu_count * _parse_bytes(_find_attribute(listing, "Resource_List.pmem"), unit=1)


def _parse_bytes(text: str, unit: int = _MIB) -> int:
    """Batch systems count in powers of 1024, however they spell the suffix."""
    if not (match := re.fullmatch(r"(\d+)([kmgtp]?)([bw]?)", text.lower())):
        raise ValueError("not a size")
    number, prefix, suffix = match.groups()
    if prefix or suffix:
        unit = 1024 ** " kmgtp".index(prefix or " ") * (8 if suffix == "w" else 1)  # PBS's "w" is a word.
    return int(number) * unit


def _find_attribute(listing: str, name: str) -> str:
    match = re.search(rf"^[ \t]*{re.escape(name)} *= *(\S+)", listing, re.MULTILINE | re.IGNORECASE)
    return match[1] if match else "0"


def _count_this_host(hosts: str) -> int:
    return sum(map(_is_this_host, hosts.split()))


def _is_this_host(name: str) -> bool:
    return name.partition(".")[0].lower() == os.uname().nodename.partition(".")[0].lower()


def _read_text(path: str) -> str:
    if not os.path.isfile(path):  # Reading a pipe or a device might never end.
        raise OSError("not a regular file")
    with open(path) as file:
        return file.read()
