"""Runs that are killed, interrupted, moved and continued."""

import os
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import runtime
import tuner as tune

# Trials 0 and 1 finish. The others report twice, and then wait unless the file "go" exists.
SEARCH_SCRIPT = """
    import os, signal, sys, time
    import runtime, tuner as tune

    from tuner.controller import fit_loop

    fit_loop.SIGTERM_DELAY_S = 100  # The test's signals may arrive with any delay.
    working_directory = os.getcwd()

    class SIGTERMException(SystemExit):
        "How Lightning leaves on the signal: with no exit code."

    def raise_exit(*_):
        raise SIGTERMException

    def train(config):
        if config["x"] == 3:
            signal.signal(signal.SIGTERM, raise_exit)
        with open(f"{working_directory}/starts", "a") as file:
            print(config["x"], file=file)
        for step in range(1, 4):
            tune.report({"step": step})
            if step == 2 and config["x"] >= 2 and not os.path.exists(f"{working_directory}/go"):
                open(f"{working_directory}/waiting{config['x']}", "w").close()
                while not os.path.exists(f"{working_directory}/more"):
                    time.sleep(0.01)
                tune.report({"step": 3})
                open(f"{working_directory}/reported{config['x']}", "w").close()
                time.sleep(100)

    runtime.init(num_cpus=2)
    results = tune.Tuner(
        train,
        param_space={"x": tune.grid_search(range(6))},
        run_config=tune.RunConfig(name="run", storage_path=working_directory, resume=True, verbose=0),
    ).fit()
    print(*[result.status[0] + str(len(result.metrics_dataframe)) for result in results])
"""


@pytest.fixture
def blocked_driver(launch_script, wait_until, tmp_path):
    process = launch_script(SEARCH_SCRIPT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: len(list(tmp_path.glob("waiting*"))) == 2)
    wait_until(lambda: len(tune.ResultGrid.from_path(tmp_path / "run")) == 5)
    return process, psutil.Process(process.pid).children(recursive=True)


def list_running(processes):
    running_processes = []
    for member in processes:
        with suppress(psutil.NoSuchProcess):
            running_processes += [member] * (member.status() != psutil.STATUS_ZOMBIE)
    return running_processes


def read_statuses(tmp_path):
    results = tune.ResultGrid.from_path(tmp_path / "run")
    return " ".join(result.status[0] + str(len(result.metrics_dataframe)) for result in results)


def assert_resume_completes(script, tmp_path):
    (tmp_path / "go").touch()
    assert script(SEARCH_SCRIPT).stdout.split() == ["T3"] * 6
    assert sorted((tmp_path / "starts").read_text().split()) == list("01223345")


def test_killed_driver_loses_no_report_including_unread_ones(
    blocked_driver, run_script, wait_until, tmp_path
):
    process, children = blocked_driver
    process.send_signal(signal.SIGSTOP)
    (tmp_path / "more").touch()
    wait_until(lambda: len(list(tmp_path.glob("reported*"))) == 2)
    process.kill()
    process.wait()
    wait_until(lambda: not list_running(children))
    assert read_statuses(tmp_path) == "T3 T3 I3 I3 I0"
    assert_resume_completes(run_script, tmp_path)


def test_ctrl_c_returns_partial_results(blocked_driver, run_script, wait_until, tmp_path):
    process, children = blocked_driver
    process.send_signal(signal.SIGINT)
    assert process.communicate() == ("T3 T3 I2 I2 I0\n", "") and process.returncode == 0
    wait_until(lambda: not list_running(children))
    assert_resume_completes(run_script, tmp_path)


def test_sigterm_to_the_whole_job_interrupts_trials_and_exits_non_zero(
    blocked_driver, run_script, wait_until, tmp_path
):
    process, children = blocked_driver
    trials = [
        psutil.Process(result.metrics["pid"]) for result in tune.ResultGrid.from_path(tmp_path / "run")[2:4]
    ]
    for trial in trials:
        trial.terminate()
    wait_until(lambda: not list_running(trials))
    for member in [process, *list_running(children)]:
        with suppress(psutil.NoSuchProcess):
            member.terminate()
    assert process.communicate()[0] == "" and process.returncode == 143
    results = tune.ResultGrid.from_path(tmp_path / "run")
    assert [(result.status, result.stop_reason) for result in results[2:4]] == [
        ("INTERRUPTED", "sigterm")
    ] * 2
    assert results.num_errors == 0
    (tmp_path / "go").touch()
    assert run_script(SEARCH_SCRIPT).stdout.split() == ["T3"] * 6


def test_second_writer_is_refused(blocked_driver, run_script, tmp_path):
    assert (
        f"still being run by process {blocked_driver[0].pid}"
        in run_script(SEARCH_SCRIPT, returncode=1).stderr
    )
    assert read_statuses(tmp_path) == "T3 T3 R2 R2 P0"


def test_finished_fit_returns_immediately_and_larger_num_samples_adds_trials(fit):
    def run_search(count, **options):
        space = {"x": tune.uniform(0, 1)}
        results = fit(lambda config: 0, space, num_samples=count, seed=5, **options)
        return [(result.config["x"], result.metrics["pid"]) for result in results]

    first = run_search(2, name="extended", resume=True)
    runtime.shutdown()
    assert run_search(2, name="extended", resume=True) == first and not runtime.is_initialized()
    extended = run_search(4, name="extended", resume=True)
    assert extended[:2] == first and [x for x, _ in extended] == [x for x, _ in run_search(4)]


def test_changed_search_is_refused_with_its_differences(fit):
    def other_trainable(config):
        return 0

    fit(lambda config: 0, {"lr": 1}, name="one", seed=1)
    with pytest.raises(ValueError, match=r"(?s)lr: was 1, now 2.*now other.*was 1, now 2"):
        fit(other_trainable, {"lr": 2}, name="one", resume=True, seed=2)


def test_every_journal_truncation_resumes_to_the_same_table(fit, tmp_path):
    def train(config):
        for step in (1, 2):
            tune.report({"y": config["x"] * step})

    def run_search(name):
        results = fit(train, {"x": tune.uniform(0, 1)}, num_samples=2, seed=0, name=name, resume=True)
        return results.history()[["config/x", "y", "training_iteration", "done"]]

    uninterrupted = run_search("uninterrupted")
    journal = (tmp_path / "uninterrupted/journal.jsonl").read_bytes()
    for cut in [0, *(index - 3 for index, byte in enumerate(journal) if byte == ord("\n"))]:
        shutil.copytree(tmp_path / "uninterrupted", tmp_path / f"cut{cut}")
        (tmp_path / f"cut{cut}/journal.jsonl").write_bytes(journal[:cut])
        assert run_search(f"cut{cut}").equals(uninterrupted), cut
        assert len(tune.ResultGrid.from_path(tmp_path / f"cut{cut}").history()) == 4


def test_moved_experiment_restores_its_options_and_objects(fit, tmp_path):
    class Model:
        pass

    def train(config):
        if not tune.get_checkpoint():
            os.mkdir("state")
            tune.report({"a": 1}, checkpoint=tune.Checkpoint("state"))
            raise RuntimeError("once")
        assert tune.get_checkpoint().path.startswith(os.getcwd())
        while True:
            tune.report({"a": len(config["shape"]), "kind": config["model"].__name__})

    space = {"model": tune.choice([Model]), "shape": (2, 3)}
    fit(train, space, name="old", metric="a", mode="max", stop={"training_iteration": 3})
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    assert tune.Tuner.can_restore(moved) and not tune.Tuner.can_restore(tmp_path / "old")
    assert tune.Tuner.restore(moved, train).get_results()[0].config["shape"] == (2, 3)
    assert "RuntimeError: once" in str(tune.Tuner.restore(moved, train).fit().errors[0])
    [result] = tune.Tuner.restore(moved, train, resume_errored=True, param_space=space).fit()
    assert result.config == {"model": Model, "shape": (2, 3)} and result.error is None
    assert list(result.metrics_dataframe["a"]) == [1, 2, 2] and not (tmp_path / "old").exists()


def test_resumed_trial_receives_current_object_refs(fit, tmp_path):
    def train(config):
        return 1 / runtime.get(config["data"])

    assert fit(train, {"data": runtime.put(0)}, name="refs").num_errors == 1
    with pytest.raises(tune.TuneError, match=r"ObjectRef.*Pass param_space="):
        tune.Tuner.restore(tmp_path / "refs", train)
    restored = tune.Tuner.restore(
        tmp_path / "refs", train, restart_errored=True, param_space={"data": runtime.put(4)}
    )
    assert restored.fit()[0].metrics["_metric"] == 0.25


def test_unpicklable_options_require_resume_instead_of_restore(fit, tmp_path):
    callback = tune.Callback()
    callback.lock = threading.Lock()
    fit(lambda config: 0, name="locked", callbacks=[callback])
    with pytest.raises(tune.TuneError, match=r"run_config.*resume=True"):
        tune.Tuner.restore(tmp_path / "locked", lambda config: 0)


def test_custom_searcher_state_is_restored(fit):
    class CountingSearcher(tune.Searcher):
        count = 0

        def suggest(self, trial_id):
            self.count += 1
            return {"n": self.count}

        def on_trial_complete(self, trial_id, result=None, error=False):
            pass

        def save(self, path):
            Path(path).write_text(str(self.count * 10))

        def restore(self, path):
            self.count = int(Path(path).read_text())

    for count in (2, 3):
        results = fit(
            lambda config: 0, search_alg=CountingSearcher(), num_samples=count, name="own", resume=True
        )
    assert [result.config["n"] for result in results] == [1, 2, 21]


@pytest.mark.parametrize("outer", ["task", "trial"])
@pytest.mark.parametrize("name", [None, "inner"])
def test_nested_fits_continue_when_their_task_or_trial_is_retried(fit, tmp_path, outer, name):
    class ExitOnce(tune.Callback):
        def on_trial_complete(self, trial, **info):
            if trial.last_result["fold"] == trial.index == 1 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

    def train(config, fold):
        with open(tmp_path / "starts", "a") as file:
            print(f"{fold}{config['x']}", file=file)
        return {"fold": fold}

    def run_two_fits(config=None):
        folds = []
        for fold in (0, 1):
            results = tune.Tuner(
                tune.with_parameters(train, fold=fold),
                param_space={"x": tune.grid_search([0, 1, 2])},
                tune_config=tune.TuneConfig(max_concurrent_trials=1),
                run_config=tune.RunConfig(name, tmp_path / "inner", callbacks=[ExitOnce()]),
            ).fit()
            folds += [result.metrics["fold"] for result in results]
        return {"folds": folds}

    if outer == "task":
        output = runtime.get(runtime.remote(run_two_fits).remote())
    else:
        output = fit(run_two_fits, failure_config=tune.FailureConfig(1))[0].metrics
    assert output["folds"] == [0, 0, 0, 1, 1, 1] and len(os.listdir(tmp_path / "inner")) == 2
    assert (tmp_path / "starts").read_text().split()[:6] == ["00", "01", "02", "10", "11", "12"]


@pytest.mark.parametrize(
    "executor_statement", ["with ThreadPoolExecutor(2) as pool", "if pool := ThreadPoolExecutor(2)"]
)
def test_ctrl_c_ends_fits_that_run_only_in_other_threads(
    launch_script, wait_until, tmp_path, executor_statement
):
    source = f"""
        import os, time
        from concurrent.futures import ThreadPoolExecutor
        import runtime, tuner as tune

        def train(config):
            open("waiting", "w").close()
            time.sleep(100)

        def run_search():
            [result] = tune.Tuner(train, run_config=tune.RunConfig(storage_path=".", verbose=0)).fit()
            os.write(1, result.stop_reason.encode() + b" ")

        runtime.init(num_cpus=2)
        {executor_statement}:
            [pool.submit(run_search) for _ in range(3)][0].result()
    """
    process = launch_script(source, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: len(list(tmp_path.glob("*/*/waiting"))) == 2)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate()
    assert stdout.split() == ["interrupted"] * 3 and stderr.endswith("KeyboardInterrupt\n")


def test_callbacks_receive_reports_that_a_killed_fit_never_read(fit, tmp_path):
    class Logger(tune.Callback):
        def on_trial_start(self, **info):
            events.append("start")

        def on_trial_result(self, result, **info):
            events.append(result["step"])

    def train(config):
        for step in (1, 2, 3, 4):
            tune.report({"step": step})

    events = []
    fit(train, name="cut")
    lines = (tmp_path / "cut/journal.jsonl").read_text().splitlines(keepends=True)
    first_report = next(index for index, line in enumerate(lines) if '"reported"' in line)
    (tmp_path / "cut/journal.jsonl").write_text("".join(lines[: first_report + 1]))
    fit(train, name="cut", resume=True, callbacks=[Logger()])
    assert events == ["start", 2, 3, 4]


SCHEDULER_SCRIPT = """
    import os, signal, sys
    import runtime, tuner as tune
    from tuner.schedulers import *

    STEPS, SPACE = "training_iteration", {"x": tune.uniform(0, 1)}
    scheduler = eval(sys.argv[1])

    class Climber(tune.Trainable):
        steps = height = 0

        def step(self):
            self.steps, self.height = self.steps + 1, self.height + self.config["x"]
            return {"steps": self.steps, "height": self.height, "done": self.steps == 4}

        def save_checkpoint(self, directory):
            return {"steps": self.steps, "height": self.height}

        def load_checkpoint(self, state):
            vars(self).update(state)

    class KillDriver(tune.Callback):
        remaining_count = int(sys.argv[3])

        def on_trial_result(self, **info):
            self.remaining_count -= 1
            if not self.remaining_count:
                os.kill(os.getpid(), signal.SIGKILL)

    runtime.init(num_cpus=2)
    tune.Tuner(
        Climber,
        param_space=SPACE,
        tune_config=tune.TuneConfig("max", "height", None, scheduler, 8, max_concurrent_trials=1, seed=0),
        run_config=tune.RunConfig(
            sys.argv[2],
            ".",
            resume=True,
            verbose=0,
            callbacks=[KillDriver()],
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=1),
        ),
    ).fit()
"""


@pytest.mark.parametrize(
    "scheduler",
    [
        "ASHAScheduler(max_t=4, reduction_factor=2)",
        "HyperBandScheduler(max_t=4, reduction_factor=2)",
        "MedianStoppingRule(STEPS, grace_period=1, min_samples_required=2)",
        "PopulationBasedTraining(STEPS, perturbation_interval=2, hyperparam_mutations=SPACE)",
    ],
    ids=["asha", "hyperband", "median", "pbt"],
)
def test_scheduler_decisions_are_identical_after_sigkill(run_script, tmp_path, scheduler):
    def read_reports(name):
        history = tune.ResultGrid.from_path(tmp_path / name).history()
        return history[["config/x", "steps", "height", "training_iteration"]].to_numpy().tolist()

    run_script(SCHEDULER_SCRIPT, scheduler, "uninterrupted", 0)
    run_script(
        SCHEDULER_SCRIPT,
        scheduler,
        "killed",
        len(read_reports("uninterrupted")) // 2,
        returncode=-signal.SIGKILL,
    )
    run_script(SCHEDULER_SCRIPT, scheduler, "killed", 0)
    assert read_reports("killed") == read_reports("uninterrupted")
