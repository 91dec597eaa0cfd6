import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core import records
from tuner.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule, create_scheduler


def get_step_counts(simulation, worker_count=1):
    return [trial.last_result["training_iteration"] for trial in simulation.run_to_end(worker_count)]


def count_pauses(simulation):
    return sum(isinstance(r, records.CommandIssued) and r.command == "pause" for r in simulation.journal)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.sampled_from([2, 4]), st.integers(1, 2))
def test_asha_stops_below_percentile_of_earlier_scores(simulate, qualities, factor, grace):
    rungs, expected = {grace * factor**k: [] for k in range(5) if grace * factor**k < 10}, []
    for q in qualities:
        for step, earlier in rungs.items():
            is_stopped = bool(earlier) and q < np.percentile(earlier, 100 * (1 - 1 / factor))
            earlier.append(q)
            if is_stopped:
                expected.append(step)
                break
        else:
            expected.append(10)
    scheduler = ASHAScheduler(max_t=10, grace_period=grace, reduction_factor=factor)
    assert get_step_counts(simulate(scheduler, qualities, step_count=20, max_concurrent_trials=1)) == expected


def test_asha_stops_nan_unless_all_scores_are_nan(simulate):
    assert get_step_counts(simulate(ASHAScheduler(), [math.nan, math.nan, 1, math.nan])) == [9, 9, 9, 1]


@pytest.mark.parametrize("kind", [ASHAScheduler, HyperBandScheduler])
def test_stop_last_trials_controls_max_t(simulate, kind):
    assert get_step_counts(simulate(kind(max_t=4), [1])) == [4]
    assert get_step_counts(simulate(kind(max_t=4, stop_last_trials=False), [1])) == [9]


def test_misspelled_time_attr_is_refused(simulate):
    with pytest.raises(ValueError, match=r"'epoch'.*time_attr"):
        get_step_counts(simulate(ASHAScheduler(time_attr="epoch"), [2, 1]))


@pytest.mark.parametrize("worker_count", [1, 4])
def test_hyperband_runs_its_brackets_as_planned(simulate, worker_count):
    actual = get_step_counts(simulate(HyperBandScheduler(max_t=9), range(17), step_count=20), worker_count)
    assert actual == [9] * 3 + [3, 3, 3, 9, 9] + [1] * 6 + [3, 3, 9]


def test_hyperband_uses_planned_size_and_avoids_needless_pauses(simulate):
    assert get_step_counts(simulate(HyperBandScheduler(max_t=9), range(12)))[8:] == [1, 3, 3, 9]
    small = simulate(HyperBandScheduler(max_t=9), range(5))
    assert (get_step_counts(small, worker_count=5), count_pauses(small)) == ([9] * 5, 0)


def test_hyperband_does_not_wait_for_a_failed_trial(simulate):
    simulation = simulate(HyperBandScheduler(max_t=9), range(8), lambda q, step: q / (q != 7 or step < 2))
    assert get_step_counts(simulation)[3:] == [3, 3, 9, 9, 1]


@pytest.mark.parametrize(("curve", "length"), [([0, 2, 9, 9], 2), ([4.5, 0, 0, 0], 4), ([3.5, 0, 0, 0], 3)])
def test_median_rule_compares_best_score_with_peer_means(simulate, curve, length):
    curves = [[0, 2, 4, 6], [0, 3, 5, 7], [0, 4, 6, 8], curve]  # from step 2, the median mean is 3, 4, 5
    rule = MedianStoppingRule(grace_period=2)
    simulation = simulate(rule, [0], lambda q, step: curves[get_trial_index()][step - 1], step_count=4)

    def get_trial_index():
        return len(simulation.state.trials) - 1

    for samples in range(1, 5):  # one after the other, so that no trial yields
        simulation.tune.num_samples = samples
        simulation.start_fit()
        actual = get_step_counts(simulation)
    assert actual == [4, 4, 4, length]


def test_soft_median_stop_postpones_trial(simulate):
    simulation = simulate(MedianStoppingRule(grace_period=1, hard_stop=False), [5, 6, 7, 1, 8])
    assert get_step_counts(simulation) == [9] * 5
    ends = [int(r.trial[-1]) for r in simulation.journal if getattr(r, "status", "") == "TERMINATED"]
    assert ends.index(3) > ends.index(4)


def test_median_rule_never_pauses_trial_without_checkpoint(simulate):
    simulation = simulate(
        MedianStoppingRule(grace_period=1), [1, 2, 3], step_count=100, checkpoint_interval=0
    )
    assert get_step_counts(simulation) == [100] * 3
    assert (count_pauses(simulation), simulation.executed_step_count) == (0, 300)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("asha", {"grace_period": 0}),
        ("asha", {"max_t": 1, "grace_period": 2}),
        ("asha", {"reduction_factor": 1}),
        ("hyperband", {"max_t": "81"}),
        ("median_stopping_rule", {"grace_period": -1}),
        ("pbt", {"quantile_fraction": 0.6}),
        ("pbt", {"hyperparam_mutations": {}}),
        ("pbt", {"hyperparam_mutations": {"lr": 0.1}}),
    ],
)
def test_invalid_option_is_named_in_error(name, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        create_scheduler(name, **options)
