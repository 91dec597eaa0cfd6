"""`CurveSearch` on simulated workers."""

import math
import statistics
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from policy_simulation import SimulatedResults, Simulation

import searchers
from searchers import CurveSearch, choice, loguniform, randint, uniform
from searchers.policy import Pause, SearchSettings, Snapshot, Stop, TrialSnapshot

MAX_T = 27
SPACE = {"x": uniform(0, 1), "rate": loguniform(1e-4, 1), "unused": uniform(0, 1)}


def compute_final_loss(config):
    return (config["x"] - 0.8) ** 2 + (math.log10(config["rate"]) + 3) ** 2 / 16


def compute_curve(config, length=MAX_T):
    return [compute_final_loss(config) + 0.3 / epoch for epoch in range(1, length + 1)]


def create_simulation(searcher=None, space=SPACE, get_curve=compute_curve, **options):
    return Simulation(searcher or CurveSearch(MAX_T), space, get_curve, **options)


def get_configs(simulation):
    return [trial.config for trial in simulation.trials]


def get_best_final_loss(simulation, length=MAX_T):
    return min(
        compute_final_loss(trial.config) for trial in simulation.trials if len(trial.reports) == length
    )


@pytest.mark.parametrize("has_checkpoints", [True, False])
@pytest.mark.parametrize("max_t", [MAX_T, None])
def test_finds_optimum_and_trains_few_trials_to_the_end(has_checkpoints, max_t):
    simulation = create_simulation(CurveSearch(max_t), has_checkpoints=has_checkpoints, num_samples=60).run()
    lengths = Counter(len(trial.reports) for trial in simulation.trials)
    assert len(simulation.trials) == 60
    assert lengths[1] > 25 and 1 <= lengths[MAX_T] < 10
    assert get_best_final_loss(simulation) < 0.01  # One random config in 30 is as good.
    reasons = {trial.stop_reason or simulation.pause_reasons[trial.index] for trial in simulation.trials}
    assert {"max_t" if max_t else "completed", "outperformed at training_iteration=1"} <= reasons
    assert bool(simulation.pause_reasons) == has_checkpoints


def test_max_mode_mirrors_min_mode_and_seed_determines_configs():
    def compute_negated_curve(config):
        return [-loss for loss in compute_curve(config)]

    minimizing = create_simulation(num_samples=15, worker_count=1).run()
    maximizing = create_simulation(
        get_curve=compute_negated_curve, mode="max", num_samples=15, worker_count=1
    ).run()
    reseeded = create_simulation(CurveSearch(MAX_T, seed=1), num_samples=15, worker_count=1).run()
    assert get_configs(minimizing) == get_configs(maximizing) != get_configs(reseeded)


def test_promotes_slow_starters():
    def compute_crossing_curve(config):
        # A larger x is worse after one epoch, and better from the third on.
        return [0.9 + 0.1 * config["x"]] + [
            (1 - config["x"] / 2) / epoch**0.3 for epoch in range(2, MAX_T + 1)
        ]

    simulation = create_simulation(get_curve=compute_crossing_curve).run(400)
    assert max(trial.config["x"] for trial in simulation.trials if len(trial.reports) == MAX_T) > 0.9


def test_single_report_trials_get_bayesian_optimization():
    simulation = create_simulation(
        CurveSearch(),
        get_curve=lambda config: [compute_final_loss(config)],
        has_checkpoints=False,
        num_samples=30,
    ).run()
    assert {trial.stop_reason for trial in simulation.trials} == {"completed"}
    assert min(simulation.losses) < 1e-4


@pytest.mark.parametrize("bad_value", [math.nan, math.inf, 1e300, RuntimeError()])
@pytest.mark.parametrize("length", [1, MAX_T])
def test_avoids_region_that_diverges_or_fails(bad_value, length):
    def get_curve(config):
        return [bad_value] * length if config["rate"] > 0.01 else compute_curve(config, length)

    simulation = create_simulation(CurveSearch(length), get_curve=get_curve, num_samples=40).run()
    assert (
        sum(config["rate"] > 0.01 for config in get_configs(simulation)[15:]) < 8
    )  # Half of the space is bad.
    assert get_best_final_loss(simulation, length) < 0.03


def test_stops_trial_that_diverges_between_rungs():
    simulation = create_simulation(get_curve=lambda config: [1.0] * 10 + [math.nan] * 17, num_samples=1).run()
    assert (simulation.trials[0].stop_reason, len(simulation.losses)) == ("diverged", 13)


def test_every_kind_of_domain_is_searched_within_constraint():
    space = {
        "model": choice(
            [{"kind": "linear"}, {"kind": "tree", "depth": randint(1, 9), "split": choice([None, "a"])}]
        ),
        "net": {
            "widths": [searchers.qlograndint(8, 256, 8), choice([64, 16, 32])],
            "bias": searchers.qrandn(0, 1, 0.5),
        },
        "step": searchers.quniform(0.1, 0.4, 0.1),
        "double_step": searchers.sample_from(lambda config: 2 * config["step"]),
        "large": choice(range(0, 10**9, 5)),
        "single": uniform(2, 2),
        "epochs": 3,
    }

    def get_curve(config):
        return [
            abs(config["model"].get("depth", 0) - 7) + config["step"] + 1 / epoch for epoch in range(1, 10)
        ]

    def constraint(config):
        return config["net"]["widths"][0] >= config["net"]["widths"][1]

    points = [{"step": 0.3, "model": {"kind": "linear"}}, {"net/widths/0": 8}]
    searcher = CurveSearch(9, points_to_evaluate=points)
    configs = get_configs(
        create_simulation(searcher, space, get_curve, num_samples=50, constraint=constraint).run()
    )
    search = searchers.Search(space, constraint=constraint)
    assert (configs[0]["step"], configs[0]["model"]) == (0.3, {"kind": "linear"})
    assert all(
        search.contains_config(config) and config["double_step"] == 2 * config["step"] for config in configs
    )
    assert {type(config["net"]["widths"][0]) for config in configs} == {int}
    assert sum(config["model"].get("depth", 0) in (6, 7, 8) for config in configs[20:]) > 15  # 19% at random.


def test_finite_space_is_exhausted_without_duplicates():
    space = {
        "a": choice(["p", "p", {"depth": searchers.lograndint(1, 4)}]),
        "b": searchers.quniform(0, 0.2, 0.1),
    }
    with pytest.warns(UserWarning, match="every config"):
        simulation = create_simulation(
            CurveSearch(3),
            space,
            lambda config: [config["b"]] * 3,
            num_samples=99,
            constraint=lambda c: c["b"] > 0,
        ).run()
    assert len(simulation.trials) == len(set(map(repr, get_configs(simulation)))) == 4 * 2


@settings(max_examples=25, deadline=None)
@given(
    st.integers(1, 12),
    st.integers(1, 40),
    st.sampled_from([1, 2, 5, 30]),
    st.booleans(),
    st.booleans(),
    st.randoms(),
)
def test_search_ends_with_a_fully_trained_trial(
    num_samples, worker_count, length, knows_max_t, has_checkpoints, rng
):
    def get_curve(config):
        return [rng.choice([0.0, 1.0, rng.random()]) for _ in range(length)]

    simulation = create_simulation(
        CurveSearch(length if knows_max_t else None),
        get_curve=get_curve,
        num_samples=num_samples,
        worker_count=worker_count,
        has_checkpoints=has_checkpoints,
    ).run()
    assert len(simulation.trials) == num_samples
    assert any(len(trial.reports) == length for trial in simulation.trials)


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("time_budget_s", [45, 100])
def test_best_trials_finish_within_time_budget(worker_count, time_budget_s):
    simulation = create_simulation(time_budget_s=time_budget_s, worker_count=worker_count).run()
    earlier = create_simulation(worker_count=worker_count).run(worker_count * (time_budget_s - 1.3 * MAX_T))
    best_loss_before_last_training = min(map(compute_final_loss, get_configs(earlier)[:-worker_count]))
    assert get_best_final_loss(simulation) <= best_loss_before_last_training + 0.01


def test_prefers_cheap_configs_under_time_budget():
    def get_epoch_seconds(config):
        return 30 ** config["unused"]

    def get_median_position(**options):
        simulation = create_simulation(get_epoch_seconds=get_epoch_seconds, **options).run(250)
        return statistics.median(config["unused"] for config in get_configs(simulation)[15:])

    assert get_median_position(time_budget_s=10**6) < 0.75 * get_median_position(num_samples=1000)


def test_replay_restores_paused_trials_and_model():
    simulation = create_simulation(num_samples=60).run(90)
    earlier_count = len(simulation.trials)
    paused_lengths = {
        trial.index: len(trial.reports) for trial in simulation.trials if trial.status == "PAUSED"
    }
    simulation.replay_into(CurveSearch(MAX_T))
    simulation.run()
    assert len(set(map(repr, get_configs(simulation)))) == 60
    assert any(len(simulation.trials[index].reports) > length for index, length in paused_lengths.items())
    # The median of random configs is 0.2.
    assert statistics.median(map(compute_final_loss, get_configs(simulation)[earlier_count:])) < 0.1


def test_points_to_evaluate_run_once_each_even_if_added_at_a_resume():
    points = [{"x": 0.25}, {"x": 0.25}, {"x": 0.75, "rate": 0.01}]
    simulation = create_simulation(CurveSearch(MAX_T, points_to_evaluate=points[:2]), num_samples=30).run(8)
    earlier_count = len(simulation.trials)
    simulation.replay_into(CurveSearch(MAX_T, seed=1, points_to_evaluate=points))
    values = [config["x"] for config in get_configs(simulation.run())]
    assert [(index, x) for index, x in enumerate(values) if x in (0.25, 0.75)] == [
        (0, 0.25),
        (1, 0.25),
        (earlier_count, 0.75),
    ]


def test_warm_start_transfers_across_bounds_parameters_and_loss_scales():
    def compute_scaled_curve(config):
        return [100 * loss - 7 for loss in compute_curve(config)]

    earlier_space = {"x": uniform(0.4, 2), "rate": loguniform(1e-5, 1e-1), "removed": choice(["a", "b"])}
    earlier = create_simulation(space=earlier_space, get_curve=compute_scaled_curve, num_samples=50).run()
    simulation = create_simulation(CurveSearch(MAX_T, SimulatedResults(earlier.trials)), num_samples=12).run()
    assert compute_final_loss(get_configs(simulation)[0]) < 0.02


def test_recovers_from_misleading_warm_start():
    earlier = create_simulation(
        get_curve=lambda config: [-loss for loss in compute_curve(config)], num_samples=40
    ).run()
    simulation = create_simulation(
        CurveSearch(MAX_T, [SimulatedResults(earlier.trials)]), num_samples=60
    ).run()
    assert get_best_final_loss(simulation) < 0.01


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"max_t": 0}, {}, "max_t"),
        ({"max_t": "25"}, {}, "max_t"),
        ({"warm_start": 3}, {}, "warm_start"),
        ({"points_to_evaluate": [{"typo": 1}]}, {}, "'typo'"),
        ({}, {"mode": None}, "mode"),
        ({}, {"space": {"x": 1}}, "nothing to search"),
        ({}, {"space": {"x": searchers.grid_search([1])}}, "grid_search for 'x'"),
        ({"warm_start": True}, {}, "warm_start"),
    ],
)
def test_invalid_arguments_raise(options, overrides, message):
    search_settings = replace(SearchSettings(space=SPACE, metric="loss", mode="min"), **overrides)
    with pytest.raises((TypeError, ValueError), match=message):
        CurveSearch(**options).set_up(search_settings)


def test_unrelated_warm_start_raises():
    results = SimulatedResults(create_simulation(num_samples=3).run().trials)
    with pytest.raises(ValueError, match="no parameter in common"):
        create_simulation(CurveSearch(MAX_T, results), {"other": uniform(0, 1)})
    with pytest.raises(ValueError, match="'accuracy'"):
        create_simulation(CurveSearch(MAX_T, results), metric="accuracy")


def test_wrappers_refuse_curve_search():
    with pytest.raises(TypeError, match="max_concurrent_trials"):
        searchers.ConcurrencyLimiter(CurveSearch(), 2)


def test_trial_with_outdated_checkpoint_is_stopped_at_next_rung():
    searcher = CurveSearch(MAX_T)
    searcher.set_up(SearchSettings(space=SPACE, metric="loss", mode="min", num_samples=-1))
    trial = TrialSnapshot(trial_id="0", index=0, config={"x": 0.5, "rate": 0.1, "unused": 0.5})
    actions = []
    for epoch in (1, 2, 3):
        trial = replace(trial, reports=[{"loss": 1.0, "training_iteration": epoch}], can_pause=epoch == 1)
        actions.append(searcher.handle_report(Snapshot(), trial))
    assert list(map(type, actions)) == [Pause, Pause, Stop]


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_no_trial_ends_before_grace_period(has_checkpoints):
    searcher = CurveSearch(MAX_T, grace_period=3)
    simulation = create_simulation(searcher, has_checkpoints=has_checkpoints, num_samples=12).run()
    lengths = [len(trial.reports) for trial in simulation.trials]
    assert min(lengths) == 3 and max(lengths) == MAX_T
