import os

import pytest

from runtime.machine import cgroups
from runtime.machine.batch import BatchJob, is_rss_summed
from runtime.machine.resource_limits import detect_resource_limits
from runtime.machine.threads import get_thread_environment

MB, GB = 1 << 20, 1 << 30
HOST = os.uname().nodename


def get_min_amount(limits):
    return min(limits)[0] if limits else None


@pytest.mark.parametrize(
    ("environment", "cpus", "memory"),
    [
        ({}, None, None),
        ({"SLURM_CPUS_ON_NODE": "2", "SLURM_MEM_PER_NODE": "32768"}, 2, 32 * GB),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "4", "SLURM_MEM_PER_CPU": "1024"}, 8, 8 * GB),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "4", "SLURM_STEP_NUM_TASKS": "2"}, 4, None),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_MEM_PER_CPU": "1024"}, 4, 4 * GB),
        ({"SLURM_CPUS_ON_NODE": "2", "SLURM_MEM_PER_NODE": "4096", "SLURM_MEM_PER_CPU": "512"}, 2, 4 * GB),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "1024", "SLURM_MEM_PER_CPU": "512"}, 8, 4 * GB),
        ({"SLURM_JOB_CPUS_PER_NODE": "8(x2),4"}, 8, None),
        ({"SLURM_JOB_CPUS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2"}, 4, None),
        ({"SLURM_MEM_PER_GPU": "4G", "SLURM_GPUS_ON_NODE": "2"}, None, 8 * GB),
        ({"SLURM_MEM_PER_NODE": "0", "SLURM_CPUS_PER_TASK": ""}, None, None),
        ({"NCPUS": "3"}, None, None),
        ({"NCPUS": "3", "PBS_NODEFILE": [HOST]}, 3, None),
        ({"PBS_NODEFILE": [HOST, f"{HOST}.cluster", "other"], "PBS_NUM_PPN": "1", "PBS_NP": "3"}, 2, None),
        ({"PBS_NODEFILE": ["alias"], "PBS_NUM_PPN": "4"}, 4, None),
        ({"MOAB_PROCCOUNT": "2"}, 2, None),
        ({"LSB_MCPU_HOSTS": f"other 4 {HOST} 2 ", "LSB_DJOB_NUMPROC": "6"}, 2, None),
        ({"LSB_HOSTS": f"{HOST} {HOST} {HOST} other", "LSB_CG_MEMLIMIT": "0x80000000"}, 3, 6 * GB),
        ({"LSB_DJOB_NUMPROC": "1", "LSB_CG_MEMLIMIT": str(GB)}, 1, GB),
        ({"NSLOTS": "6", "PE_HOSTFILE": ["other 4 all.q UNDEFINED", f"{HOST} 2 all.q UNDEFINED"]}, 2, None),
        ({"_CONDOR_MACHINE_AD": ["TotalCpus = 64.0", "Cpus = 2", "Memory = 4096"]}, 2, 4 * GB),
    ],
)
def test_batch_variables_give_cpu_and_memory_limits(environment, cpus, memory, tmp_path):
    for name, value in environment.items():
        if isinstance(value, list):
            (tmp_path / name).write_text("\n".join(value) + "\n")
            environment = {**environment, name: str(tmp_path / name)}
    job = BatchJob(environment)
    assert (get_min_amount(job.cpu_limits), get_min_amount(job.memory_limits), job.warnings) == (
        cpus,
        memory,
        [],
    )


@pytest.mark.parametrize(
    ("line", "memory"), [("mem = 32gb", 32 * GB), ("mem = 1gw", 8 * GB), ("pmem = 2097152kb", 4 * GB)]
)
def test_pbs_memory_comes_from_qstat(line, memory, tmp_path, monkeypatch):
    qstat = tmp_path / "qstat"
    qstat.write_text(f"#!/bin/sh\necho '    resources_used.mem = 5kb'\necho '    Resource_List.{line}'\n")
    qstat.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    environment = {"PBS_JOBID": "1.server", "PBS_NUM_PPN": "2"}
    assert BatchJob(environment).memory_limits == [(memory, "PBS_JOBID through qstat -f")]
    qstat.write_text("#!/bin/sh\nexit 1\n")
    assert "PBS_JOBID" in BatchJob(environment).warnings[0]


@pytest.mark.parametrize("value", ["lots", "-4", "2 x 2"])
@pytest.mark.parametrize(
    "name", ["SLURM_MEM_PER_NODE", "SLURM_JOB_CPUS_PER_NODE", "PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE"]
)
def test_unparsable_variable_is_ignored_with_warning(name, value):
    job = BatchJob({name: value, "NSLOTS": "3"})
    assert (job.cpu_limits, job.memory_limits) == ([(3, "NSLOTS")], [])
    assert len(job.warnings) == 1 and name in job.warnings[0]


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("JobAcctGatherParams=OverMemoryKill", {}, True),
        ("JobAcctGatherParams=OverMemoryKill", {"NESTUNE_SUM_RSS": "0"}, False),
        ("JobAcctGatherParams=UsePss,OverMemoryKill", {}, False),
        ("#JobAcctGatherParams=OverMemoryKill", {}, False),
        ("", {"NESTUNE_SUM_RSS": "1"}, True),
    ],
)
def test_rss_summing_is_detected_from_slurm_config(line, variables, expected, tmp_path):
    (settings := tmp_path / "slurm.conf").write_text(f"ClusterName=test\n{line}\n")
    assert is_rss_summed({"SLURM_JOB_ID": "1", "SLURM_CONF": str(settings), **variables}) is expected


def test_lowest_limit_applies_and_names_its_source(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4096")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    monkeypatch.setattr(cgroups, "read_cpu_quotas", lambda: [(2.5, "quota")])
    limits = detect_resource_limits()
    assert limits.cpus == (1, "the CPU affinity")
    assert limits.memory == (64 * MB, "SLURM_MEM_PER_NODE")
    assert [limit.amount for limit in limits.cpu_limits] == [4096, 2, 1, 128]


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [(None, "4"), ("64", "4"), ("2", "2"), ("2,8", "2"), ("", "4"), ("0", "4"), ("x", "4")],
)
def test_inherited_thread_count_is_an_upper_bound(inherited, expected):
    names = ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "MKL_NUM_THREADS"]
    variables = get_thread_environment({} if inherited is None else dict.fromkeys(names, inherited), 4)
    assert [variables.get(name) for name in names] == [
        expected,
        expected,
        None if inherited is None else expected,
    ]


def test_task_thread_count_follows_num_cpus_in_a_batch_job(run_script):
    source = """
        import os, runtime
        read_count = runtime.remote(lambda: os.environ["OMP_NUM_THREADS"])
        overridden = read_count.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "7"}})
        print(*runtime.get([read_count.remote(), overridden.remote()]))
    """
    assert run_script(source, env={"PBS_ENVIRONMENT": "PBS_BATCH", "OMP_NUM_THREADS": "2"}).stdout == "1 7\n"


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    def write_cgroup_files(cgroup, mountinfo, files):
        for name, text in {"cgroup": cgroup, "mountinfo": mountinfo.format(tmp_path), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(cgroups, "PROC_SELF", str(tmp_path))
    return write_cgroup_files


def test_cgroup_v2_ancestor_limits_apply(write_cgroup_files, tmp_path):
    files = {
        "v2/job/memory.max": str(300 * MB),
        "v2/job/cpu.max": "50000 100000",
        "v2/job/memory.current": "1000",
        "v2/job/memory.stat": "anon 300\ninactive_file 400\nactive_file 200\nslab_reclaimable 50",
        "v2/job/step/memory.max": "max",
        "v2/job/step/memory.high": str(400 * MB),
        "v2/job/step/memory.events": "oom 5\noom_kill 2\noom_group_kill 0",
        "v2/job/step/cpu.max": "max 100000",
    }
    write_cgroup_files("0::/job/step", "30 1 0:1 / {}/v2 rw shared:9 - cgroup2 cgroup2 rw", files)
    limits = detect_resource_limits()
    assert limits.memory == (300 * MB, f"the cgroup's {tmp_path}/v2/job/memory.max")
    assert limits.cpus == (1, f"the cgroup's {tmp_path}/v2/job/cpu.max")
    step, job, root = cgroups.list_memory_cgroups()
    assert (step.limit_bytes, root.limit_bytes, job.read_used_bytes()) == (400 * MB, None, 350)
    assert cgroups.read_oom_kill_count([step, job, root]) == 2


def test_oom_kills_are_read_from_nearest_cgroup_with_memory_controller(write_cgroup_files):
    files = {"v2/job/memory.events": "oom_kill 7", "v2/job/step/memory.events": "oom_kill 2"}
    write_cgroup_files("0::/job/step/task", "30 1 0:1 / {}/v2 rw - cgroup2 cgroup2 rw", files)
    assert cgroups.read_oom_kill_count(cgroups.list_memory_cgroups()) == 2


def test_cgroup_v1_limits_apply_in_container_with_v2_mounted(write_cgroup_files):
    mounts = (
        "30 1 0:1 / {0}/v2 rw - cgroup2 cgroup2 rw\n"
        "31 1 0:2 /docker/abc {0}/memory rw - cgroup cgroup rw,memory\n"
        "32 1 0:3 /docker/abc {0}/cpuset rw - cgroup cgroup rw,cpuset\n"
        "33 1 0:4 /docker/abc {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
    )
    files = {
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/memory.stat": f"hierarchical_memory_limit {GB}\ntotal_cache 700\ntotal_rss 300\n"
        "total_inactive_file 400\ntotal_active_file 200",
        "cpu/cpu.cfs_quota_us": "250000",
        "cpu/cpu.cfs_period_us": "100000",
    }
    write_cgroup_files("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", mounts, files)
    [group] = cgroups.list_memory_cgroups()
    assert (group.limit_bytes, group.read_used_bytes()) == (GB, 400)
    assert get_min_amount(cgroups.read_cpu_quotas()) == 2.5


def test_escaped_systemd_mount_path_is_resolved(write_cgroup_files):
    mount = r"30 1 0:1 /a\134x2db.slice {}/my\040job rw - cgroup2 cgroup2 rw"
    write_cgroup_files(r"0::/a\x2db.slice", mount, {"my job/memory.max": str(GB)})
    assert [group.limit_bytes for group in cgroups.list_memory_cgroups()] == [GB]


def test_machine_ram_is_the_limit_without_cgroups(write_cgroup_files):
    write_cgroup_files("0::/", "", {})
    assert detect_resource_limits().memory.source == "the machine's RAM"


def test_real_cgroup_limit_is_detected(create_memory_cgroup, run_script):
    source = "from runtime.machine.resource_limits import *; print(*detect_resource_limits().memory)"
    output = run_script(source, preexec_fn=create_memory_cgroup(200 * MB)).stdout
    assert output.startswith(f"{200 * MB} the cgroup's ") and "nestune-test" in output
