"""Any content of a variable or kernel file yields limits or warnings, never an exception."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.machine import cgroups
from runtime.machine.batch import BatchJob, get_granted_gpus
from runtime.machine.gpus.nvml import Device
from runtime.machine.gpus.visibility import select_visible_devices

HOST = os.uname().nodename
NUMBERS = ["0", "1", "8", "-1", "1.5", "0x10", "9" * 30, "٣", "max"]
SEPARATORS = [" ", "\n", "\r\n", "\t", ",", ":", "/", "=", "\x1b", "\x85", "\udcff"]


def generate_texts(*words):
    return st.lists(st.sampled_from([*words, *NUMBERS, *SEPARATORS]), max_size=10).map("".join)


def write_files(directory, files):
    for name, text in files.items():
        Path(directory, name).write_bytes(os.fsencode(text))


FILE_VARIABLES = ["PBS_NODEFILE", "PBS_GPUFILE", "PE_HOSTFILE", "_CONDOR_MACHINE_AD"]
VARIABLES = """
    SLURM_CPUS_PER_TASK SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE SLURM_NODEID SLURM_GPUS_ON_NODE SLURM_STEP_NUM_TASKS
    SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU MOAB_PROCCOUNT PBS_NP PBS_NUM_PPN NCPUS
    LSB_MCPU_HOSTS LSB_HOSTS LSB_DJOB_NUMPROC LSB_CG_MEMLIMIT NSLOTS SGE_HGR_gpu
"""
batch_texts = generate_texts(
    HOST, f"{HOST} ", "(x", ")", "G", "kb", "w", "Cpus = ", "Memory = ", "-gpu", "9" * 5000
)


@given(
    st.dictionaries(st.sampled_from(VARIABLES.split() + FILE_VARIABLES), batch_texts),
    st.dictionaries(st.sampled_from(FILE_VARIABLES), batch_texts),
)
def test_any_batch_variable_gives_limits_or_warnings(environment, files):
    with tempfile.TemporaryDirectory() as directory:
        write_files(directory, files)
        environment |= {name: f"{directory}/{name}" for name in files}
        job = BatchJob(environment)
        get_granted_gpus(environment)
    assert all(0 < amount < 1 << 63 for amount, _ in job.cpu_limits + job.memory_limits)
    assert all(
        warning.isprintable() and len(warning) < 1000 and "init(" in warning for warning in job.warnings
    )


@pytest.mark.parametrize("name", FILE_VARIABLES)
def test_pipe_or_device_in_batch_variable_is_not_read(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (str(tmp_path / "pipe"), "/dev/zero"):
        assert BatchJob({name: path}).cpu_limits == get_granted_gpus({name: path}) == []


CGROUP_FILES = """
    memory.max memory.high memory.current memory.events memory.stat memory.limit_in_bytes memory.oom_control
    cpu.max cpu.cfs_quota_us cpu.cfs_period_us
"""
GROUPS = ["0::/\n", "4:memory:/\n", "2:cpu,cpuacct:/\n"]
MOUNTS = ["1 1 0:1 / @ rw - cgroup2 none rw\n", "1 1 0:2 / @ rw shared:3 - cgroup none rw,cpu,memory\n"]
KEYS = ["oom_kill ", "total_rss ", "total_cache ", "inactive_file ", "hierarchical_memory_limit "]


@given(
    generate_texts(*GROUPS * 4, "..", "\0"),
    generate_texts(*MOUNTS * 6, " - ", "cgroup ", "\\040", "\0"),
    st.fixed_dictionaries(dict.fromkeys(CGROUP_FILES.split(), generate_texts(*KEYS, "1 0", "150000 100000"))),
)
def test_any_cgroup_file_content_is_tolerated(groups, mounts, files):
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(cgroups, "PROC_SELF", directory):
        write_files(directory, {"cgroup": groups, "mountinfo": mounts.replace("@", directory), **files})
        assert all(quota >= 0 for quota, _ in cgroups.read_cpu_quotas())
        for group in cgroups.list_memory_cgroups():
            assert group.limit_bytes is None or 0 < group.limit_bytes < cgroups.UNLIMITED
            assert isinstance(group.read_used_bytes(), int) and cgroups.read_oom_kill_count([group]) >= 0


DEVICES = [
    Device("GPU-a1", 0, "GPU-a1", "Small", 0),
    Device("GPU-a2", 1, "GPU-a2", "Large", 2),
    Device("MIG-b1", 2, "GPU-b", "Large", 0),
    Device("MIG-b2", 2, "GPU-b", "Large", 0),
]


@given(
    st.sampled_from(["CUDA_VISIBLE_DEVICES", "SGE_HGR_gpu"]),
    generate_texts("0,", "2,", "GPU-", "MIG-", "a1", "b", "+", "9" * 5000),
)
def test_any_gpu_list_selects_distinct_usable_devices(name, text):
    warnings = []
    selected = select_visible_devices(DEVICES, {name: text}, warnings)
    assert len(set(selected)) == len(selected) and set(selected) <= set(DEVICES) - {DEVICES[1]}
    assert all(warning.isprintable() for warning in warnings)
