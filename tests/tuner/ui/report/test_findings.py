"""The report's conclusions, on functions with known answers."""

import math
import random

import pytest

from tuner.ui.report import findings
from tuner.ui.report.importance import compute_importance
from tuner.ui.report.study import Study


def draw_configs(count):
    draw = random.Random(0).random
    configs = [
        {"a": draw(), "b": draw(), "lr": 10 ** (-5 * draw()), "optimizer": ["adam", "sgd", "rms"][n % 3]}
        for n in range(count)
    ]
    return [config | ({"momentum": draw()} if config["optimizer"] == "sgd" else {}) for config in configs]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda c: 2 * c["a"] + c["b"], {"a": 0.8, "b": 0.2}),
        (lambda c: (math.log10(c["lr"]) + 2) ** 2, {"lr": 1}),
        (lambda c: (c["a"] - 0.5) * (c["b"] - 0.5), {"a": 0.5, "b": 0.5}),
        (lambda c: 1e9 if c["optimizer"] == "sgd" else 0, {"optimizer": 1}),
        (lambda c: c.get("momentum", 0.5), {"momentum": 0.6, "optimizer": 0.4}),
    ],
)
def test_importance_matches_total_effects(store_experiment, function, expected):
    configs = draw_configs(300)
    shares = compute_importance(Study([store_experiment(configs, list(map(function, configs))).state])).shares
    assert shares == pytest.approx({name: expected.get(name, 0) for name in shares}, abs=0.15)


def test_noise_is_reported_as_unexplained(store_experiment):
    draw = random.Random(1).random
    results = store_experiment(draw_configs(100), [draw() for _ in range(100)])
    assert compute_importance(Study([results.state])).explained < 0.15


def test_parameter_with_many_categories_does_not_explain_the_scores(store_experiment):
    configs = [config | {"layers": f"layout {n % 30}"} for n, config in enumerate(draw_configs(40))]
    importance = compute_importance(Study([store_experiment(configs, [c["a"] for c in configs]).state]))
    assert importance.shares["a"] > 0.9 and importance.shares["layers"] < 0.05


def test_longer_training_is_suggested_for_a_sparse_metric(store_experiment):
    results = store_experiment([{"a": 1}], [[{"other": 0}, 3, {"other": 0}, 2, 1]])
    assert findings.suggest_next_steps(Study([results.state]))[0].startswith("Train longer")


def test_edges_traits_and_suggestions(store_experiment):
    configs = draw_configs(90)
    scores = [
        MemoryError() if c["b"] > 0.9 else (c["a"] - 0.5) ** 2 * 4 - math.log10(c["lr"]) for c in configs
    ]
    study = Study([store_experiment(configs, scores, space={"lr": "loguniform(1e-05, 1)"}).state])
    assert [findings.find_edge(study, name) for name in ("lr", "a")] == ["upper", None]
    [trait] = findings.find_shared_traits(
        study, [point for point in study.points if point.status == "failed"]
    )
    assert trait.startswith("b ≥ 0.9") and "as do 0 of" in trait
    assert findings.suggest_next_steps(study)[0].startswith("Extend lr past its upper bound")


def test_winner_has_best_mean_over_seeds_or_folds(store_experiment):
    configs = [{"a": a, "seed": seed} for a in ("lucky", "steady") for seed in range(3)]
    winner = findings.find_winner(Study([store_experiment(configs, [0, 9, 9, 2, 3, 4]).state]))
    assert (winner.point.parameters["a"], winner.score_text) == (
        "steady",
        "3 ± 1",
    ) and "not separated" in winner.notes[1]
    folds = [
        store_experiment([{"a": 1}, {"a": 2}], scores, name=f"f{n}").state
        for n, scores in enumerate([[0, 2], [9, 3]])
    ]
    assert findings.find_winner(Study(folds)).point.parameters["a"] == 2
    assert [point.parameters["a"] for point in findings.find_experiment_winners(Study(folds))] == [1, 2]


def test_pruned_trial_ranks_below_finished_ones(store_experiment):
    study = Study([store_experiment([{"a": 1}, {"a": 2}], [[1], [5, 2]]).state])
    assert [(point.status, point.score) for point in study.ranked_points] == [("done", 2), ("pruned", 1)]
