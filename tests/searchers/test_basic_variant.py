import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchers import (
    FINISHED,
    BasicVariantGenerator,
    Search,
    choice,
    grid_search,
    randint,
    sample_from,
    uniform,
)


def collect_suggestions(search):
    return list(iter(lambda: search.suggest("t"), FINISHED))


def collect_configs(*args, **options):
    return [suggestion.config for suggestion in collect_suggestions(Search(*args, **options))]


def collect_rows(*args, **options):
    return [tuple(config.values()) for config in collect_configs(*args, **options)]


def test_first_grid_changes_fastest_and_each_trial_draws_anew():
    space = {"a": grid_search([1, 2]), "x": uniform(0, 1), "b": grid_search(["p", "q"])}
    actual = collect_rows(space, num_samples=2)
    assert [(a, b) for a, _, b in actual] == [(1, "p"), (2, "p"), (1, "q"), (2, "q")] * 2
    assert len({x for _, x, _ in actual}) == 8


def test_large_grid_is_enumerated_lazily():
    search = Search({**{key: grid_search(range(1000)) for key in "abc"}, "d": grid_search(range(10**9))})
    assert search.total == 10**18
    assert [search.suggest("t").config["a"] for _ in range(3)] == [0, 1, 2]


def test_empty_space_and_unlimited_samples():
    assert collect_configs(None, num_samples=2) == [{}, {}]
    assert collect_configs({"x": 1}, num_samples=0) == []
    unlimited = Search({"a": grid_search([1, 2])}, num_samples=-1)
    assert unlimited.total is None
    assert [unlimited.suggest("t").config["a"] for _ in range(5)] == [1, 2, 1, 2, 1]


def expand_grid(space):
    """Every config of a space of grids, by direct recursion."""
    if not isinstance(space, dict):
        return [space]
    if "grid_search" in space:
        return [config for option in space["grid_search"] for config in expand_grid(option)]
    return [
        dict(zip(space, row, strict=True)) for row in itertools.product(*map(expand_grid, space.values()))
    ]


nested_grids = st.recursive(
    st.integers(0, 9),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(grid_search)
        | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=8,
)


@given(nested_grids, st.integers(1, 2))
def test_nested_grids_are_counted_and_enumerated_exactly(nested, sample_count):
    space = {"top": nested}
    expected = expand_grid(space) * sample_count
    assert Search(space, num_samples=sample_count).total == len(expected)
    assert sorted(map(repr, collect_configs(space, num_samples=sample_count))) == sorted(map(repr, expected))


def test_grid_depends_on_later_grid():
    space = {
        "heads": grid_search(lambda c: [h for h in (2, 3) if c["dim"] % h == 0]),
        "dim": grid_search([4, 5, 6]),
    }
    assert collect_rows(space) == [(2, 4), (2, 6), (3, 6)]


@pytest.mark.parametrize("n", [randint(1, 6), sample_from(lambda: np.random.randint(1, 6))])
def test_grid_dependency_is_drawn_once_per_grid(n):
    actual = collect_rows(
        {"n": n, "i": grid_search(lambda c: range(c["n"])), "x": uniform(0, 1)}, num_samples=20
    )
    sizes = [n for n, i, _ in actual if i == 0]
    assert [(n, i) for n, i, _ in actual] == [(n, i) for n in sizes for i in range(n)]
    assert len(sizes) == 20 and len(set(sizes)) > 1
    assert len({x for *_, x in actual}) == len(actual)


def test_grid_inside_choice_is_fully_enumerated():
    actual = "".join(
        row[0] for row in collect_rows({"m": choice(["a", grid_search(["b", "c"])])}, num_samples=20, seed=0)
    )
    assert sorted(set(actual.replace("bc", "G"))) == ["G", "a"]


def test_constraint_skips_grid_points_and_redraws_random_values():
    calls = []

    def is_allowed(config):
        calls.append(config)
        return config["a"] < config["b"] and config["x"] > 0.9

    space = {"a": grid_search(range(3)), "b": grid_search(range(3)), "x": uniform(0, 1)}
    actual = collect_rows(space, constraint=is_allowed, seed=0)
    assert [(a, b) for a, b, x in actual if x > 0.9] == [(0, 1), (0, 2), (1, 2)]
    assert len(calls) < 200


@pytest.mark.parametrize("x", [grid_search([1, 2]), uniform(0, 1)])
def test_unsatisfiable_constraint_raises(x, monkeypatch):
    monkeypatch.setattr("searchers.basic_variant._MAX_DRAWS", 100)
    with pytest.raises(ValueError, match="constraint"):
        collect_configs({"x": x}, constraint=lambda config: config["x"] < 0)


def test_unlimited_search_of_empty_grid_raises(monkeypatch):
    monkeypatch.setattr("searchers.basic_variant._MAX_ATTEMPTS", 100)
    with pytest.raises(ValueError, match="No config"):
        collect_configs({"x": grid_search(lambda: [])}, num_samples=-1)


RANDOM_SPACE = {
    "g": grid_search(lambda c: range(c["n"])),
    "n": randint(1, 4),
    "numpy": sample_from(lambda _: np.random.rand()),
    "random": sample_from(lambda _: random.random()),
    "domain": sample_from(lambda _: uniform(0, 1).sample()),
}


def test_seed_applies_to_user_functions_and_restores_global_generators():
    np.random.seed(1), random.seed(1)
    actual = collect_configs(RANDOM_SPACE, num_samples=5, seed=3)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(1).rand(), random.Random(1).random())
    assert (
        actual
        == collect_configs(RANDOM_SPACE, num_samples=5, seed=3)
        != collect_configs(RANDOM_SPACE, num_samples=5, seed=4)
    )
    assert len({config["numpy"] for config in actual}) == len(actual)


def test_numpy_seed_and_random_state_determine_configs():
    def collect_after_numpy_seed():
        np.random.seed(0)
        return collect_configs(RANDOM_SPACE)

    assert collect_after_numpy_seed() == collect_after_numpy_seed() != collect_configs(RANDOM_SPACE)
    for make_random_state in (int, np.random.RandomState, np.random.default_rng):
        first, second = (
            collect_configs(RANDOM_SPACE, BasicVariantGenerator(random_state=make_random_state(5)))
            for _ in range(2)
        )
        assert first == second


@given(st.integers(1, 12))
def test_replay_matches_uninterrupted_search(replayed_count):
    uninterrupted = collect_suggestions(Search(RANDOM_SPACE, num_samples=8, seed=replayed_count))
    restored = Search(RANDOM_SPACE, num_samples=8)
    for suggestion in uninterrupted[:replayed_count]:
        restored.replay("t", {}, json.loads(json.dumps(suggestion.memo)))
    assert collect_suggestions(restored) == uninterrupted[replayed_count:]


def test_points_run_first_and_count_as_samples():
    space = {"a": grid_search([1, 2]), "net": {"b": uniform(0, 1), "c": [uniform(0, 1)]}}
    points = [{"a": 7, "net": {"b": 5}}, {"net/b": 6, "net/c/0": 9}]
    search = Search(space, BasicVariantGenerator(points), num_samples=3)
    actual = [
        (s.config["a"], int(s.config["net"]["b"]), int(s.config["net"]["c"][0]))
        for s in collect_suggestions(search)
    ]
    assert actual == [(7, 5, 0), (1, 6, 9), (2, 6, 9), (1, 0, 0), (2, 0, 0)]
    assert search.total == 5
    with pytest.raises(ValueError, match="'net/typo'"):
        Search(space, BasicVariantGenerator([{"net": {"typo": 1}}]))


def test_constant_grid_search_shares_draws_within_pass():
    searcher = BasicVariantGenerator(constant_grid_search=True)
    xs = [x for _, x in collect_rows({"a": grid_search([1, 2]), "x": uniform(0, 1)}, searcher, num_samples=2)]
    assert xs[0] == xs[1] != xs[2] == xs[3]


def test_max_concurrent_defers_suggestions():
    search = Search({}, BasicVariantGenerator(max_concurrent=1), num_samples=2)
    assert search.suggest("a") and search.suggest("b") is None
    search.on_complete("a")
    assert search.suggest("b")


def test_save_and_restore_continue_enumeration(tmp_path):
    space, first, second = {"a": grid_search([1, 2, 3])}, BasicVariantGenerator(), BasicVariantGenerator()
    Search(space, first).suggest("t")
    first.save(tmp_path / "state")
    second.restore(tmp_path / "state")
    assert collect_rows(space, second) == [(2,), (3,)]


@pytest.mark.parametrize("sample_count", [-2, 1.5, "3", None, True])
def test_invalid_num_samples_raises(sample_count):
    with pytest.raises(ValueError, match="num_samples"):
        Search({}, num_samples=sample_count)
