import math
from datetime import timedelta

import pytest

from tuner.stopper import (
    CombinedStopper,
    ExperimentPlateauStopper,
    FunctionStopper,
    MaximumIterationStopper,
    NoopStopper,
    Stopper,
    TimeoutStopper,
    TrialPlateauStopper,
)


def find_first_stop(stopper, values):
    return next((n for n, value in enumerate(values, 1) if stopper("t", {"loss": value})), None)


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({}, [3, 2, 1, 1, 1, 1, 1], 6),
        ({"grace_period": 6}, [1] * 9, 6),
        ({"num_results": 2, "grace_period": 0, "std": 0.26}, [3, 2, 1.5, 1], 3),
        ({"metric_threshold": 1, "mode": "min"}, [2] * 5 + [1] * 5, 9),
        ({"metric_threshold": 2, "mode": "max"}, [1] * 9, None),
        ({}, [math.nan] * 4 + [math.inf] * 4 + [1e200, -1e200], None),
    ],
)
def test_trial_plateau_stopper(options, values, expected):
    assert find_first_stop(TrialPlateauStopper("loss", **options), values) == expected


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({}, [5, 1, math.nan, 4, 1, 9], 5),
        ({"mode": "max"}, [5, 1, 1, 5], 4),
        ({"patience": 3}, [1, 1, 9, 0, 0, 9, 9], 7),
    ],
)
def test_experiment_plateau_stopper(options, values, expected):
    stopper = ExperimentPlateauStopper("loss", top=2, **options)
    assert not stopper.stop_all()
    assert find_first_stop(stopper, values) == expected
    assert stopper.stop_all()


def test_experiment_plateau_stopper_inherits_fit_mode(simulate):
    stop = CombinedStopper(ExperimentPlateauStopper("score", top=2))
    trials = simulate(None, [0.1, 0.1 + 1e-6, 0.5, 0.9], step_count=1, stop=stop, max_concurrent_trials=1)
    assert len(trials.run_to_end()) == 2  # the two best so far are alike
    trials = simulate(None, [0.5, 0.1, 0.1 + 1e-6, 0.9], step_count=1, stop=stop, max_concurrent_trials=1)
    assert trials.run_to_end()[-1].last_result["score"] == 0.9  # the two worst being alike ends nothing


@pytest.mark.parametrize("stopper_type", [TrialPlateauStopper, ExperimentPlateauStopper])
def test_misspelled_stopper_metric_is_refused(simulate, stopper_type):
    with pytest.raises(ValueError, match=r"'scor', which the stopper.*Did you mean 'score'"):
        simulate(None, [1], stop=CombinedStopper(stopper_type("scor"))).run_to_end()


def test_timeout_counts_from_fit_start(monkeypatch):
    now = [0]
    monkeypatch.setattr("runtime.get_active_time", lambda: now[0])
    stopper = CombinedStopper(NoopStopper(), TimeoutStopper(timedelta(minutes=1)))
    now[0] = 100
    stopper.reset()
    assert not stopper.stop_all()
    now[0] = 160
    assert stopper.stop_all()


def test_only_time_dependent_stoppers_are_polled():
    class Own(MaximumIterationStopper):
        def stop_all(self):
            return False

    stoppers = [MaximumIterationStopper(1), TimeoutStopper("1h"), Stopper(), Own(1)]
    assert [CombinedStopper(stopper).needs_polling for stopper in stoppers] == [False, True, True, True]


def test_report_counts_are_per_trial_restored_and_reset(simulate):
    stopper = CombinedStopper(
        MaximumIterationStopper(4), FunctionStopper(lambda _, result: result["score"] > 2)
    )
    for _ in range(2):
        simulation = simulate(None, [1, 2, 3], stop=stopper)
        for _ in range(3):
            simulation.step_task(simulation.get_runnable_trials(1)[0])
        simulation.start_fit()
        assert [trial.last_result["training_iteration"] for trial in simulation.run_to_end()] == [4, 4, 1]
