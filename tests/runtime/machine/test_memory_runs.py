"""Resource limits and their enforcement, through the public API."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import runtime
import tuner as tune
from runtime import exceptions

MB = 1 << 20

# The test process is large and varies, so each limit on the whole run is tested in a separate script.
PRELUDE = """
    import json, os, sys, time, runtime
    from pathlib import Path

    def allocate_slowly(megabytes):
        blocks = []
        for _ in range(megabytes // 5):
            blocks.append(bytearray(b"x") * (5 << 20))
            time.sleep(0.005)
        return blocks

    def wait_for_file(name):
        while not Path(name).exists():
            time.sleep(0.01)

    def allocate_concurrently(megabytes, count, directory=Path.cwd()):
        "The first `count` callers allocate_slowly together, and stay until one of them has been stopped."
        (directory / f"{os.getpid()}.pid").touch()
        while len(list(directory.glob("*.pid"))) < count:
            time.sleep(0.01)
        data = allocate_slowly(megabytes)
        while all(os.path.exists(f"/proc/{path.stem}") for path in directory.glob("*.pid")):
            time.sleep(0.01)
        return data
"""


def hold_memory(megabytes, seconds):
    data = bytearray(b"x") * (megabytes * MB)
    time.sleep(seconds)
    return len(data) // MB


def test_init_uses_job_limits_and_reports_their_sources(run_script):
    source = """
        import json, runtime
        runtime.init()
        print(json.dumps([runtime.cluster_resources(), runtime.state()], default=str))
    """
    job = {"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "900", "NSLOTS": "many"}
    result = run_script(source, env=job)
    resources, state = json.loads(result.stdout)
    assert (resources["CPU"], resources["memory"]) == (1, 900 * MB)
    assert all(
        source in str(state) for source in ("SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE", "machine's RAM")
    )
    assert "NSLOTS='many'" in result.stderr


def test_init_warns_when_arguments_exceed_limits(run_script):
    source = (
        "import runtime; runtime.init(num_cpus=3, memory='2GB'); print(runtime.cluster_resources()['CPU'])"
    )
    result = run_script(source, env={"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "900"})
    assert float(result.stdout) == 3
    assert "SLURM_CPUS_PER_TASK" in result.stderr and "SLURM_MEM_PER_NODE" in result.stderr


def test_memory_without_unit_is_refused_if_tiny(start_runtime):
    with pytest.raises(ValueError, match="32GB"):
        runtime.remote(memory=32)(hold_memory)
    with pytest.raises(ValueError, match="32GB"):
        start_runtime(memory=32)


def test_memory_request_is_reserved(two_cpus):
    total = runtime.cluster_resources()["memory"]
    large = runtime.remote(memory=int(0.6 * total))(hold_memory)
    first, second = large.remote(1, 600), large.remote(1, 0)
    with pytest.raises(exceptions.GetTimeoutError, match="memory"):
        runtime.get(second, timeout=0.3)
    runtime.cancel(first, force=True)
    assert runtime.get(second) == 1
    with pytest.raises(exceptions.InfeasibleError, match=r"init\(memory="):
        runtime.get(large.options(memory=2 * total).remote(1, 0))


def hold_in_children():
    code = "import time; data = bytearray(b'x') * (60 << 20); time.sleep(600)"
    children = [subprocess.Popen([sys.executable, "-c", code], start_new_session=True) for _ in range(2)]
    children[0].wait()


def hold_in_thread_children():
    with ThreadPoolExecutor() as pool:
        pool.submit(hold_in_children).result()


@pytest.mark.parametrize(
    "function",
    [lambda: hold_memory(150, 600), hold_in_children, hold_in_thread_children],
    ids=["itself", "children", "thread"],
)
def test_task_over_its_limit_is_stopped_and_named(two_cpus, function):
    unlimited_task = runtime.remote(hold_memory).remote(150, 1)
    with pytest.raises(exceptions.OutOfMemoryError, match=r"task train .* 1\d\d(\.\d)? MB.* 100 MB.*memory="):
        runtime.get(runtime.remote(name="train", memory="100MB")(function).remote())
    assert runtime.get(unlimited_task) == 150


def test_actor_over_its_limit_is_stopped_and_named(two_cpus):
    @runtime.remote(memory="100MB")
    class Cache:
        def fill_memory(self):
            hold_memory(150, 600)

    with pytest.raises(exceptions.RayError, match=r"actor Cache .* 100 MB"):
        runtime.get(Cache.remote().fill_memory.remote())


def test_preloaded_libraries_and_stored_objects_are_not_charged(two_cpus):
    import numpy

    pytest.importorskip("torch")

    @runtime.remote(memory="80MB", max_calls=1)
    def read(data):
        import torch

        total = int(data.sum()) + int(torch.zeros(1))
        time.sleep(0.6)
        return total, runtime.peak_memory()

    total, peak = runtime.get(read.remote(runtime.put(numpy.ones(200 * MB, "uint8"))))
    assert total == 200 * MB and peak < 40 * MB


def test_reused_worker_is_not_charged_for_earlier_tasks(start_runtime):
    start_runtime(num_cpus=1)

    @runtime.remote
    def leak_memory(megabytes, seconds):
        vars(sys).setdefault("leaked", []).append(bytearray(b"x") * (megabytes * MB))
        time.sleep(seconds)

    runtime.get(leak_memory.remote(150, 0))
    runtime.get(leak_memory.options(memory="100MB").remote(10, 0.6))


@pytest.mark.parametrize("max_calls", [0, 1])
def test_short_peak_is_reported(two_cpus, max_calls):
    inbox = runtime.Inbox()
    task = runtime.remote(inbox=inbox, max_calls=max_calls)(hold_memory)
    for megabytes in (120, 30):
        task.remote(megabytes, 0)
        while (event := inbox.get()).kind != "ended":
            pass
        assert event.value.peak_memory / MB == pytest.approx(megabytes, abs=15)


def test_crash_error_names_signal_and_stderr_tail(two_cpus):
    @runtime.remote(max_retries=0)
    def crash():
        os.write(2, b"corrupted double-linked list\n")
        os.kill(os.getpid(), signal.SIGBUS)

    with pytest.raises(exceptions.WorkerCrashedError, match=r"(?s)SIGBUS.*corrupted double-linked list"):
        runtime.get(crash.remote())


TWO_TASKS_SOURCE = f"""{PRELUDE}
    from runtime.machine import cgroups

    job = None if sys.argv[1] else cgroups.list_memory_cgroups()[0]

    @runtime.remote(max_retries=0)
    def train(name):
        attempt = runtime.get_runtime_context().attempt_number
        Path(f"{{name}}-{{attempt}}").write_text(str(os.getpid()))
        wait_for_file("first-0"), wait_for_file("second-0")
        data = []
        # The kernel would choose its victim by size, so growth stops below the cgroup's limit.
        while len(data) < 50 and not (job and job.read_used_bytes() > 0.96 * job.limit_bytes):
            data += allocate_slowly(5)
        while attempt == 0 and all(os.path.exists(f"/proc/{{p.read_text()}}") for p in Path().glob("*-0")):
            time.sleep(0.01)
        return attempt

    runtime.init(num_cpus=2, memory=sys.argv[1] or None)
    first = train.options(max_calls=1).remote("first")
    second = train.options(max_calls=1, priority=int(sys.argv[2])).remote("second")
    print(runtime.get([first, second]))
    assert not (job and cgroups.read_oom_kill_count([job]))
"""


@pytest.mark.parametrize(("priority", "attempts"), [(0, [0, 1]), (1, [1, 0])])
def test_newest_lowest_priority_task_is_preempted_and_rerun(run_script, priority, attempts):
    result = run_script(TWO_TASKS_SOURCE, "450MB", priority)
    assert json.loads(result.stdout) == attempts
    assert "450 MB (from init(memory=" in result.stderr


def test_cgroup_limit_is_enforced_before_oom_killer_acts(create_memory_cgroup, run_script):
    result = run_script(TWO_TASKS_SOURCE, "", 0, preexec_fn=create_memory_cgroup(450 * MB))
    assert json.loads(result.stdout) == [0, 1]
    assert "450 MB (from the cgroup's " in result.stderr


def test_kernel_oom_kill_raises_out_of_memory_error(create_memory_cgroup, run_script):
    source = f"""{PRELUDE}
    import psutil

    @runtime.remote(max_retries=0)
    def burst():
        Path("started").touch(), wait_for_file("frozen")
        return len(allocate_slowly(600))

    ref = burst.remote()
    wait_for_file("started")
    pids = {{process["role"]: process["pid"] for process in runtime.state()["processes"]}}
    node = psutil.Process(pids["node"])
    node.suspend()  # The kernel must act before the node can.
    Path("frozen").touch()
    while psutil.pid_exists(pids["worker"]):
        time.sleep(0.01)
    node.resume()
    try:
        runtime.get(ref)
    except runtime.exceptions.OutOfMemoryError as error:
        print(error)
    """
    output = run_script(source, preexec_fn=create_memory_cgroup(300 * MB)).stdout
    assert "task burst was killed by the kernel" in output and "300 MB (from the cgroup's " in output


def test_task_too_large_for_the_run_fails_and_others_finish(run_script):
    source = f"""{PRELUDE}
    @runtime.remote
    def train(megabytes, seconds):
        data = allocate_slowly(megabytes)
        time.sleep(seconds)

    runtime.init(num_cpus=2)
    large, small = train.remote(600, 600), [train.remote(10, 0.1) for _ in range(8)]
    runtime.get(small)
    try:
        runtime.get(large)
    except runtime.exceptions.OutOfMemoryError as error:
        print(error)
    """
    output = run_script(source, env={"SLURM_MEM_PER_NODE": "300"}).stdout
    assert "task train" in output and "300 MB (from SLURM_MEM_PER_NODE)" in output


def test_near_the_limit_objects_spill_and_no_task_starts(run_script):
    source = f"""{PRELUDE}
    @runtime.remote
    def fill_memory():
        data = allocate_slowly(250)
        Path("pressed").touch(), wait_for_file("go on")
        data += allocate_slowly(150)
        Path("full").touch(), wait_for_file("done")

    def count_spilled():
        return sum(entry["on_disk"] for entry in runtime.state()["objects"])

    runtime.init(num_cpus=2, memory="500MB", object_store_memory="400MB")
    stored = [runtime.put(bytes(10 << 20)) for _ in range(18)]
    print(count_spilled())
    first = fill_memory.remote()
    wait_for_file("pressed")
    while not count_spilled():
        time.sleep(0.01)
    Path("go on").touch(), wait_for_file("full")
    while count_spilled() < 18:
        time.sleep(0.01)
    second = runtime.remote(lambda: "ran").remote()
    print(len(runtime.wait([second], timeout=0.3)[0]), runtime.explain(second))
    Path("done").touch()
    print(runtime.get([first, second]))
    """
    initial_count, waiting, results = run_script(source).stdout.splitlines()
    assert (initial_count, results) == ("0", "[None, 'ran']")
    assert waiting.startswith("0 ") and "near its limit" in waiting


def test_concurrency_adapts_to_recent_peaks(run_script):
    source = f"""{PRELUDE}
    @runtime.remote(max_calls=1)
    def train():
        data = allocate_concurrently(120, 4)
        time.sleep(0.3)
        return runtime.get_runtime_context().attempt_number

    runtime.init(num_cpus=4, memory="400MB")
    print(runtime.get([train.remote() for _ in range(10)]))
    """
    attempts = json.loads(run_script(source).stdout)
    assert any(attempts[:4]) and not any(attempts[-3:])


def test_driver_over_the_limit_warns_and_small_tasks_run(run_script):
    source = f"""{PRELUDE}
    runtime.init(num_cpus=2, memory="400MB")
    data = allocate_slowly(420)
    print(runtime.get([runtime.remote(time.sleep).remote(0.3) for _ in range(2)]))
    """
    result = run_script(source)
    assert result.stdout == "[None, None]\n" and "past its memory limit of 400 MB" in result.stderr


def test_trial_over_its_limit_fails_alone_and_results_have_peaks(two_cpus):
    def train(config):
        return {"held": hold_memory(config["megabytes"], 600 if config["megabytes"] > 100 else 0)}

    small, large = tune.Tuner(
        tune.with_resources(train, {"memory": "100MB"}),
        param_space={"megabytes": tune.grid_search([50, 150])},
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    assert small.error is None and small.metrics["peak_memory"] / MB == pytest.approx(50, abs=15)
    assert isinstance(large.error, exceptions.OutOfMemoryError) and large.metrics["peak_memory"] > 100 * MB
    assert "train_" in str(large.error) and "100 MB" in str(large.error)
    with pytest.raises(ValueError, match="32GB"):
        tune.run(tune.with_resources(train, {"memory": 32}), verbose=0)


def test_search_exceeding_job_memory_loses_no_trial(run_script):
    source = f"""{PRELUDE}
    import tuner as tune

    def train(config):
        data = allocate_concurrently(150, 4)
        return {{"attempt": runtime.get_runtime_context().attempt_number}}

    runtime.init(num_cpus=4)
    results = tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=5), run_config=tune.RunConfig(verbose=0)).fit()
    print(results.num_errors, any(result.metrics["attempt"] for result in results))
    """
    assert run_script(source, env={"SLURM_MEM_PER_NODE": "500"}).stdout == "0 True\n"
