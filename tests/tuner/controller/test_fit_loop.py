"""Slow plug-ins, callback data, signals and full disks, with real processes."""

import errno
import os
import signal
import threading
from pathlib import Path

import pytest

import tuner as tune
from searchers import policy as p


def report_with_checkpoints(config):
    os.makedirs("state", exist_ok=True)
    for step in (1, 2, 3):
        Path("state/step").write_text(str(step))
        tune.report({"step": step}, checkpoint=tune.Checkpoint("state"))


def test_blocked_callback_blocks_no_trial_and_stays_on_calling_thread(fit, tmp_path, wait_until):
    journal, threads, saved_steps = tmp_path / "run/journal.jsonl", set(), []

    class WaitsForFitEnd(tune.Callback):
        def on_trial_result(self, trial, result, **info):
            wait_until(lambda: "fit_ended" in journal.read_text())
            threads.add(threading.current_thread())
            assert (trial.status, trial.last_result) == ("RUNNING", result)
            result["double"] = 2 * result["step"]

        def on_checkpoint(self, checkpoint, **info):
            saved_steps.append(Path(checkpoint.path, "step").read_text())

    options = {"callbacks": [WaitsForFitEnd()], "checkpoint_config": tune.CheckpointConfig(1)}
    results = fit(report_with_checkpoints, name="run", num_samples=3, **options)
    assert threads == {threading.current_thread()} and sorted(saved_steps) == sorted("123" * 3)
    for result in (*results, *tune.ResultGrid.from_path(tmp_path / "run")):
        assert list(result.metrics_dataframe["double"]) == [2, 4, 6] and result.metrics["double"] == 6
        assert len(list(Path(result.path).glob("checkpoint_*"))) == 1


def test_blocked_searcher_blocks_no_running_trial(fit, tmp_path, wait_until):
    class WaitsForFirstTrial(tune.Searcher):
        suggestion_count = 0

        def suggest(self, trial_id):
            if self.suggestion_count:
                wait_until(lambda: '"ended"' in (tmp_path / "run/journal.jsonl").read_text())
            self.suggestion_count += 1
            return {}

    def train(config):
        for step in range(600):  # More than the back-pressure limit.
            tune.report({"step": step})

    assert fit(train, name="run", search_alg=WaitsForFirstTrial(), num_samples=2).num_terminated == 2


def test_policy_runs_as_search_alg_and_its_exception_ends_fit(fit):
    class StopsAtSecondStep(p.Policy):
        def choose_action(self, snapshot):
            return p.Start({"index": len(snapshot.trials)})

        def handle_report(self, snapshot, trial):
            assert trial.index < 2, "third trial"
            return p.Stop("two steps") if len(trial.reports) == 2 else p.Continue()

    results = fit(report_with_checkpoints, search_alg=StopsAtSecondStep(), num_samples=2)
    assert [(result.stop_reason, result.metrics["step"]) for result in results] == [("two steps", 2)] * 2
    with pytest.raises(AssertionError, match="third trial"):
        fit(report_with_checkpoints, search_alg=StopsAtSecondStep(), num_samples=3)


def test_callback_state_is_restored_on_resume(fit):
    class ReportCounter(tune.Callback):
        report_count = 0

        def on_trial_result(self, **info):
            self.report_count += 1

        def get_state(self):
            return self.report_count

        def set_state(self, state):
            self.report_count = state

    for num_samples in (1, 2):
        counter = ReportCounter()
        fit(report_with_checkpoints, name="run", resume=True, num_samples=num_samples, callbacks=[counter])
        assert counter.report_count == 3 * num_samples


def test_full_disk_stops_fit_resumably(fit, tmp_path):
    def train(config):
        if not os.path.exists("../has_space"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return 1

    with pytest.raises(tune.TuneError, match=r"disk is full.*resume=True"):
        fit(train, name="run", resume=True, num_samples=9)
    assert len(tune.ResultGrid.from_path(tmp_path / "run")) < 9
    (tmp_path / "run/has_space").touch()
    assert fit(train, name="run", resume=True, num_samples=9).num_terminated == 9


def test_sigint_ends_loop_over_folds_and_is_logged(run_script, tmp_path):
    source = """
        import os, signal, time, tuner as tune

        signal.signal(signal.SIGINT, signal.default_int_handler)
        driver_pid = os.getpid()
        for fold in range(3):
            results = tune.run(lambda config: os.kill(driver_pid, signal.SIGINT) or time.sleep(100), verbose=0)
            print(results.trials[0].status)
    """
    process = run_script(source, returncode=-signal.SIGINT, env={"NESTUNE_LOG": "debug"})
    assert process.stdout == "INTERRUPTED\n"
    log = (tmp_path / "nestune.log").read_text()
    assert "event HaltRequested(reason='interrupted')" in log and "decision KillTask(" in log


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_final_checkpoint_survives_interruption_during_save(launch_script, run_script, signal_name):
    source = """
        import os, signal, sys, time, tuner as tune
        from tuner.schedulers import ASHAScheduler

        os.environ["DRIVER_PID"] = str(os.getpid())

        class Model(tune.Trainable):
            def step(self):
                return {"score": self.iteration}

            def save_checkpoint(self, directory):
                if not os.path.exists("signaled"):
                    open("signaled", "w").close()
                    os.kill(int(os.environ["DRIVER_PID"]), getattr(signal, sys.argv[1]))
                    time.sleep(100 if sys.argv[1] == "SIGKILL" else 0.2)
                return {"iteration": self.iteration}

        [result] = tune.Tuner(
            Model,
            tune_config=tune.TuneConfig("max", "score", scheduler=ASHAScheduler(max_t=4)),
            run_config=tune.RunConfig("run", ".", resume=True, verbose=0),
        ).fit()
        print(result.stop_reason, [metrics["training_iteration"] for _, metrics in result.best_checkpoints])
    """
    assert launch_script(source, signal_name).wait() != 0
    assert run_script(source, signal_name).stdout == "scheduler [4]\n"
