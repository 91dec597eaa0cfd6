"""The pure experiment, with simulated tasks."""

import copy
import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tuner as tune
from tuner import Trial
from tuner.core import records as r
from tuner.core.events import HaltRequested, ReportReceived, TaskEnded, TaskOutcome, TimerExpired
from tuner.core.rules import ResumeOptions
from tuner.core.state import ExperimentState
from tuner.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining, TrialScheduler
from tuner.storage.checkpoint import SavedCheckpoint


def measure_loss(config, iteration):
    return {"loss": config["x"] / iteration}


def create_grid(size):
    return {"x": tune.grid_search(range(size))}


class RandomScheduler(TrialScheduler):
    """Decides at random, differently in every fit, and records its hook calls."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.remaining_clone_count = 6

    def set_search_properties(self, metric, mode, **spec):
        self.calls = []
        return True

    def request_random_action(self, controller):
        live_trials = list(controller.get_live_trials())
        checkpoints = [trial.checkpoint for trial in controller.get_trials() if trial.checkpoint]
        action = self.rng.choice(["stop", "pause", "resume", "clone", *["nothing"] * 8])
        if live_trials and action == "clone" and checkpoints and self.remaining_clone_count:
            self.remaining_clone_count -= 1
            controller.clone_trial(self.rng.choice(live_trials), self.rng.choice(checkpoints), {"x": 0.5})
        elif live_trials and action in ("stop", "pause", "resume"):
            getattr(controller, f"{action}_trial")(self.rng.choice(live_trials))

    def on_trial_result(self, controller, trial, result):
        self.calls.append(("result", trial.trial_id, result["loss"], trial.status))
        self.request_random_action(controller)
        if self.rng.random() < 0.05:
            trial.config["x"] += 1
        return self.rng.choice([self.STOP, self.PAUSE, self.PAUSE, *[self.CONTINUE] * 5])

    def on_trial_pause(self, controller, trial):
        self.calls.append(("pause", trial.trial_id))
        self.request_random_action(controller)

    def on_trial_complete(self, controller, trial, result=None):
        self.calls.append(("end", trial.trial_id))
        self.request_random_action(controller)

    on_trial_error = on_trial_remove = on_trial_complete

    def choose_trial_to_run(self, controller):
        return self.rng.choice([None, *controller.get_trials_in(Trial.PAUSED)])


def summarize_trials(state):
    return [
        (
            trial.trial_id,
            trial.status,
            trial.config,
            trial.stop_reason,
            list(trial.history),
            trial.checkpoint,
            trial.checkpoint_position,
            list(trial.checkpoints),
        )
        for trial in state.trials
    ]


def test_invariants_hold_for_any_order_of_events(simulation):
    class Machine(RuleBasedStateMachine):
        @initialize(
            seed=st.integers(0, 10**6),
            trial_count=st.integers(1, 6),
            max_concurrent=st.sampled_from([None, 1, 2]),
            max_failures=st.integers(0, 1),
            num_to_keep=st.sampled_from([None, 1, 2]),
            num_trials_to_keep=st.sampled_from([None, 1]),
            checkpoint_interval=st.integers(0, 2),
            delays_policy=st.booleans(),
        )
        def start_fit(
            self, seed, trial_count, max_concurrent, max_failures, num_to_keep, num_trials_to_keep, **options
        ):
            self.trial_count, self.num_to_keep, self.scheduler = (
                trial_count,
                num_to_keep,
                RandomScheduler(seed),
            )
            self.simulated = simulation(
                create_grid(trial_count),
                tune.TuneConfig(
                    "min", "loss", scheduler=self.scheduler, max_concurrent_trials=max_concurrent
                ),
                tune.RunConfig(
                    failure_config=tune.FailureConfig(max_failures),
                    checkpoint_config=tune.CheckpointConfig(
                        num_to_keep, num_trials_to_keep=num_trials_to_keep
                    ),
                ),
                measure=measure_loss,
                **options,
            )

        @rule(choices=st.lists(st.integers(0, 5), min_size=1, max_size=10))
        def step_tasks_and_policy(self, choices):
            for choice in choices:
                trials = self.simulated.get_runnable_trials(2)
                if self.simulated.policy_calls and (choice < 3 or not trials):
                    self.simulated.answer_policy_call()
                elif trials:
                    self.simulated.step_task(trials[choice % len(trials)])

        @precondition(lambda self: self.simulated.tasks)
        @rule(choice=st.integers(0, 5), outcome=st.sampled_from([TaskOutcome.FAILED, TaskOutcome.TIMED_OUT]))
        def fail_task(self, choice, outcome):
            trials = list(self.simulated.tasks)
            self.simulated.end_task(trials[choice % len(trials)], outcome, r.Failure("Error", ""))

        @precondition(lambda self: self.simulated.tasks)
        @rule(reason=st.sampled_from(["interrupted", "sigterm"]))
        def interrupt_and_resume(self, reason):
            self.simulated.send_event(HaltRequested(self.simulated.now, reason))
            assert not {trial.status for trial in self.simulated.run_to_end()} & {
                Trial.RUNNING,
                Trial.PENDING,
            }
            self.kill_driver_and_resume()

        @rule()
        def kill_driver_and_resume(self):
            calls = self.scheduler.calls
            rows = summarize_trials(self.simulated.state)
            self.simulated.start_fit()
            assert self.scheduler.calls[: len(calls)] == calls
            restored_rows = [row[:5] for row in summarize_trials(self.simulated.state)]
            assert all(row[:5] in restored_rows for row in rows if row[1] in (Trial.TERMINATED, Trial.ERROR))

        @invariant()
        def check_journal_rebuilds_state(self):
            state = ExperimentState("/simulated", self.simulated.journal[0], SavedCheckpoint)
            for record in self.simulated.journal:
                state.apply_record(record)
            assert summarize_trials(state) == summarize_trials(self.simulated.state)

        def teardown(self):
            if not hasattr(self, "simulated"):
                return
            trials = self.simulated.run_to_end()
            assert len(trials) == self.trial_count and all(trial.is_finished() for trial in trials)
            end_counts = Counter(call[1] for call in self.scheduler.calls if call[0] == "end")
            assert end_counts == dict.fromkeys(self.simulated.state.trials_by_id, 1)
            for trial in trials:
                unreferenced = [saved for saved in trial.checkpoints.values() if not saved.reference_count]
                assert len(unreferenced) <= (self.num_to_keep or math.inf)
                if not trial.earlier_configs:
                    iterations = [report["training_iteration"] for report in trial.history]
                    assert iterations == list(range(1, len(iterations) + 1))

    run_state_machine_as_test(Machine, settings=settings(max_examples=150, stateful_step_count=25))


def test_only_one_trial_is_queued_in_large_grid(simulation):
    simulated = simulation({key: tune.grid_search(range(1000)) for key in "xyz"}, measure=measure_loss)
    assert len(simulated.state.trials) == 1
    simulated.step_task(simulated.state.trials[0])
    simulated.step_task(simulated.state.trials[1])
    assert [trial.status for trial in simulated.state.trials] == ["RUNNING", "RUNNING", "PENDING"]


class PauseAlways(TrialScheduler):
    def set_search_properties(self, metric, mode, **spec):
        self.seen = []
        return True

    def on_trial_result(self, controller, trial, result):
        self.seen.append((trial.index, result["training_iteration"]))
        return self.PAUSE

    def choose_trial_to_run(self, controller):
        return None


@pytest.mark.parametrize("checkpoint_interval", [1, 0])
def test_scheduler_that_never_resumes_receives_each_step_once(simulation, checkpoint_interval):
    scheduler = PauseAlways()
    config = tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=1)
    trials = simulation(
        create_grid(2), config, measure=measure_loss, checkpoint_interval=checkpoint_interval
    ).run_to_end()
    assert sorted(scheduler.seen) == [(index, step) for index in (0, 1) for step in (1, 2, 3)]
    assert [trial.stop_reason for trial in trials] == ["completed"] * 2


def test_resumed_trials_respect_searcher_concurrency_limit(simulation):
    class ResumeAll(PauseAlways):
        def on_idle(self, controller):
            for trial in controller.get_trials_in(Trial.PAUSED):
                controller.resume_trial(trial)

    limited = tune.search.BasicVariantGenerator(max_concurrent=1)
    simulated = simulation(
        create_grid(3), tune.TuneConfig(search_alg=limited, scheduler=ResumeAll()), measure=measure_loss
    )
    while simulated.tasks:
        [trial] = simulated.tasks
        simulated.step_task(trial)
    assert len(simulated.state.trials_by_status[Trial.TERMINATED]) == 3


def test_values_added_by_scheduler_appear_in_tag(simulation):
    class AddsValue(TrialScheduler):
        def on_trial_add(self, controller, trial):
            trial.config["x"] = 7

    [trial] = simulation(
        {"fixed": 1}, tune.TuneConfig(scheduler=AddsValue()), measure=measure_loss
    ).run_to_end()
    assert trial.experiment_tag == "0_x=7"


def test_best_and_latest_checkpoints_are_retained(simulation):
    scores = [0.1, 0.9, math.nan, 0.8, 0.5, 0.2]
    run = tune.RunConfig(checkpoint_config=tune.CheckpointConfig(2, "score"))
    [trial] = simulation(
        {}, None, run, measure=lambda _, i: {"score": scores[i - 1]}, step_count=6
    ).run_to_end()
    assert [saved.metrics["score"] for saved in trial.checkpoints.values()] == [0.9, 0.8, 0.2]


def test_unreported_score_attribute_deletes_no_checkpoint(simulation, monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    run = tune.RunConfig(checkpoint_config=tune.CheckpointConfig(1, "los"))
    assert len(simulation(create_grid(1), None, run, measure=measure_loss).run_to_end()[0].checkpoints) == 3


def test_only_best_trials_retain_checkpoints(simulation):
    space = {"x": tune.grid_search([3, math.nan, 1, 4, 2])}
    run = tune.RunConfig(checkpoint_config=tune.CheckpointConfig(num_trials_to_keep=2))
    trials = simulation(space, tune.TuneConfig("min", "loss"), run, measure=measure_loss).run_to_end()
    assert [len(trial.checkpoints) for trial in trials] == [0, 0, 3, 0, 3]
    assert [trial.checkpoint is not None for trial in trials] == [False, False, True, False, True]


def test_time_budget_spans_fits_and_larger_budget_continues(simulation):
    simulated = simulation(create_grid(6), tune.TuneConfig(time_budget_s=12), measure=measure_loss)
    before = [trial.stop_reason for trial in simulated.run_to_end()]
    assert "time_budget" in before and len(before) < 6
    simulated.start_fit()
    assert simulated.state.end_reason == "time_budget" and len(simulated.state.trials) == len(before)
    simulated.tune.time_budget_s = 1000
    simulated.start_fit()
    assert [(trial.stop_reason, len(trial.history)) for trial in simulated.run_to_end()] == [
        ("completed", 3)
    ] * 6


@pytest.mark.parametrize(
    ("resume_options", "status", "reruns"),
    [
        (ResumeOptions(), "ERROR", []),
        (ResumeOptions(errored=True), "TERMINATED", [3]),
        (ResumeOptions(errored_from_scratch=True), "TERMINATED", [1, 2, 3]),
    ],
)
def test_failed_trials_run_again_only_on_request(simulation, resume_options, status, reruns):
    simulated = simulation({}, measure=lambda config, iteration: {"loss": 1 / (3 - iteration)})
    assert simulated.run_to_end()[0].status == "ERROR"
    steps = []
    simulated.measure = lambda config, iteration: steps.append(iteration) or {"loss": 0}
    simulated.start_fit(resume_options)
    assert (simulated.run_to_end()[0].status, steps) == (status, reruns)


def test_unfinished_trials_can_be_abandoned(simulation):
    simulated = simulation(create_grid(3), measure=measure_loss)
    simulated.step_task(simulated.state.trials[0])
    simulated.start_fit(ResumeOptions(unfinished=False))
    assert [trial.stop_reason for trial in simulated.run_to_end()] == ["abandoned", "abandoned", "completed"]


def test_restore_rebuilds_stopper_state(simulation):
    class AfterFive:
        def reset(self):
            self.count = 0

        def __call__(self, trial_id, result):
            self.count += 1
            return False

        def stop_all(self):
            return self.count >= 5

    simulated = simulation(
        create_grid(1),
        None,
        tune.RunConfig(stop=AfterFive()),
        measure=measure_loss,
        step_count=9,
        checkpoint_interval=0,
    )
    for _ in range(4):
        simulated.step_task(simulated.state.trials[0])
    simulated.start_fit()
    [trial] = simulated.run_to_end()
    assert (trial.stop_reason, len(trial.history)) == ("stop_all", 5)


def test_earlier_score_is_used_when_last_report_lacks_metric(simulation):
    class ListSearcher(tune.Searcher):
        def suggest(self, trial_id):
            return {"x": values.pop()}

        def on_trial_complete(self, trial_id, result=None, error=False):
            received_losses.append(result["loss"])

    def ends_with_a_test(config, iteration):
        return measure_loss(config, iteration) if iteration < 3 else {"test_loss": 0}

    values, received_losses = [4, 2, 6], []
    run = tune.RunConfig(checkpoint_config=tune.CheckpointConfig(num_trials_to_keep=1))
    simulated = simulation(
        {}, tune.TuneConfig("min", "loss", ListSearcher(), num_samples=3), run, measure=ends_with_a_test
    )
    assert [bool(trial.checkpoint) for trial in simulated.run_to_end()] == [False, True, False]
    assert tune.ResultGrid(simulated.state).get_best_result("loss", "min").config == {"x": 2}
    assert sorted(received_losses) == [1, 2, 3]


@pytest.mark.parametrize(
    "scheduler",
    [
        ASHAScheduler(max_t=4, reduction_factor=2),
        PopulationBasedTraining(
            "training_iteration",
            perturbation_interval=2,
            hyperparam_mutations={"x": [1, 5, 9]},
            log_config=False,
        ),
    ],
)
def test_decision_missing_from_truncated_journal_is_repeated(simulation, scheduler):
    def create_simulation():
        search = tune.TuneConfig("max", "y", scheduler=copy.deepcopy(scheduler), max_concurrent_trials=1)
        space = {"x": tune.grid_search([3, 2, 1, 4])}
        return simulation(space, search, measure=lambda config, step: {"y": config["x"] * step}, step_count=4)

    def get_table(run):
        return [(trial.config, [report["y"] for report in trial.history]) for trial in run.run_to_end()]

    uninterrupted = create_simulation()
    expected = get_table(uninterrupted)
    pairs = enumerate(itertools.pairwise(map(type, uninterrupted.journal)), 1)
    cut_indices = [
        at for at, pair in pairs if pair in ((r.Reported, r.CommandIssued), (r.Reported, r.Cloned))
    ]
    assert cut_indices
    for cut_index in cut_indices:
        truncated = create_simulation()
        truncated.journal = uninterrupted.journal[:cut_index]
        truncated.start_fit()
        assert get_table(truncated) == expected, uninterrupted.journal[cut_index]


class DecideOnFirstReport(TrialScheduler):
    def __init__(self, decision):
        self.decision = decision

    def on_trial_result(self, controller, trial, result):
        return self.decision if result["training_iteration"] == 1 else self.CONTINUE

    def choose_trial_to_run(self, controller):
        return None


def simulate_until_first_report(simulation, decision, max_failures=0, **options):
    """Return a simulation of two trials, and the first one, which has started and reports next."""
    simulated = simulation(
        create_grid(2),
        tune.TuneConfig(scheduler=DecideOnFirstReport(decision)),
        tune.RunConfig(failure_config=tune.FailureConfig(max_failures)),
        measure=measure_loss,
        **options,
    )
    while not simulated.tasks:
        simulated.answer_policy_call()
    simulated.step_task(trial := simulated.state.trials[0])
    return simulated, trial


@pytest.mark.parametrize(
    ("is_external", "max_failures", "status"),
    [(True, 1, "TERMINATED"), (True, 0, "ERROR"), (False, 1, "ERROR")],
)
def test_crash_after_stop_counts_against_max_failures(simulation, is_external, max_failures, status):
    simulated, trial = simulate_until_first_report(simulation, TrialScheduler.STOP, max_failures)
    simulated.step_task(trial)
    del simulated.tasks[trial]
    failure = r.Failure("Error", "")
    simulated.send_event(TaskEnded(0.0, trial, TaskOutcome.FAILED, failure, is_external_failure=is_external))
    assert (trial.status, trial.num_failures, len(trial.history)) == (status, 1, 1)


@pytest.mark.parametrize(("outcome", "failure_count"), [(TaskOutcome.FAILED, 1), (TaskOutcome.DISK_FULL, 0)])
def test_pause_applies_to_report_read_from_log_of_failed_task(simulation, outcome, failure_count):
    simulated, trial = simulate_until_first_report(simulation, TrialScheduler.PAUSE, max_failures=1)
    metrics, checkpoint = {"loss": 0, "training_iteration": 1}, r.CheckpointInfo("checkpoint_000000", 1, 1.0)
    simulated.send_event(ReportReceived(0.0, r.Reported(0.0, trial.trial_id, 1, 1, metrics, checkpoint)))
    simulated.end_task(trial, outcome, r.Failure("Error", ""))
    assert (trial.status, trial.num_failures) == (Trial.PAUSED, failure_count)


@pytest.mark.parametrize("is_aborted", [False, True])
@pytest.mark.parametrize(
    ("decision", "status"), [(TrialScheduler.STOP, "TERMINATED"), (TrialScheduler.PAUSE, "PAUSED")]
)
def test_restore_applies_decision_that_fit_did_not_record(simulation, is_aborted, decision, status):
    simulated, trial = simulate_until_first_report(simulation, decision, delays_policy=True)
    simulated.step_task(trial)
    simulated.send_event(r.Prioritized(0.0, 1))  # So that the report is not the last record.
    if is_aborted:
        simulated.send_event(HaltRequested(simulated.now, "aborted"))
        simulated.end_task(trial, TaskOutcome.KILLED)
    simulated.restore_fit()
    assert (simulated.state.trials[0].status, len(simulated.state.trials[0].history)) == (status, 1)


@pytest.mark.parametrize(
    "scheduler",
    [
        HyperBandScheduler(max_t=4, reduction_factor=2),
        PopulationBasedTraining(
            "training_iteration",
            perturbation_interval=2,
            hyperparam_mutations={"x": tune.uniform(0, 9)},
            log_config=False,
            synch=True,
        ),
    ],
)
def test_synchronous_scheduler_has_same_result_after_truncation_at_any_record(simulation, scheduler):
    def create_simulation():
        config = tune.TuneConfig("min", "loss", scheduler=copy.deepcopy(scheduler))
        return simulation(create_grid(6), config, measure=measure_loss, step_count=5)

    def get_table(run):
        return [(trial.config, [report["loss"] for report in trial.history]) for trial in run.run_to_end()]

    uninterrupted = create_simulation()
    expected = get_table(uninterrupted)
    differing_cuts = []
    for cut_index, record in enumerate(uninterrupted.journal[1:], 1):
        truncated = create_simulation()
        truncated.journal = uninterrupted.journal[:cut_index]
        truncated.start_fit()
        if get_table(truncated) != expected:
            differing_cuts.append((cut_index, type(record).__name__))
    assert not differing_cuts


class SavingTrainable(tune.Trainable):
    def step(self):
        return {}

    def save_checkpoint(self, directory):
        return {}


def simulate_class_until_first_report(simulation, step_s):
    simulated = simulation(
        create_grid(1),
        tune.TuneConfig(time_budget_s=100),
        measure=lambda config, step: {"time_this_iter_s": step_s},
        checkpoint_interval=0,
        step_count=1000,
        trainable=SavingTrainable,
    )
    [trial] = simulated.state.trials
    simulated.step_task(trial)
    simulated.step_task(trial)
    return simulated, trial


@pytest.mark.parametrize(("step_s", "saves_near_the_end"), [(0.5, False), (30.0, True)])
def test_class_saves_before_a_step_that_the_time_budget_may_kill(simulation, step_s, saves_near_the_end):
    simulated, trial = simulate_class_until_first_report(simulation, step_s)
    assert not simulated.tasks[trial].must_save
    simulated.now = 98.5
    simulated.step_task(trial)
    assert (simulated.tasks[trial].must_save, simulated.tasks[trial].must_exit) == (saves_near_the_end, False)


@pytest.mark.parametrize("next_event", ["report", "timeout", "interrupt"])
def test_time_budget_waits_for_the_step_of_a_class_with_an_unsaved_report(simulation, next_event):
    simulated, trial = simulate_class_until_first_report(simulation, 0.5)
    task = simulated.tasks[trial]
    for simulated.now in (100.0, 110.0):
        simulated.send_event(TimerExpired(simulated.now))
    assert not task.is_killed
    if next_event == "report":
        simulated.step_task(trial)
        assert task.must_save and task.must_exit and not task.is_killed
    else:
        is_timeout = next_event == "timeout"
        simulated.send_event(TimerExpired(160.0) if is_timeout else HaltRequested(111.0, "interrupted"))
        assert task.is_killed


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, 16),
        ({"reuse_actors": False}, 1),
        ({"max_concurrent_trials": 3}, 3),
        ({"time_budget_s": 1e6}, 1),
        ({"scheduler": "asha"}, 16),
        ({"scheduler": "median_stopping_rule"}, 1),
    ],
)
def test_short_trials_are_queued_ahead_unless_results_can_change_the_search(
    simulation, options, expected_count
):
    simulated = simulation(
        create_grid(60),
        tune.TuneConfig("min", "loss", **{"reuse_actors": True, **options}),
        measure=lambda config, step: {"loss": 0, "time_since_restore": 0.001 if config["x"] < 30 else 1.0},
        step_count=1,
    )
    queued_counts = []
    while simulated.tasks:
        simulated.step_task(trial := next(iter(simulated.tasks)))
        queued_counts.append((trial.index, sum(not task.has_started for task in simulated.tasks.values())))
    assert max(count for _, count in queued_counts) == expected_count
    assert max(count for index, count in queued_counts if index > 50) == 1
    assert [trial.status for trial in simulated.state.trials] == [Trial.TERMINATED] * 60
