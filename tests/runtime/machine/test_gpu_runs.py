"""GPU tasks, actors and trials through the public API, against the simulated driver."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import runtime
import tuner as tune
from runtime import exceptions

GB = 1 << 30
GPU = "GPU-0f0e-simulated"
FREE_DELAY = 0.3
INCREASING_TIMEOUTS = (1, 5, 25)  # On a busy machine, a timeout can expire before the task has allocated.
ROOT = Path(__file__).parents[3]


def allocate_gigabytes(gigabytes):
    """Allocate as a framework does, raising unless the memory is free. Return the GPU's UUID."""
    import pynvml

    return pynvml.allocate(int(gigabytes * GB))


def allocate_and_end(ending, gigabytes, marker_path):
    if ending.startswith("child"):
        import pynvml

        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pynvml.allocate(gigabytes * GB, pid=child.pid)
    else:
        allocate_gigabytes(gigabytes)
    marker_path.touch()
    if ending == "raise":
        raise ValueError("diverged")
    if ending in ("crash", "child and crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if ending in ("cancel", "force", "timeout", "kill"):
        time.sleep(600)


def try_allocation(gigabytes):
    """Return a failure as a value, so that no retry can hide it."""
    try:
        return allocate_gigabytes(gigabytes)
    except RuntimeError as error:
        return str(error)


class Model:
    def __init__(self, gigabytes=12):
        self.uuid = allocate_gigabytes(gigabytes)

    def get_uuid(self):
        return self.uuid

    def exit_actor(self):
        runtime.actor.exit_actor()


def make_gpu_task(function, num_gpus=1, **options):
    return runtime.remote(num_gpus=num_gpus, max_retries=0, **options)(function)


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.fixture(params=["barrier", "no barrier"])
def check_next_task(request, nvml, start_runtime):
    """Assert that the next task's allocation succeeds, or fails if the barrier cannot see any usage."""
    hides_usage = request.param == "no barrier"
    nvml.configure(free_delay=600 if hides_usage else FREE_DELAY, listing="nothing", hides_usage=hides_usage)
    start_runtime(num_cpus=4)

    def check_next_task(ref):
        outcome = runtime.get(ref, timeout=60)
        assert "CUDA out of memory" in outcome if hides_usage else outcome == GPU

    return check_next_task


@pytest.mark.parametrize(
    "ending", ["return", "raise", "crash", "cancel", "force", "timeout", "child", "child and crash"]
)
def test_next_task_gets_freed_gpu_after_any_ending(check_next_task, nvml, ending, tmp_path, wait_until):
    marker_path = tmp_path / "allocated"
    for timeout in INCREASING_TIMEOUTS if ending == "timeout" else [None]:
        first = make_gpu_task(allocate_and_end, timeout=timeout).remote(ending, 12, marker_path)
        second = make_gpu_task(try_allocation).remote(12)
        wait_until(lambda first=first: marker_path.exists() or runtime.wait([first], timeout=0)[0])
        if marker_path.exists():
            break
        runtime.wait([second])
        nvml.free_all()
    if ending in ("cancel", "force"):
        runtime.cancel(first, force=ending == "force")
    check_next_task(second)


@pytest.mark.parametrize("ending", ["kill", "drop", "exit", "evict"])
def test_next_task_gets_freed_gpu_after_actor_ends(check_next_task, ending):
    model = runtime.remote(num_gpus=1, evictable=ending == "evict")(Model).remote()
    assert runtime.get(model.get_uuid.remote()) == GPU
    second = make_gpu_task(try_allocation).remote(12)
    if ending == "kill":
        runtime.kill(model)
    elif ending == "exit":
        model.exit_actor.remote()
    elif ending == "drop":
        del model
    check_next_task(second)


def test_barrier_applies_to_gpu_fraction(check_next_task, tmp_path):
    actor = runtime.remote(num_gpus=0.5)(Model).remote(7)
    runtime.get(actor.get_uuid.remote())
    make_gpu_task(allocate_and_end, 0.5).remote("return", 7, tmp_path / "allocated")
    check_next_task(make_gpu_task(try_allocation, 0.5).remote(7))


def test_reused_gpu_worker_exits_through_the_barrier(check_next_task):
    runtime.get(make_gpu_task(allocate_gigabytes, max_calls=0).remote(12))
    check_next_task(make_gpu_task(try_allocation).remote(12))


@pytest.mark.parametrize("listing", ["pids", "nothing", "host pids", "no sizes"])
def test_fractions_turn_over_beside_external_process(nvml, start_runtime, start_sleeper, listing, capfd):
    nvml.configure(free_delay=0.15, listing=listing)
    nvml.allocate(GB, GPU, start_sleeper().pid)
    start_runtime(num_cpus=4)
    assert runtime.get([make_gpu_task(try_allocation, 0.5).remote(7) for _ in range(8)]) == [GPU] * 8
    assert "reassigned" not in capfd.readouterr().err


def test_nvml_errors_do_not_open_the_barrier(nvml, start_runtime):
    nvml.configure(free_delay=FREE_DELAY)
    start_runtime(num_cpus=2)

    def allocate_and_break_nvml():
        import pynvml

        allocate_gigabytes(12)
        pynvml.configure(errors={"*": pynvml.NVML_ERROR_UNKNOWN})

    runtime.get(make_gpu_task(allocate_and_break_nvml).remote())
    second = make_gpu_task(try_allocation).remote(12)
    assert runtime.wait([second], timeout=FREE_DELAY)[0] == []
    nvml.configure(errors={})
    assert runtime.get(second) == GPU


def test_gpu_without_memory_readings_is_reassigned_at_exit(nvml, start_runtime, capfd):
    nvml.configure(errors={"nvmlDeviceGetMemoryInfo": nvml.NVML_ERROR_NOT_SUPPORTED})
    start_runtime(num_cpus=2)
    assert runtime.get([make_gpu_task(try_allocation).remote(12) for _ in range(3)]) == [GPU] * 3
    assert "reassigned" not in capfd.readouterr().err


def test_task_sees_only_its_own_gpus(nvml, start_runtime, monkeypatch):
    nvml.configure(gpu_count=4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    start_runtime(num_cpus=2)
    assert runtime.cluster_resources()["GPU"] == 2

    def get_visible_gpus():
        return sorted(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))), len(runtime.get_gpu_ids())

    def submit_child():
        return runtime.get(runtime.remote(get_visible_gpus).remote())

    assert runtime.get(make_gpu_task(get_visible_gpus, 2).remote()) == (["1", "3"], 2)
    assert (
        runtime.get([make_gpu_task(get_visible_gpus, 0).remote(), make_gpu_task(submit_child).remote()])
        == [([], 0)] * 2
    )


def test_logical_gpus_are_assigned_distinctly(nvml, start_runtime):
    nvml.configure(gpu_count=2, errors={"*": nvml.NVML_ERROR_LIBRARY_NOT_FOUND})
    start_runtime(num_cpus=2, num_gpus=2)
    models = [runtime.remote(num_gpus=1)(Model).remote() for _ in range(2)]
    assert sorted(runtime.get([model.get_uuid.remote() for model in models])) == [GPU, nvml.get_uuid(1)]


def test_init_refuses_more_gpus_than_exist(nvml, start_runtime):
    with pytest.raises(ValueError, match=r"num_gpus=2.*fraction"):
        start_runtime(num_gpus=2)


def test_task_gets_only_one_mig_instance(nvml, start_runtime):
    nvml.configure(mig_instance_counts={"0": 2})
    start_runtime(num_cpus=2)
    assert runtime.get(make_gpu_task(allocate_gigabytes).remote(1)).startswith("MIG-0")
    with pytest.raises(exceptions.InfeasibleError, match="MIG"):
        runtime.get(make_gpu_task(allocate_gigabytes, 2).remote(1))


def wait_for_peers(directory, count):
    (directory / str(os.getpid())).touch()
    while len(list(directory.iterdir())) < count:
        time.sleep(0.01)
    return os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH"), os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")


@pytest.mark.parametrize("options", [{"num_gpus": 1 / 3}, {"num_gpus": 0, "gpu_memory": "5GB"}])
def test_fractions_share_one_gpu_without_preallocation(nvml, start_runtime, tmp_path, options):
    start_runtime(num_cpus=4)
    (directory := tmp_path / "met").mkdir()
    assert (
        runtime.get([make_gpu_task(wait_for_peers, **options).remote(directory, 3) for _ in range(3)])
        == [("true", "false")] * 3
    )
    assert runtime.get(make_gpu_task(wait_for_peers).remote(directory, 1)) == (None, None)
    unreachable_arguments = directory, 1000
    held = [make_gpu_task(wait_for_peers, **options).remote(*unreachable_arguments) for _ in range(3)]
    assert runtime.wait([make_gpu_task(allocate_gigabytes, **options).remote(1), *held], timeout=0.3)[0] == []
    with pytest.raises(exceptions.InfeasibleError, match="16 GB"):
        runtime.get(make_gpu_task(allocate_gigabytes, 0, gpu_memory="17GB").remote(1))


def test_gpu_with_most_free_memory_is_chosen(nvml, start_runtime, start_sleeper):
    nvml.configure(gpu_count=3)
    for index, gigabytes in enumerate([12, 1, 4]):
        nvml.allocate(gigabytes * GB, nvml.get_uuid(index), start_sleeper().pid)
    start_runtime(num_cpus=2)
    assert runtime.get(make_gpu_task(allocate_gigabytes).remote(1)) == nvml.get_uuid(1)


def test_wait_for_external_process_names_it(nvml, start_runtime, start_sleeper, capfd, wait_until):
    external_process = start_sleeper("train")
    nvml.allocate(10 * GB, GPU, external_process.pid)
    start_runtime(num_cpus=2)
    assert runtime.get(make_gpu_task(allocate_gigabytes, 0, gpu_memory="4GB").remote(4)) == GPU
    ref = make_gpu_task(try_allocation).remote(12)
    holder = f"pid {external_process.pid} (train 600) of user {psutil.Process().username()}"
    wait_until(lambda: not runtime.wait([ref], timeout=0.1)[0] and holder in capfd.readouterr().err)
    with pytest.raises(exceptions.GetTimeoutError, match="share_gpus=True"):
        runtime.get(ref, timeout=0.01)
    external_process.stop()
    assert runtime.get(ref) == GPU


def test_reserved_memory_is_not_waited_for(nvml, start_runtime):
    start_runtime(num_cpus=2)
    assert runtime.get(make_gpu_task(allocate_gigabytes, 0, gpu_memory="16GB").remote(1), timeout=60) == GPU


def test_occupied_exclusive_mode_gpu_is_waited_for(nvml, start_runtime, start_sleeper):
    external_process, desktop = start_sleeper(), start_sleeper()
    nvml.configure(compute_modes={"0": 3}, graphics_pids=[desktop.pid])
    nvml.allocate(100 << 20, GPU, external_process.pid)
    nvml.allocate(10 << 20, GPU, desktop.pid)
    start_runtime(num_cpus=2)
    ref = make_gpu_task(allocate_gigabytes).remote(1)
    with pytest.raises(exceptions.GetTimeoutError, match=f"pid {external_process.pid} "):
        runtime.get(ref, timeout=0.3)
    external_process.stop()
    assert runtime.get([ref, make_gpu_task(allocate_gigabytes).remote(1)], timeout=60) == [GPU] * 2


def test_share_gpus_skips_wait_for_external_process(nvml, start_runtime, start_sleeper):
    nvml.allocate(10 * GB, GPU, start_sleeper().pid)
    start_runtime(num_cpus=2, share_gpus=True)
    assert runtime.get(make_gpu_task(allocate_gigabytes).remote(1)) == GPU


SEARCH_SOURCE = """
    import os, sys, time, runtime

    @runtime.remote(num_gpus=float(sys.argv[2]), max_retries=0, max_calls=int(os.environ.get("CALLS", 1)))
    def train(name):
        import pynvml
        try:
            if not hasattr(sys, "cached"):
                sys.cached = pynvml.allocate(int(float(sys.argv[2]) * 14) << 30)
        except RuntimeError:
            name = "!"
        with open("order", "a") as order:
            order.write(name)
        time.sleep(float(sys.argv[4]))

    runtime.init(num_cpus=2)
    runtime.get([train.remote(sys.argv[1]) for _ in range(int(sys.argv[3]))])
"""


@pytest.mark.parametrize(("fraction", "calls"), [(1, "1"), (0.5, "1"), (1, "0")])
def test_two_scripts_alternate_on_one_gpu(nvml, launch_script, tmp_path, wait_until, fraction, calls):
    nvml.configure(free_delay=0.1, listing="nothing")
    launch_script(SEARCH_SOURCE, "a", fraction, 5000, 0.05, env={"CALLS": calls})
    wait_until((order := tmp_path / "order").exists)
    launch_script(SEARCH_SOURCE, "b", fraction, 5000, 0.05)
    wait_until(lambda: re.search("ba+b", order.read_text()), 60)
    assert "!" not in order.read_text()


def test_lease_wait_names_the_script_and_ends_with_it(
    nvml, start_runtime, launch_script, tmp_path, wait_until
):
    other = launch_script(SEARCH_SOURCE, "a", 0.1, 1, 600)
    wait_until((tmp_path / "order").exists)
    start_runtime(num_cpus=2)
    ref = make_gpu_task(try_allocation).remote(12)
    with pytest.raises(exceptions.GetTimeoutError, match=f"pid {other.pid} "):
        runtime.get(ref, timeout=0.3)
    other.kill()
    assert runtime.get(ref) == GPU


def test_script_started_by_task_inherits_its_lease(nvml, start_runtime, tmp_path):
    start_runtime(num_cpus=2)
    command = [sys.executable, "-c", textwrap.dedent(SEARCH_SOURCE), "a", "1", "1", "0"]
    assert (
        runtime.get(make_gpu_task(lambda: subprocess.call(command, cwd=tmp_path)).remote(), timeout=60) == 0
    )
    assert (tmp_path / "order").read_text() == "a"


def test_out_of_memory_on_shared_gpu_is_retried_alone(nvml, start_runtime, tmp_path):
    nvml.configure(free_delay=0.1)
    start_runtime(num_cpus=4)

    def hold_memory():
        allocate_gigabytes(7)
        (tmp_path / "allocated").touch()
        wait_for_file(tmp_path / "failed")

    def exceed_fraction(gigabytes):
        wait_for_file(tmp_path / "allocated")
        try:
            allocate_gigabytes(gigabytes)
        except RuntimeError as error:
            (tmp_path / "failed").touch()
            raise ValueError("in a layer") from error
        return runtime.get_runtime_context().attempt_number, os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")

    refs = [make_gpu_task(hold_memory, 0.5).remote(), make_gpu_task(exceed_fraction, 0.5).remote(12)]
    assert runtime.get(refs) == [None, (1, None)]
    for fraction in (0.5, 1):
        with pytest.raises(ValueError, match="in a layer"):
            runtime.get(make_gpu_task(exceed_fraction, fraction).remote(20))


def test_import_that_initializes_cuda_runs_in_each_worker(nvml, stub_libcuda, run_script, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "eager.py").write_text(
        f"import ctypes, os\nctypes.CDLL({str(stub_libcuda)!r}).cuInit(0)\nstarted_in = os.getpid()\n"
    )
    source = """
        import os, runtime

        @runtime.remote(num_gpus=1)
        def has_gpu():
            import eager
            return eager.started_in == os.getpid()

        print(runtime.get([has_gpu.remote() for _ in range(3)]))
    """
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(site)])
    assert run_script(source, env={"PYTHONPATH": path}).stdout == "[True, True, True]\n"


def test_import_time_device_choice_matches_the_gpu_request(nvml, run_script, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "framework.py").write_text(
        "import os\ndevice = 'cuda' if os.environ['CUDA_VISIBLE_DEVICES'] else 'cpu'\npid = os.getpid()\n"
    )
    source = """
        import os, runtime

        @runtime.remote(max_calls=1)
        def get_device():
            import framework
            return framework.device, framework.pid != os.getpid()

        print([runtime.get(get_device.options(num_gpus=gpus).remote()) for gpus in (0, 1, 0)])
    """
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(site)])
    assert (
        run_script(source, env={"PYTHONPATH": path}).stdout
        == "[('cpu', True), ('cuda', True), ('cpu', True)]\n"
    )


def run_fit(trainable, resources, space=None, stop=None, **options):
    return tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space=space,
        tune_config=tune.TuneConfig(**options),
        run_config=tune.RunConfig(verbose=0, stop=stop),
    ).fit()


@pytest.mark.parametrize("ending", ["return", "raise", "crash", "child", "stopped early", "timeout"])
def test_next_trial_gets_freed_gpu_after_any_ending(check_next_task, nvml, ending, tmp_path):
    def train(config):
        if not config["first"]:
            return {"outcome": try_allocation(12)}
        allocate_and_end(ending, 12, tmp_path / "allocated")
        while ending == "stopped early":
            tune.report({"loss": 1.0})

    space = {"first": tune.grid_search([True, False])}
    for timeout in INCREASING_TIMEOUTS if ending == "timeout" else [None]:
        results = run_fit(train, {"gpu": 1}, space, {"training_iteration": 2}, trial_timeout_s=timeout)
        if (tmp_path / "allocated").exists() and "outcome" in results[1].metrics:
            break
        (tmp_path / "allocated").unlink(missing_ok=True)
        nvml.free_all()
    assert (tmp_path / "allocated").exists()
    check_next_task(runtime.put(results[1].metrics["outcome"]))


@pytest.mark.parametrize("resources", [{"gpu": 0.5}, {"gpu_memory": "8GB"}])
def test_trial_exceeding_its_fraction_resumes_alone_from_checkpoint(nvml, start_runtime, tmp_path, resources):
    nvml.configure(free_delay=0.1)
    start_runtime(num_cpus=2)
    (saved := tmp_path / "saved").mkdir()

    def train(config):
        if not config["is_large"]:
            allocate_gigabytes(7)
            (tmp_path / "allocated").touch()
            wait_for_file(tmp_path / "failed")
            return {"step": 1}
        if not tune.get_checkpoint():
            tune.report({"step": 1}, checkpoint=tune.Checkpoint.from_directory(saved))
        wait_for_file(tmp_path / "allocated")
        try:
            allocate_gigabytes(12)
        finally:
            (tmp_path / "failed").touch()
        return {"step": 2}

    results = run_fit(train, resources, {"is_large": tune.grid_search([False, True])})
    assert results.errors == [] and list(results[1].metrics_dataframe["step"]) == [1, 2]


def test_fit_that_leaves_gpus_idle_warns_once(nvml, run_script, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "jax.py").touch()
    source = """
        import sys, tuner as tune

        def train(config):
            import jax

        for trainable in (tune.with_resources(train, {"gpu": 1}), lambda config: None, train, train):
            tune.run(trainable, num_samples=2, verbose=0)
            print("|", file=sys.stderr)
    """
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(site)])
    sections = run_script(source, env={"PYTHONPATH": path}).stderr.split("|")
    assert [text.count("imports jax but requested no GPU") for text in sections] == [0, 0, 1, 0, 0]


@pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs keras")
def test_keras_example_runs_under_its_job_script(nvml):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    job = {**os.environ, "PATH": path, "SLURM_CPUS_PER_TASK": "2", "SLURM_MEM_PER_NODE": "32768"}
    output = subprocess.check_output(["bash", "examples/search.sbatch"], cwd=ROOT, env=job, text=True)
    assert len(lines := output.splitlines()) == 4 and float(lines[0].rpartition("=")[2]) > 0.8


@pytest.mark.parametrize("listing", ["pids", "no sizes", "nothing"])
def test_trials_run_in_the_memory_that_the_script_leaves(nvml, start_runtime, listing):
    nvml.configure(listing=listing)
    nvml.allocate(12 * GB, GPU)
    start_runtime(num_cpus=2)

    def train(config):
        allocate_gigabytes(config["gigabytes"])
        return {"preallocates": os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]}

    small, large = run_fit(train, {"gpu": 1}, {"gigabytes": tune.grid_search([2, 8])})
    assert small.metrics["preallocates"] == "false"
    assert "The script itself holds 12 GB" in str(large.error)


def test_memory_of_blocked_parent_task_is_not_waited_for(nvml, start_runtime):
    start_runtime(num_cpus=2)

    @runtime.remote
    def allocate_and_submit():
        import pynvml

        pynvml.allocate(12 * GB, GPU)
        return runtime.get(make_gpu_task(allocate_gigabytes).remote(2))

    assert runtime.get(allocate_and_submit.remote(), timeout=60) == GPU


def test_trial_without_gpu_request_fails_with_the_line_to_add(nvml, start_runtime):
    start_runtime(num_cpus=2)
    [result] = run_fit(lambda config: allocate_gigabytes(1), {"cpu": 1})
    assert 'with_resources(trainable, {"gpu": 1})' in str(result.error)


def test_reused_gpu_worker_is_replaced_after_an_error(nvml, start_runtime):
    start_runtime(num_cpus=2)

    def get_pid_or_raise(raises):
        if raises:
            raise RuntimeError(os.getpid())
        return os.getpid()

    task = make_gpu_task(get_pid_or_raise, max_calls=0)
    failing, following = task.remote(True), task.remote(False)
    with pytest.raises(RuntimeError) as error:
        runtime.get(failing)
    assert runtime.get(following) != error.value.cause.args[0]


@pytest.mark.parametrize("listing", ["pids", "nothing"])
def test_each_result_has_its_peak_gpu_memory(nvml, start_runtime, listing):
    nvml.configure(listing=listing)
    start_runtime(num_cpus=2)
    space = {"gigabytes": tune.grid_search([5, 2])}
    results = run_fit(lambda config: {"gpu": allocate_gigabytes(config["gigabytes"])}, {"gpu": 1}, space)
    assert [result.peak_gpu_memory for result in results] == [5 * GB, 2 * GB]
    assert list(results.get_dataframe()["peak_gpu_memory"]) == [5 * GB, 2 * GB]


def report_until_peers_run(config):
    """Report until `config["peer_count"]` trials have started, which they must do concurrently."""
    uuid = allocate_gigabytes(config["gigabytes"])
    Path(config["directory"], str(os.getpid())).touch()
    while len(os.listdir(config["directory"])) < config["peer_count"]:
        tune.report({"uuid": uuid})
        time.sleep(0.05)
    return {"uuid": uuid, "attempt": runtime.get_runtime_context().attempt_number}


@pytest.mark.parametrize(("gpu_count", "listing"), [(1, "pids"), (2, "nothing")])
def test_auto_adds_trials_beside_running_ones(nvml, start_runtime, tmp_path, gpu_count, listing):
    nvml.configure(gpu_count=gpu_count, listing=listing)
    start_runtime(num_cpus=8)
    (directory := tmp_path / "started").mkdir()
    space = {"gigabytes": 6, "directory": str(directory), "peer_count": 2 * gpu_count}
    results = run_fit(report_until_peers_run, {"gpu": "auto"}, space, num_samples=5)
    assert [result.metrics["attempt"] for result in results] == [0] * 5  # A third would run out of memory.
    assert len({result.metrics["uuid"] for result in results}) == gpu_count


def test_auto_packs_the_trials_of_different_nested_fits(nvml, start_runtime, tmp_path):
    start_runtime(num_cpus=4)
    (directory := tmp_path / "started").mkdir()
    space = {"gigabytes": 1, "directory": str(directory), "peer_count": 2}
    count_errors = runtime.remote(lambda: run_fit(report_until_peers_run, {"gpu": "auto"}, space).num_errors)
    assert runtime.get([count_errors.remote() for _ in range(2)], timeout=60) == [0, 0]


@pytest.mark.parametrize("aborts", [False, True])
def test_auto_retries_a_large_trial_without_using_max_failures(nvml, start_runtime, tmp_path, aborts):
    start_runtime(num_cpus=4)

    def train(config):
        outcome = try_allocation(config["gigabytes"])
        if outcome != GPU:
            (tmp_path / "failed").touch()
            if aborts:  # As CatBoost does.
                os.write(2, b"type -> NCudaLib::TOutOfMemoryError\n")
                os._exit(134)
            raise RuntimeError(outcome)
        while not (tmp_path / "failed").exists():
            tune.report({})
            time.sleep(0.05)
        return {"attempt": runtime.get_runtime_context().attempt_number}

    small, large, too_large = run_fit(train, {"gpu": "auto"}, {"gigabytes": tune.grid_search([3, 14, 20])})
    assert (small.metrics["attempt"], large.error) == (0, None) and large.metrics["attempt"] > 0
    assert too_large.error is not None


def test_auto_is_refused_for_actors_and_with_gpu_memory():
    with pytest.raises(ValueError, match="Give an actor a number"):
        runtime.remote(num_gpus="auto")(Model)
    with pytest.raises(ValueError, match="Omit gpu_memory"):
        runtime.remote(num_gpus="auto", gpu_memory="1GB")(allocate_gigabytes)
