"""Continuing a search with a changed search space."""

from collections import Counter

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchers import (
    FINISHED,
    BasicVariantGenerator,
    ConcurrencyLimiter,
    OptunaSearch,
    Repeater,
    Search,
    Searcher,
    choice,
    grid_search,
    quniform,
    randint,
    sample_from,
    uniform,
)

pytestmark = pytest.mark.filterwarnings("ignore:The search ends early")


def create_search(space, searcher=None, num_samples=1, **options):
    return Search(space, searcher, "loss", "min", num_samples, seed=0, **options)


def run_search(search, prefix="old"):
    suggestions = {}
    while (suggestion := search.suggest(trial_id := f"{prefix}{len(suggestions)}")) != FINISHED:
        suggestions[trial_id] = suggestion
        search.on_complete(trial_id, {"loss": 1.0})
    return suggestions


def reuse_trials(search, suggestions):
    reused_configs = []
    for trial_id, suggestion in suggestions.items():
        if search.contains_config(suggestion.config):
            search.reuse_trial(trial_id, suggestion.config, suggestion.group)
            search.on_complete(trial_id, {"loss": 1.0})
            reused_configs.append(suggestion.config)
        else:
            search.exclude_trial(suggestion.group)
    return reused_configs


def get_configs(suggestions):
    return [suggestion.config for suggestion in suggestions.values()]


@pytest.mark.parametrize(
    ("domain", "member", "non_member"),
    [
        (uniform(0, 1), 0.5, 1.5),
        (quniform(0, 1, 0.1), 0.1 + 0.2, 0.35),
        (randint(0, 3), 2, 3),
        (choice([1, "a", None]), 1.0, "b"),
        (grid_search(range(10**9)), 10**8, -1),
        (choice([{"depth": randint(1, 3)}, "linear"]), {"depth": 2}, {"depth": 2, "width": 1}),
        (grid_search(lambda config: range(config["limit"])), 2, 3),
        ([uniform(0, 1), sample_from(lambda: 1)], [0.5, "anything"], [0.5]),
        (7, 7, 8),
    ],
)
def test_contains_config_checks_membership(domain, member, non_member):
    search = create_search({"x": domain, "limit": 3})
    assert search.contains_config({"x": member, "limit": 3})
    assert not search.contains_config({"x": non_member, "limit": 3})
    assert not search.contains_config({"limit": 3})


def test_contains_config_checks_constraint():
    search = create_search({"x": uniform(0, 1)}, constraint=lambda config: config["x"] < 0.5)
    assert [search.contains_config({"x": x}) for x in (0.2, 0.7)] == [True, False]


grid_values = st.lists(st.integers(0, 3), min_size=1, max_size=3)


@given(
    st.tuples(grid_values, grid_values),
    st.tuples(grid_values, grid_values),
    st.integers(1, 2),
    st.integers(0, 9),
)
def test_extended_grid_runs_exactly_the_missing_points(old_axes, new_axes, num_samples, interruption_index):
    def create_grid_search(axes, num_samples):
        space = {"a": grid_search(axes[0]), "b": grid_search(axes[1]), "x": uniform(0, 1)}
        return create_search(space, ConcurrencyLimiter(BasicVariantGenerator(), 2), num_samples)

    def count_points(configs):
        return Counter((config["a"], config["b"]) for config in configs)

    old_suggestions = run_search(create_grid_search(old_axes, 1))
    search = create_grid_search(new_axes, num_samples)
    reused_configs = reuse_trials(search, old_suggestions)
    new_suggestions = run_search(search, "new")
    required_counts = count_points(get_configs(run_search(create_grid_search(new_axes, num_samples))))
    assert count_points(get_configs(new_suggestions)) == required_counts - count_points(reused_configs)
    all_configs = reused_configs + get_configs(new_suggestions)
    assert len({config["x"] for config in all_configs}) == len(all_configs)

    restored = create_grid_search(new_axes, num_samples)
    reuse_trials(restored, old_suggestions)
    for trial_id, suggestion in list(new_suggestions.items())[:interruption_index]:
        restored.replay(trial_id, suggestion.config, suggestion.memo)
        restored.on_complete(trial_id)
    assert get_configs(run_search(restored, "restored")) == get_configs(new_suggestions)[interruption_index:]


def test_relaxed_constraint_runs_only_newly_allowed_points():
    space = {"a": grid_search(range(4))}
    old_suggestions = run_search(create_search(space, constraint=lambda config: config["a"] % 2))
    search = create_search(space)
    reuse_trials(search, old_suggestions)
    assert get_configs(run_search(search, "new")) == [{"a": 0}, {"a": 2}]


def test_repeater_adds_repeats_and_points():
    old_suggestions = run_search(
        create_search({"a": grid_search([1, 9])}, Repeater(BasicVariantGenerator(), 2))
    )
    search = create_search({"a": grid_search([0, 1])}, Repeater(BasicVariantGenerator(), 3))
    reuse_trials(search, old_suggestions)
    actual = [
        (*suggestion.config.values(), suggestion.group) for suggestion in run_search(search, "new").values()
    ]
    assert actual == [(1, 2, 0), (0, 0, 2), (0, 1, 2), (0, 2, 2)]


def test_optuna_reuses_scores_with_more_choices_across_restore():
    storage = optuna.storages.InMemoryStorage()

    def create_optuna_search(values):
        searcher = OptunaSearch(storage=storage, points_to_evaluate=[{"x": "a"}])
        search = create_search({"x": choice(values)}, searcher, num_samples=9)
        search.set_experiment_id("experiment")
        return search, searcher

    old_suggestions = run_search(create_optuna_search(["a", "b"])[0])
    search, searcher = create_optuna_search(["c", "a", "b"])
    reuse_trials(search, old_suggestions)
    new_suggestions = run_search(search, "new")
    assert get_configs(new_suggestions) == [{"x": "c"}]

    restored, searcher = create_optuna_search(["c", "a", "b"])
    reuse_trials(restored, old_suggestions)
    restored.replay("new0", {"x": "c"}, new_suggestions["new0"].memo)
    completed_trials = searcher.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert [trial.params["x"] for trial in completed_trials] == ["a", "b", "c"]


def test_custom_searcher_receives_reused_trials_as_evaluated_points():
    class RecordingSearcher(Searcher):
        def add_evaluated_point(self, parameters, value):
            evaluated_points.append((parameters, value))

    evaluated_points = []
    old_suggestions = run_search(create_search({"x": grid_search([0.5, 3])}))
    reuse_trials(create_search({"x": uniform(0, 1)}, RecordingSearcher()), old_suggestions)
    assert evaluated_points == [({"x": 0.5}, 1.0)]
