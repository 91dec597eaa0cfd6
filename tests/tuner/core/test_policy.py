"""User-defined policies, their snapshots, and the decisions that depend on checkpoints and limits."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner as tune
from searchers import BasicVariantGenerator, Repeater
from searchers import policy as p
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.experiment import HALT_POLICY_TIMEOUT_S
from tuner.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining, TrialScheduler
from tuner.stopper import MaximumIterationStopper


def measure_loss(config, iteration):
    return {"loss": config["x"] / iteration}


def get_step_counts(trials):
    return [len(trial.history) for trial in trials]


class PromoteBest(p.Policy):
    """Pauses every trial after one step, then trains only the best one to its end."""

    def set_up(self, settings):
        self.snapshots, self.start_count = [], 0

    def choose_action(self, snapshot):
        if not snapshot.search_ended:
            self.start_count += 1
            x = (3, 1, 2)[len(snapshot.trials)]
            return p.Start({"x": x}, {"x": x}, replay_data=[x])
        best = min(snapshot.trials, key=lambda trial: trial.config["x"])
        return p.Resume(best.trial_id) if best.status is p.TrialStatus.PAUSED else p.Done()

    def handle_report(self, snapshot, trial):
        self.snapshots.append((snapshot, len(trial.reports), trial))
        return p.Pause("outperformed") if len(trial.reports) == 1 else p.Continue()


def simulate_promote_best(simulation, **options):
    config = tune.TuneConfig("min", "loss", PromoteBest(), num_samples=3)
    return simulation({}, config, measure=measure_loss, **options)


@pytest.mark.parametrize("delays_policy", [False, True])
def test_policy_pauses_resumes_and_records_stop_reasons(simulation, delays_policy):
    trials = simulate_promote_best(simulation, delays_policy=delays_policy).run_to_end()
    assert get_step_counts(trials) == [1, 3, 1]
    assert [trial.stop_reason for trial in trials] == ["outperformed", "completed", "outperformed"]


@pytest.mark.parametrize("event_count", range(1, 12, 2))
def test_restore_never_asks_policy_for_recorded_trial(simulation, event_count):
    simulated = simulate_promote_best(simulation)
    for _ in range(event_count):
        simulated.step_task(simulated.get_runnable_trials(1)[0])
    recorded_count = len(simulated.state.trials)
    simulated.start_fit()
    assert get_step_counts(simulated.run_to_end()) == [1, 3, 1]
    assert simulated.policy.start_count == 3 - recorded_count
    assert all(trial.replay_data == [trial.config["x"]] for _, _, trial in simulated.policy.snapshots)


def test_snapshots_never_change(simulation):
    simulated = simulate_promote_best(simulation)
    simulated.run_to_end()
    for snapshot, report_count, trial in simulated.policy.snapshots:
        assert snapshot.get_trial(trial.trial_id) is trial
        assert (trial.status, len(trial.reports)) == (p.TrialStatus.RUNNING, report_count)
        assert not trial.reports[-1].get("done") and not trial.last_result.get("done")


@given(st.lists(st.integers(0, 500), max_size=40))
def test_trial_list_matches_list_and_keeps_old_versions(choices):
    trials, expected, versions = p.TrialList(), [], []
    for version, choice in enumerate([None] * 127 + choices):
        index = len(expected) if choice is None or choice % 2 else choice % len(expected)
        trial = p.TrialSnapshot(trial_id=str(version), index=index, config={})
        expected[index : index + 1] = [trial]
        versions.append((trials := trials.with_trial(trial), expected.copy()))
    for trials, expected in versions[-40:]:
        assert list(trials) == trials[:] == expected and trials[-1] is expected[-1]


def test_policy_with_scheduler_or_invalid_action_is_refused(simulation):
    class ReturnsText(PromoteBest):
        def handle_report(self, snapshot, trial):
            return "STOP"

    with pytest.raises(ValueError, match="Remove scheduler="):
        simulation({}, tune.TuneConfig("min", "loss", PromoteBest(), ASHAScheduler()), measure=measure_loss)
    with pytest.raises(ValueError, match="returned 'STOP'"):
        simulation({}, tune.TuneConfig("min", "loss", ReturnsText()), measure=measure_loss).run_to_end()


def test_config_is_not_chosen_before_worker_is_free(simulation):
    simulated = simulate_promote_best(simulation)
    simulated.send_event(e.ConcurrencyLimitChanged(0, None, worker_count=1))
    simulated.step_task(simulated.state.trials[0])
    assert [trial.status for trial in simulated.state.trials] == ["RUNNING"]


def test_halted_fit_abandons_unresponsive_policy(simulation):
    simulated = simulate_promote_best(simulation, delays_policy=True)
    simulated.send_event(e.HaltRequested(0, "interrupted"))
    assert simulated.experiment.next_deadline == HALT_POLICY_TIMEOUT_S
    simulated.send_event(e.TimerExpired(HALT_POLICY_TIMEOUT_S))
    assert simulated.experiment.is_finished and simulated.state.end_reason == "interrupted"


def test_scheduler_config_change_is_journaled_and_applies_at_next_start(simulation):
    class DoublesX(TrialScheduler):
        def on_trial_result(self, controller, trial, result):
            trial.config["x"] *= 2
            return self.PAUSE

    simulated = simulation(
        {"x": 1}, tune.TuneConfig(scheduler=DoublesX()), measure=lambda config, _: dict(config)
    )
    assert [report["x"] for report in simulated.run_to_end()[0].history] == [1, 2, 4]
    simulated.start_fit()
    assert simulated.state.trials[0].config == {"x": 8}


@pytest.mark.parametrize("checkpoint_interval", [0, 1, 4])
@pytest.mark.parametrize("delays_policy", [False, True])
def test_pause_never_repeats_training(simulation, checkpoint_interval, delays_policy):
    simulated = simulation(
        {"x": tune.grid_search(range(17))},
        tune.TuneConfig("min", "loss", scheduler=HyperBandScheduler(max_t=9)),
        measure=measure_loss,
        step_count=9,
        checkpoint_interval=checkpoint_interval,
        delays_policy=delays_policy,
    )
    assert sum(get_step_counts(simulated.run_to_end())) == simulated.executed_step_count < 100


@pytest.mark.parametrize(
    "create_stop",
    [
        lambda limit: {"training_iteration": limit},
        MaximumIterationStopper,
        lambda limit: lambda trial_id, result: result["training_iteration"] >= limit,
    ],
)
def test_higher_stop_continues_finished_trials(simulation, create_stop):
    space = {"x": tune.grid_search([1, 2])}
    simulated = simulation(
        space, None, tune.RunConfig(stop=create_stop(2)), measure=measure_loss, step_count=9
    )
    for limit in (2, 2, 5, 5):
        simulated.run.stop = create_stop(limit)
        simulated.start_fit()
        trials = simulated.run_to_end()
        assert get_step_counts(trials) == [limit] * 2 and simulated.executed_step_count == 2 * limit
        assert [bool(report.get("done")) for report in trials[0].history] == [False] * (limit - 1) + [True]


def test_lower_stop_is_refused_on_resume(simulation):
    simulated = simulation(
        {"x": 1}, None, tune.RunConfig(stop={"training_iteration": 3}), measure=measure_loss
    )
    simulated.run_to_end()
    simulated.run.stop = {"training_iteration": 2}
    with pytest.raises(ValueError, match="already trained past"):
        simulated.start_fit()


def test_stop_decision_lost_with_driver_is_made_again(simulation):
    run = tune.RunConfig(stop=lambda trial_id, result: True)
    simulated = simulation({"x": tune.grid_search([1, 2])}, None, run, measure=measure_loss)
    first_trial = simulated.state.trials[0]
    simulated.step_task(first_trial)
    simulated.delays_policy = True
    simulated.step_task(first_trial)
    simulated.step_task(simulated.state.trials[1])
    simulated.start_fit()
    assert get_step_counts(simulated.run_to_end()) == [1, 1]


def test_excluded_trials_neither_run_nor_block_the_fit(simulation):
    simulated = simulation({"x": tune.grid_search([1, 2, 3])}, measure=measure_loss)
    simulated.step_task(simulated.state.trials[0])
    simulated.space = {"x": tune.grid_search([2, 3])}
    simulated.start_fit(excluded=[simulated.state.trials[0].trial_id], adopted_count=2)
    actual = [(trial.config["x"], trial.status) for trial in simulated.run_to_end()]
    assert actual == [(1, "INTERRUPTED"), (2, "TERMINATED"), (3, "TERMINATED")]


def test_suspension_extends_time_budget_across_fits(simulation):
    simulated = simulation({"x": 1}, tune.TuneConfig(time_budget_s=10), measure=measure_loss)
    simulated.now = 100
    simulated.send_event(r.Suspended(100, 99))
    assert simulated.experiment.next_deadline == 109
    simulated.start_fit()
    assert simulated.run_to_end()[0].stop_reason == "completed"


def test_full_disk_interrupts_fit_without_failing_trials(simulation):
    simulated = simulation({"x": tune.grid_search([1, 2, 3])}, measure=measure_loss)
    simulated.step_task(trial := simulated.state.trials[0])
    simulated.end_task(trial, e.TaskOutcome.DISK_FULL, r.Failure("OSError", ""))
    assert {trial.status for trial in simulated.run_to_end()} == {"INTERRUPTED"}
    simulated.start_fit()
    assert [trial.status for trial in simulated.run_to_end()] == ["TERMINATED"] * 3


@pytest.mark.parametrize("scheduler_type", [ASHAScheduler, HyperBandScheduler])
def test_scheduler_compares_only_same_repeat_index(simulation, scheduler_type):
    config = tune.TuneConfig("min", "loss", Repeater(BasicVariantGenerator(), 3), scheduler_type(max_t=9))
    simulated = simulation(
        {"x": tune.grid_search([5, 6, 7, 1, 0, 2, 3, 4])},
        config,
        measure=lambda config, _: {"loss": config["x"] + 100 * config["__trial_index__"]},
        step_count=9,
    )
    step_counts = get_step_counts(simulated.run_to_end(1))
    assert step_counts[0::3] == step_counts[1::3] == step_counts[2::3]
    assert step_counts[4 * 3] == 9 > min(step_counts)


def test_pbt_with_repeater_is_refused(simulation):
    scheduler = PopulationBasedTraining(hyperparam_mutations={"x": [1]})
    with pytest.raises(ValueError, match="Repeater"):
        simulation(
            {}, tune.TuneConfig("min", "loss", Repeater(BasicVariantGenerator(), 2), scheduler), measure=None
        )


@pytest.mark.parametrize(
    ("scope", "expected_score", "expected_losses"),
    [("last", 4, [4]), ("all", 1, [1, 4]), ("avg", 3, [4]), ("last-5-avg", 3, [4])],
)
def test_scope_sets_searcher_score_and_retained_checkpoint(
    simulation, scope, expected_score, expected_losses
):
    class RecordsScore(tune.Searcher):
        def suggest(self, trial_id):
            return {}

        def on_trial_complete(self, trial_id, result=None, error=False):
            scores.append(result["loss"])

    scores = []
    [trial] = simulation(
        {},
        tune.TuneConfig("min", "loss", RecordsScore(), scope=scope),
        tune.RunConfig(checkpoint_config=tune.CheckpointConfig(1)),
        measure=lambda _, iteration: {"loss": (4, 1, 4)[iteration - 1]},
    ).run_to_end()
    assert scores == [expected_score]
    assert [checkpoint.metrics["loss"] for checkpoint in trial.checkpoints.values()] == expected_losses


@pytest.mark.parametrize(("order", "expected"), [(None, [1, 2]), ("max", [3, 2])])
def test_checkpoint_score_order_defaults_to_fit_mode(simulation, order, expected):
    run = tune.RunConfig(checkpoint_config=tune.CheckpointConfig(1, "loss", order))
    simulated = simulation(
        {}, tune.TuneConfig("min", "loss"), run, measure=lambda _, i: {"loss": (3, 1, 2)[i - 1]}
    )
    assert [saved.metrics["loss"] for saved in simulated.run_to_end()[0].checkpoints.values()] == expected


@pytest.mark.parametrize(
    ("metrics", "stop", "message", "expected_step_count"),
    [
        ({"loss": [1.0, 2.0]}, None, "'loss' as a list", 1),
        ({"loss": "0.5"}, None, "'loss' as a str", 1),
        ({"Loss": 1}, None, r"\['Loss'\].*'loss'", 1),
        ({"error": 1}, None, r"\['error'\].*'loss'", 3),
        ({"loss": 1}, {"epochs": 5}, "'epochs', which stop=", 3),
        ({"loss": 1}, {"loss": 0.1}, r"result\['loss'\] <= 0.1", 1),
    ],
)
def test_invalid_metric_is_refused_early(simulation, metrics, stop, message, expected_step_count):
    config = tune.TuneConfig("min", "loss", num_samples=5, max_concurrent_trials=1)
    simulated = simulation({}, config, tune.RunConfig(stop=stop), measure=lambda *_: metrics)
    with pytest.raises(ValueError, match=message):
        simulated.run_to_end()
    assert simulated.executed_step_count == expected_step_count


def test_sparse_metric_and_divergence_limit_are_accepted(simulation):
    reports = [{"train_loss": 1}, {"val_loss": 1}, {"test_loss": 1}, {"val_loss": math.inf}]
    config, run = tune.TuneConfig("min", "val_loss"), tune.RunConfig(stop={"val_loss": 100})
    [trial] = simulation({}, config, run, measure=lambda _, i: reports[i - 1], step_count=9).run_to_end()
    assert (trial.stop_reason, len(trial.history)) == ("stop_condition", 4)
