"""No process outlives the one that it works for, and no death becomes a hang."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
from process_status import is_running

import runtime as ray
from runtime import exceptions
from runtime.exceptions import RaySystemError
from runtime.protocol import wire
from runtime.protocol.messages import TaskFinished

BUSY_RUN = """
    import json, os, subprocess, time, numpy, runtime as ray

    @ray.remote
    class Busy:
        def daemon(self):
            command = "trap '' TERM; setsid sleep 600 >/dev/null & echo $!"
            return int(subprocess.check_output(command, shell=True))

        def work(self):
            time.sleep(600)

    ray.init(num_cpus=2, object_store_memory="1MB")
    busy, spilled = Busy.remote(), ray.put(numpy.ones(1 << 20))
    daemon = ray.get(busy.daemon.remote())
    pids = {process["role"]: process["pid"] for process in ray.state()["processes"]}
    print(json.dumps({"daemon": daemon} | pids), flush=True)
    ray.get(busy.work.remote())
"""


def get_pid(role):
    return next(entry["pid"] for entry in ray.state()["processes"] if entry["role"] == role)


@pytest.mark.parametrize(
    ("role_to_kill", "number"),
    [("driver", signal.SIGINT), ("driver", signal.SIGTERM)]
    + [(role, signal.SIGKILL) for role in ("driver", "node", "template", "worker")],
)
def test_any_process_death_leaves_no_process_or_file(
    launch_script, wait_until, tmp_path, role_to_kill, number
):
    (tmp_path / "tmp").mkdir()
    driver = launch_script(BUSY_RUN, env={"TMPDIR": str(tmp_path / "tmp")})
    pids = json.loads(driver.stdout.readline())
    os.kill(pids[role_to_kill], number)
    assert driver.wait() != 0
    wait_until(lambda: not any(map(is_running, pids.values())))
    assert not os.listdir(tmp_path / "tmp")


def test_orphans_are_killed_before_the_result_is_delivered(two_cpus):
    @ray.remote(max_calls=1)
    def start_child():
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    assert not psutil.pid_exists(ray.get(start_child.remote()))


def test_orphan_adopted_by_the_node_dies_with_the_node(two_cpus, wait_until):
    @ray.remote
    def start_child():
        return os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    (worker, child), node = ray.get(start_child.remote()), get_pid("node")
    os.kill(node, signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not is_running(worker))
    os.kill(node, signal.SIGKILL)
    ray.shutdown()
    assert not is_running(child)


def test_fresh_workers_run_one_task_each_and_none_remains(two_cpus, wait_until):
    @ray.remote(max_calls=1)
    def draw_random():
        import random

        return os.getpid(), random.random()

    pids, numbers = zip(*ray.get([draw_random.remote() for _ in range(60)]), strict=True)
    assert len(set(pids)) == len(set(numbers)) == 60
    wait_until(lambda: "worker" not in [entry["role"] for entry in ray.state()["processes"]])


def test_task_is_retried_after_its_fork_server_dies(two_cpus, tmp_path, wait_until):
    @ray.remote
    def crash_once():
        if not ray.get_runtime_context().attempt_number:
            (tmp_path / "started").touch()
            time.sleep(600)
        return "again"

    ref = crash_once.remote()
    wait_until((tmp_path / "started").exists)
    os.kill(get_pid("template"), signal.SIGKILL)
    assert ray.get(ref) == "again"


def test_node_death_raises_in_every_waiter(two_cpus, start_runtime):
    ref = ray.remote(time.sleep).remote(600)
    future = ref.future()
    os.kill(get_pid("node"), signal.SIGKILL)
    with pytest.raises(RaySystemError, match="node process has died"):
        ray.get(ref)
    assert isinstance(future.exception(), RaySystemError)
    ray.shutdown()
    start_runtime()
    assert ray.get(ray.put(1)) == 1


def test_run_starts_with_long_tmpdir_and_shadowing_modules(run_script, tmp_path):
    temporary = tmp_path / ("a long, 'odd' ñame " * 8)
    directory = tmp_path / "work"
    temporary.mkdir()
    directory.mkdir()
    for name in ("socket", "select", "signal", "random", "types", "runtime", "cloudpickle"):
        (directory / f"{name}.py").write_text("raise SystemExit('shadowed')")
    source = """
        import multiprocessing, os, runtime as ray
        ref = ray.remote(os.getcwd).remote()
        child = multiprocessing.get_context("fork").Process(target=lambda: print(ray.get(ref)))
        child.start()
        child.join()
    """
    assert run_script(source, cwd=directory, env={"TMPDIR": str(temporary)}).stdout.strip() == str(directory)


def test_live_runs_lists_the_run_from_another_process(two_cpus, run_script):
    retained = ray.put(b"x" * 1000)
    listed = run_script("import json, runtime; print(json.dumps(runtime.live_runs()))").stdout
    [own_run] = [run for run in json.loads(listed) if run["driver"]["pid"] == os.getpid()]
    assert [entry["id"] for entry in own_run["objects"]] == [retained.hex()]
    ray.shutdown()
    assert os.getpid() not in [run["driver"]["pid"] for run in ray.live_runs()]
    assert ray.allowance()["cpus"]["amount"] >= 1
    assert not ray.is_initialized()


def test_every_process_runs_the_drivers_copy_of_nestune(run_script, tmp_path):
    other = tmp_path / "site-packages/runtime"
    other.mkdir(parents=True)
    (other / "__init__.py").write_text("raise SystemExit('another version')")
    source = """
        import sys, runtime as ray
        sys.path.append(sys.argv[1])
        print(ray.get(ray.remote(lambda: ray.__file__).remote()))
    """
    assert run_script(source, other.parent).stdout.strip() == ray.__file__


def test_descriptor_exhaustion_fails_only_new_actors(run_script):
    run_script("""
        import resource, pytest, runtime as ray
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))

        @ray.remote
        class Idle:
            def ping(self):
                return True

        actors = []
        with pytest.raises(ray.exceptions.ActorDiedError, match="ulimit"):
            while ray.get((actor := Idle.remote()).ping.remote()):
                actors.append(actor)
        assert actors and all(ray.get([actor.ping.remote() for actor in actors]))
    """)


def test_node_without_free_descriptors_still_kills_an_actor(two_cpus, wait_until):
    @ray.remote
    class Idle:
        def pid(self):
            return os.getpid()

    actor, node = Idle.remote(), psutil.Process(get_pid("node"))
    pid, limits = ray.get(actor.pid.remote()), node.rlimit(psutil.RLIMIT_NOFILE)
    node.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    time.sleep(0.6)  # The node reads /proc to check its driver meanwhile.
    ray.kill(actor)
    wait_until(lambda: not is_running(pid))
    node.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert ray.get(ray.remote(abs).remote(-1)) == 1


@pytest.mark.parametrize(
    "frame",
    [(3).to_bytes(8, "little") + b"bad", wire.encode([TaskFinished([])])[0].data],
    ids=["undecodable", "unexpected from a driver"],
)
def test_invalid_message_closes_only_its_connection(two_cpus, frame):
    ref = ray.put(1)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{psutil.Process(get_pid('node')).cwd()}/socket")
        client.sendall(frame)
        while client.recv(1000):
            pass
    assert ray.get(ray.remote(lambda x: x + 1).remote(ref)) == 2


def test_worker_that_writes_to_its_socket_fails_only_its_task(two_cpus):
    @ray.remote(max_retries=0)
    def corrupt_socket():
        os.write(3, (3).to_bytes(8, "little") + b"bad")

    with pytest.raises(exceptions.WorkerCrashedError):
        ray.get(corrupt_socket.remote())
    assert ray.get(ray.remote(abs).remote(-1)) == 1


def test_spilled_object_is_sent_once_the_node_has_a_free_descriptor(start_runtime):
    start_runtime(num_cpus=1, object_store_memory="1MB")
    ref, node = ray.put(bytes(2_000_000)), psutil.Process(get_pid("node"))
    limits = node.rlimit(psutil.RLIMIT_NOFILE)
    node.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    threading.Timer(0.2, node.rlimit, [psutil.RLIMIT_NOFILE, limits]).start()
    assert len(ray.get(ref)) == 2_000_000


def test_deleted_spill_file_loses_only_its_object(start_runtime):
    start_runtime(num_cpus=1, object_store_memory="3MB")
    spilled_ref, resident_ref = (ray.put(bytes(2_000_000)) for _ in range(2))
    [spill_path] = Path(psutil.Process(get_pid("node")).cwd()).glob("object-*")
    spill_path.unlink()
    with pytest.raises(exceptions.ObjectLostError):
        ray.get(spilled_ref)
    assert ray.get(ray.remote(len).remote(resident_ref)) == 2_000_000


def test_tasks_run_after_all_spill_files_are_deleted(run_script, tmp_path):
    (tmp_path / "large_module.py").write_text("# padding\n" * 10_000)
    run_script("""
        import glob, os, large_module, psutil, runtime as ray
        ray.init(num_cpus=1, object_store_memory="3MB")
        assert ray.get(ray.remote(abs).remote(-1)) == 1
        refs = [ray.put(bytes(2_000_000)) for _ in range(2)]
        [node] = [psutil.Process(entry["pid"]) for entry in ray.state()["processes"] if entry["role"] == "node"]
        for path in glob.glob(f"{node.cwd()}/object-*"):
            os.remove(path)
        assert ray.get(ray.remote(abs).options(runtime_env={"env_vars": {"NEW_SERVER": "1"}}).remote(-1)) == 1
    """)


def test_run_starts_with_closed_standard_streams_in_a_deleted_directory(run_script, tmp_path):
    source = """
        import os, sys, runtime as ray
        os.mkdir("deleted")
        os.chdir("deleted")
        os.rmdir("../deleted")
        os.closerange(0, 3)
        ray.init(num_cpus=1)
        os.chdir(sys.argv[1])
        assert ray.get(ray.remote(lambda: print("output") or 1).remote()) == 1
    """
    run_script(source, tmp_path)
