"""Machines that differ, join, leave and are partitioned."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from isolated_cluster import IsolatedCluster

import runtime as ray
from runtime import exceptions
from runtime.util import get_node_ip_address as get_ip

MB = 1 << 20


@pytest.fixture
def connected_cluster(cluster):
    ray.init(cluster, ignore_reinit_error=True)
    return cluster


@pytest.fixture
def idle_cluster(cluster):
    ray.shutdown()
    yield cluster
    ray.shutdown()


@ray.remote(num_cpus=1)
class CpuHolder:
    """Occupies the one CPU of a machine."""

    def run(self, function, *args):
        return function(*args)


def occupy_machines():
    """Return an actor on each machine, by IP address."""
    holders = [CpuHolder.remote(), CpuHolder.remote()]
    return dict(zip(ray.get([holder.run.remote(get_ip) for holder in holders]), holders, strict=True))


def test_each_dask_worker_is_a_machine(connected_cluster):
    assert (
        occupy_machines().keys()
        == {node["NodeManagerAddress"] for node in ray.nodes()}
        == {m.ip for m in connected_cluster.machines}
    )
    assert ray.cluster_resources()["CPU"] == 2
    replica = ray.get(ray.remote(lambda: ray.get_runtime_context().get_node_id()).remote())
    assert replica in {node["NodeID"] for node in ray.nodes()}
    with pytest.raises(
        exceptions.InfeasibleError, match="needs 2 CPUs, and the machine that comes nearest has 1"
    ):
        ray.get(ray.remote(get_ip).options(num_cpus=2).remote())


def test_priorities_apply_across_machines(connected_cluster):
    holders, inbox = occupy_machines(), ray.Inbox()
    refs = {
        ray.remote(get_ip).options(priority=rank, inbox=inbox).remote(): rank for rank in (1, 4, 0, 3, 2, 5)
    }
    holders.clear()
    events = [inbox.get() for _ in range(12)]
    assert [refs[event.ref] for event in events if event.kind == "started"] == [5, 4, 3, 2, 1, 0]


def test_push_and_pull_apply_changes_in_both_directions(connected_cluster):
    driver_directory = connected_cluster.private_directory / "directory"
    (driver_directory / "old").mkdir(parents=True)
    for name in ("old/a", "keep", "blocked"):
        (driver_directory / name).write_text(name)
    holder = CpuHolder.remote()

    def run_in_replica(action):
        return ray.get(holder.run.remote(lambda: action(Path(ray.files.local(str(driver_directory))))))

    def change_files(replica):
        ray.files.pull(str(replica))
        (replica / "old/a").unlink()
        (replica / "link").symlink_to("keep")
        for text in ("one", "two"):  # The same size, and within the resolution of mtime.
            (replica / "keep").write_text(text)
            ray.files.push(str(replica))

    def list_files(replica):
        ray.files.pull(str(replica))
        return sorted(path.name for path in replica.rglob("*"))

    def fail_push(replica):
        (replica / "conflict").mkdir()
        (replica / "conflict/large").write_bytes(bytes(5 * MB))
        with pytest.raises(FileExistsError):
            ray.files.push(str(replica))
        shutil.rmtree(replica.parents[len(driver_directory.parts) - 2])  # The whole replica.

    run_in_replica(change_files)
    assert (driver_directory / "link").read_text() == "two" and not (driver_directory / "old/a").exists()
    (driver_directory / "blocked").rename(driver_directory / "new")
    assert run_in_replica(list_files) == ["keep", "link", "new", "old"]
    (driver_directory / "conflict").touch()
    run_in_replica(fail_push)
    ray.kill(holder)
    occupy_machines()
    assert sorted(os.listdir(driver_directory)) == ["conflict", "keep", "link", "new", "old"]


def test_large_object_is_transferred_once_and_not_through_the_driver(connected_cluster, wait_until):
    (producer_ip, producer), (reader_ip, reader) = occupy_machines().items()
    large_ref = producer.run.remote(np.ones, 40 * MB, "u1")
    ray.wait([large_ref])
    sent, received = (
        connected_cluster.get_machine(producer_ip).get_sent_bytes(),
        connected_cluster.get_machine(reader_ip).get_received_bytes(),
    )
    fetched = ray.state()["fetched"]
    assert ray.get([reader.run.remote(np.sum, large_ref) for _ in range(5)]) == [40 * MB] * 5
    assert 40 * MB < connected_cluster.get_machine(producer_ip).get_sent_bytes() - sent < 80 * MB
    assert 40 * MB < connected_cluster.get_machine(reader_ip).get_received_bytes() - received < 80 * MB
    assert ray.state()["fetched"] == fetched
    assert ray.get(large_ref).sum() == 40 * MB

    def count_stored_objects():
        state = ray.state()
        return [node["store"]["in_memory"] // (40 * MB) for node in (state, *state["machines"])]

    wait_until(lambda: count_stored_objects() == [1, 1, 1])
    listing = subprocess.check_output([Path(sys.executable).with_name("nestune"), "memory"], text=True)
    assert "2 other machines" in listing and producer_ip in listing
    del large_ref
    wait_until(lambda: count_stored_objects() == [0, 0, 0])


def test_slow_fetch_times_out_and_blocks_nothing_else(connected_cluster):
    (producer_ip, producer), (_, other) = occupy_machines().items()
    large = producer.run.remote(np.ones, MB)
    ray.wait([large])
    connected_cluster.get_machine(producer_ip).disconnect()
    try:
        with pytest.raises(exceptions.GetTimeoutError, match="another machine"):
            ray.get(large, timeout=0.1)
        assert ray.get(other.run.remote(abs, -1)) == 1
    finally:
        connected_cluster.get_machine(producer_ip).connect()
    assert ray.get(large).sum() == MB


def test_machine_whose_node_dies_joins_again(connected_cluster, wait_until):
    before = {node["NodeID"] for node in ray.nodes()}
    occupy_machines()
    machine = connected_cluster.machines[0]
    old_processes = machine.get_run_processes()
    next(process for process in old_processes if "cluster.remote_node" in " ".join(process.cmdline())).kill()
    wait_until(lambda: {node["NodeID"] for node in ray.nodes()} - before)
    assert len(occupy_machines()) == 2 and len(machine.get_run_directories()) == 1
    assert not set(old_processes) & set(machine.get_run_processes())


def test_machines_join_again_when_the_bridge_dies(connected_cluster, wait_until):
    old_ids = {node["NodeID"] for node in ray.nodes()}
    [bridge_pid] = [entry["pid"] for entry in ray.state()["processes"] if entry["role"] == "bridge"]
    os.kill(bridge_pid, signal.SIGKILL)
    wait_until(lambda: len({node["NodeID"] for node in ray.nodes()} - old_ids) == 2)
    assert len(occupy_machines()) == 2


# As setproctitle does; fields 50 and 51 of stat are the bounds of the environment.
CLEAR_ENVIRONMENT = (
    "a, b = map(int, open('/proc/self/stat').read().split()[49:51]); ctypes.memset(a, 0, b - a)"
)


@pytest.mark.parametrize("first_line", ["pass", CLEAR_ENVIRONMENT], ids=["plain", "retitled"])
def test_modules_and_environment_changes_are_sent_but_shell_secrets_are_not(
    idle_cluster, run_script, first_line
):
    source = f"""
        import ctypes, os, sys, runtime as ray
        {first_line}
        sys.path.insert(0, os.getcwd())
        os.environ.update(CHANGED="yes", SLURM_JOB_ID="1")
        ray.init({idle_cluster.scheduler_address!r})

        @ray.remote
        def read_settings(depth):
            import model
            names = "CHANGED", "KERAS_BACKEND", "SECRET", "SLURM_JOB_ID"
            seen = model.ANSWER, os.path.exists(model.__file__), *map(os.environ.get, names)
            return [seen, *(ray.get(read_settings.remote(depth - 1)) if depth else ())]

        print(set(ray.get(read_settings.remote(2))))
    """
    launch_directory = idle_cluster.private_directory / "not-on-the-workers"
    launch_directory.mkdir(exist_ok=True)
    (launch_directory / "model.py").write_text("ANSWER = 42")
    printed = run_script(source, cwd=launch_directory, env={"SECRET": "s", "KERAS_BACKEND": "jax"}).stdout
    assert printed == "{(42, False, 'yes', 'jax', None, None)}\n"


def test_script_state_reaches_machines_that_lack_its_files(idle_cluster, run_script):
    project = idle_cluster.private_directory / "project"
    (project / "site-packages").mkdir(parents=True)
    (project / "site-packages/login_node_only.py").write_text("")
    (project / "registry.py").write_text(f"NAMES = []\nRATE = 1\nPADDING = {os.urandom(50_000).hex()!r}")
    (project / "plugin.py").write_text("import registry\nregistry.NAMES.append('plugin')")
    source = f"""
        import logging, multiprocessing, os, sys, warnings
        sys.path[:0] = [os.getcwd(), os.getcwd() + "/site-packages"]
        import login_node_only, registry, plugin, numpy, runtime as ray, tuner as tune

        registry.RATE = 5
        SCALE = 7
        numpy.seterr(divide="raise")
        logging.getLogger("model").setLevel(13)
        ray.init({idle_cluster.scheduler_address!r})

        def read_state(_=None):
            level = logging.getLogger("model").level
            return registry.RATE, registry.NAMES, eval("SCALE"), numpy.geterr()["divide"], level

        def train(config):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                in_child = pool.apply(read_state)
            return {{"states": repr([read_state(), ray.get(ray.remote(read_state).remote()), in_child])}}

        run_config = tune.RunConfig(storage_path="results", verbose=0)
        [result] = tune.Tuner(train, run_config=run_config).fit()
        assert result.metrics.get("states") == repr([read_state()] * 3), (result.error, result.metrics)
    """
    run_script(source, cwd=project)


@pytest.mark.parametrize("ending", ["shutdown", "death", "death of its node"])
def test_run_leaves_the_cluster_clean_and_usable(idle_cluster, launch_script, wait_until, ending):
    driver = launch_script(
        f"""
        import subprocess, time, numpy, runtime as ray
        ray.init({idle_cluster.scheduler_address!r})
        kept = ray.remote(lambda: numpy.ones(10**6)).remote()
        child = ray.get(ray.remote(lambda: subprocess.Popen(["setsid", "sleep", "600"]).pid).remote())
        busy = [ray.remote(lambda: time.sleep(600)).remote() for _ in range(2)]
        print(child, ray.state()["processes"][1]["pid"], flush=True)
        input()
        ray.shutdown()
    """,
        stdin=-1,
    )
    child, node = map(int, driver.stdout.readline().split())
    assert all(
        machine.get_run_processes() and machine.get_run_directories() for machine in idle_cluster.machines
    )
    if ending == "shutdown":
        driver.communicate("\n")
        assert not os.path.exists(f"/proc/{child}")
    else:
        os.kill(driver.pid if ending == "death" else node, signal.SIGKILL)
    client = idle_cluster.client

    def find_leftovers():
        names = client.run(lambda dask_worker: [*dask_worker.handlers, *dask_worker.plugins])
        names[""] = client.run_on_scheduler(
            lambda dask_scheduler: [*dask_scheduler.handlers, *dask_scheduler.plugins]
        )
        leftovers = [name for host_names in names.values() for name in host_names if "nestune" in name]
        for machine in idle_cluster.machines:
            leftovers += machine.get_run_processes() + machine.get_run_directories()
        return leftovers

    # A plugin that an earlier run has installed, and never connected to, lasts for a minute.
    wait_until(lambda: not find_leftovers() and not os.path.exists(f"/proc/{child}"), 90)
    assert client.submit(abs, -3, pure=False).result() == 3


def test_clock_of_a_remote_task_stops_while_the_driver_is_suspended(
    idle_cluster, launch_script, tmp_path, wait_until
):
    driver = launch_script(f"""
        import pathlib, time, runtime as ray

        def is_clock_running():
            start_time = ray.get_active_time()
            time.sleep(0.02)
            return ray.get_active_time() > start_time

        @ray.remote
        def record_clock_states():
            for index, expected in enumerate([True, False, True]):
                while is_clock_running() != expected:
                    pass
                pathlib.Path({str(tmp_path)!r}, f"state{{index}}").touch()

        ray.init({idle_cluster.scheduler_address!r})
        ray.get(record_clock_states.remote())
    """)
    wait_until((tmp_path / "state0").exists)
    driver.send_signal(signal.SIGSTOP)
    wait_until((tmp_path / "state1").exists)
    driver.send_signal(signal.SIGCONT)
    assert driver.wait() == 0, driver.stderr.read()


def test_healed_partition_counts_no_result_twice(idle_cluster, tmp_path, wait_until, monkeypatch):
    monkeypatch.setenv("NESTUNE_MACHINE_TIMEOUT", "6")
    ray.init(cluster := idle_cluster)

    @ray.remote
    def run_task():
        (tmp_path / f"began-{get_ip()}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        (tmp_path / f"ended-{get_ip()}").touch()
        ray.send(get_ip())
        return get_ip()

    inbox = ray.Inbox()
    ref = run_task.options(inbox=inbox).remote()
    first = wait_until(lambda: list(tmp_path.glob("began-*")))[0].name.removeprefix("began-")
    cluster.get_machine(first).disconnect()
    try:
        (tmp_path / "go").touch()  # It finishes, and its result waits in the partitioned connection.
        second = ray.get(ref)
    finally:
        cluster.get_machine(first).connect()
    assert (tmp_path / f"ended-{first}").exists() and second != first
    wait_until(lambda: ray.cluster_resources()["CPU"] == 2, 120)  # TCP retries at ever longer intervals.
    assert occupy_machines().keys() == {first, second}
    events = [inbox.get() for _ in range(4)]
    assert inbox.get(0.2) is None
    assert [event.kind for event in events] == ["started", "started", "message", "ended"]
    assert events[2].value == second
    assert [node["Alive"] for node in ray.nodes() if node["NodeManagerAddress"] == first] == [False, True]


@pytest.fixture
def simulated_gpu(tmp_path):
    """The environment of a machine with one GPU, which frees memory late."""
    driver = Path(__file__).parents[1] / "machine/simulated_driver/site-packages"
    env = {"SIMULATED_GPUS": str(tmp_path), "PYTHONPATH": str(driver)}
    subprocess.run(
        [sys.executable, "-c", "import pynvml; pynvml.configure(free_delay=0.3)"], env=env, check=True
    )
    return env | {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}


def fill_gpu():
    import pynvml

    pynvml.allocate(12 << 30)
    return ray.get_gpu_ids()


def test_late_machine_adds_its_resources_and_its_loss_is_survived(
    idle_cluster, simulated_gpu, wait_until, capsys, tmp_path
):
    ray.init(idle_cluster.scheduler_address)  # An address says nothing of which workers are still to come.
    special = ray.remote(lambda function, *args: function(*args)).options(resources={"special": 1})
    variables = special.remote(lambda: [os.environ.get(name) for name in ("MKL_NUM_THREADS", "SLURM_JOB_ID")])
    wait_until(lambda: "waits for a machine with 1 of 'special' to join" in capsys.readouterr().err)
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1", **simulated_gpu}
    late = idle_cluster.add_machines(
        "--nthreads", "2", "--resources", "special=2", "--memory-limit", "2GiB", env=job
    )
    assert ray.get(variables) == [None, "7"]
    assert ray.nodes()[-1]["Resources"] == {"CPU": 1, "GPU": 1, "special": 2, "memory": 2048 * MB}

    on_gpu = special.options(num_gpus=1, num_cpus=0, max_retries=0)
    assert ray.get([on_gpu.remote(fill_gpu) for _ in range(3)]) == [[0]] * 3
    with pytest.raises(exceptions.OutOfMemoryError, match="memory= option"):
        ray.get(special.options(memory="100MB").remote(lambda: (b"x" * 300 * MB, time.sleep(60))))

    large, small = special.remote(bytes, MB), special.remote(bytes, 3)
    ray.wait([large, small], num_returns=2)
    actor = CpuHolder.options(num_cpus=0, resources={"special": 1}).remote()
    assert ray.get(actor.run.remote(get_ip)) == late.ip
    holders = [CpuHolder.remote(), CpuHolder.remote(), CpuHolder.remote()]
    holders = dict(zip(ray.get([holder.run.remote(get_ip) for holder in holders]), holders, strict=True))
    del holders[late.ip]

    def hang_on_late_machine():
        (tmp_path / "began").touch()
        time.sleep(600 * (get_ip() == late_ip))
        return ray.get_runtime_context().attempt_number

    late_ip = late.ip
    retried = ray.remote(hang_on_late_machine).remote()
    wait_until((tmp_path / "began").exists)
    for process in late.get_run_processes():  # As a batch system ends a job.
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    late.kill()
    holders.clear()
    assert ray.get([retried, small]) == [1, bytes(3)]
    for ref in (large, ray.remote(len).remote(large)):
        with pytest.raises(exceptions.ObjectLostError, match="machine that held it"):
            ray.get(ref)
    with pytest.raises(exceptions.ActorDiedError, match=r"machine .* was lost"):
        ray.get(actor.run.remote(get_ip))


def test_worker_with_another_version_is_refused(idle_cluster, capsys, wait_until):
    def override_version(name, version):
        import sysconfig
        from importlib import metadata

        sys.originals = getattr(sys, "originals", (sysconfig.get_python_version, metadata.version))
        sysconfig.get_python_version, metadata.version = sys.originals
        if name == "Python":
            sysconfig.get_python_version = lambda: version
        elif name:
            metadata.version = lambda _: version

    first, second = idle_cluster.client.nthreads()
    try:
        idle_cluster.client.run(override_version, "nestune", "0.0.1", workers=[first])
        ray.init(idle_cluster.client)
        assert ray.cluster_resources()["CPU"] == 1
        wait_until(
            lambda: f"{first} is refused: it has nestune 0.0.1, and the driver has" in capsys.readouterr().err
        )
        ray.shutdown()
        idle_cluster.client.run(override_version, "Python", "3.99")
        with pytest.raises(
            ValueError, match=r"No worker can take part.*Python 3\.99.*Install the same on both"
        ):
            ray.init(idle_cluster.client)
    finally:
        idle_cluster.client.run(override_version, "", "", workers=[first, second])


def test_invalid_addresses_raise(idle_cluster):
    import dask.config

    with pytest.raises(ValueError, match="--nthreads"):
        ray.init(idle_cluster, num_cpus=2)
    with pytest.raises(ValueError, match="can't set LD_LIBRARY_PATH"):
        ray.init(idle_cluster, runtime_env={"env_vars": {"LD_LIBRARY_PATH": "/opt"}})
    with pytest.raises(ValueError, match="tcp:// or tls://"):
        ray.init("ray://127.0.0.1:10001")
    with pytest.raises(TypeError, match="Client or a cluster"):
        ray.init(8786)
    with pytest.raises(ConnectionError, match="DASK_SCHEDULER_ADDRESS"):
        ray.init("auto")
    short_timeout = dask.config.set({"distributed.comm.timeouts.connect": "0.2s"})
    with short_timeout, pytest.raises(ConnectionError, match=r"No Dask scheduler answers at 127\.0\.0\.1:1"):
        ray.init("127.0.0.1:1")
    assert not ray.is_initialized()


def test_run_on_one_machine_imports_no_cluster_code(run_script):
    imports = run_script(
        "import runtime; runtime.get(runtime.remote(abs).remote(1))", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "runtime.node.worker_pool" in imports.stderr
    assert "runtime.cluster" not in imports.stderr and "dask" not in imports.stderr


def test_loss_of_the_whole_cluster_raises(network, tmp_path):
    ray.shutdown()
    with closing(IsolatedCluster(tmp_path, machine_count=1)) as cluster:
        [machine] = cluster.machines
        with ray.init(cluster.scheduler_address):
            ref = ray.remote(lambda: time.sleep(600)).remote()
            cluster.scheduler.kill()
            machine.kill()
            with pytest.raises(
                exceptions.InfeasibleError, match=r"no machine\. The Dask scheduler is out of reach"
            ):
                ray.get(ref)
