"""ConcurrencyLimiter, Repeater, custom searchers, and ranking."""

import json
import math
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchers import FINISHED, Search, best_index, grid_search, group_means, pareto_front, uniform
from searchers.basic_variant import BasicVariantGenerator
from searchers.concurrency_limiter import ConcurrencyLimiter
from searchers.repeater import Repeater
from searchers.searcher import Searcher


class CountingSearcher(Searcher):
    def __init__(self, limit=100):
        super().__init__()
        self.count, self.limit, self.completions = 0, limit, []

    def suggest(self, trial_id):
        self.count += 1
        return {"net": {"n": self.count}} if self.count <= self.limit else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completions.append((trial_id, result and result[self.metric], error))


def create_search(searcher, num_samples=100, space=None):
    return Search(space, searcher, "loss", "min", num_samples)


def test_custom_suggestion_is_merged_into_space_until_finished():
    search = create_search(
        CountingSearcher(limit=1), space={"net": {"n": uniform(0, 1), "act": "relu"}, "epochs": 2}
    )
    suggestion = search.suggest("a")
    assert suggestion.config == {"net": {"n": 1, "act": "relu"}, "epochs": 2}
    assert suggestion.varied == {"net/n": 1}
    assert search.suggest("b") == FINISHED


def test_custom_searcher_without_spec_parameter_receives_properties():
    class LegacySearcher(CountingSearcher):
        def set_search_properties(self, metric, mode, config):
            self.received = metric, mode, config

        def on_trial_result(self, trial_id, result):
            self.received = result

    search = create_search(searcher := LegacySearcher(), space={"k": 1})
    assert searcher.received == ("loss", "min", {"k": 1})
    search.suggest("a")
    search.on_result("a", {"loss": 1})
    assert searcher.received == {"loss": 1}


def test_custom_searcher_with_grid_or_invalid_suggestion_raises():
    with pytest.raises(ValueError, match="'g' is a grid_search"):
        create_search(CountingSearcher(), space={"g": grid_search([1])}).suggest("a")
    searcher = CountingSearcher()
    searcher.suggest = lambda trial_id: 3
    with pytest.raises(TypeError, match=r"CountingSearcher\.suggest returned 3"):
        create_search(searcher).suggest("a")


def test_replay_never_attributes_result_to_different_config():
    class UnseededSearcher(CountingSearcher):
        def suggest(self, trial_id):
            return {"x": random.random()}

        def add_evaluated_point(self, parameters, value):
            self.completions.append((parameters, value))

    old = create_search(UnseededSearcher()).suggest("a")
    search = create_search(searcher := UnseededSearcher())
    search.replay("a", old.config, old.memo)
    search.on_complete("a", {"loss": 2})
    assert searcher.completions == [("a", None, True), (old.config, 2)]


def test_replay_passes_only_events_newer_than_saved_state(tmp_path):
    class SavingSearcher(CountingSearcher):
        def save(self, path):
            Path(path).write_text(json.dumps([self.count, self.completions]))

        def restore(self, path):
            self.count, completions = json.loads(Path(path).read_text())
            self.completions = list(map(tuple, completions))

    search = create_search(ConcurrencyLimiter(SavingSearcher(), 5))
    suggestions = {name: search.suggest(name) for name in "ab"}
    search.on_complete("a", {"loss": 1})
    assert search.has_saved_state
    replay_position = json.loads(json.dumps(search.save(tmp_path / "state")))
    suggestions["c"] = search.suggest("c")
    restored = create_search(ConcurrencyLimiter(searcher := SavingSearcher(), 5))
    restored.restore(tmp_path / "state", replay_position)
    for name, suggestion in suggestions.items():
        restored.replay(name, suggestion.config, suggestion.memo)
        restored.on_complete(name, {"loss": 1})
    assert searcher.completions == [(name, 1, False) for name in "abc"]
    assert restored.suggest("d").config == {"net": {"n": 4}}


@pytest.mark.parametrize("batch", [False, True])
def test_limiter_caps_live_trials(batch):
    search = create_search(ConcurrencyLimiter(CountingSearcher(), 2, batch=batch))
    assert search.suggest("a") and search.suggest("b") and search.suggest("c") is None
    search.on_complete("a", error=True)
    assert (search.suggest("c") is None) == batch
    search.on_complete("b", {"loss": 1})
    assert search.suggest("d")


@given(st.randoms(use_true_random=False), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_wrappers_never_stall_and_complete_each_config_once(rng, limit, repeat, batch, limiter_outside):
    inner = CountingSearcher()
    if limiter_outside:
        searcher = ConcurrencyLimiter(Repeater(inner, repeat), limit, batch)
    else:
        searcher = Repeater(ConcurrencyLimiter(inner, limit, batch), repeat)
    search, running, paused, count = create_search(searcher, 4 * repeat), [], [], 0
    while count < 4 * repeat or running or paused:
        action = rng.choice(["suggest", "end", "pause"])
        if count < 4 * repeat and (action == "suggest" or not running):
            if search.suggest(str(count)):
                running.append(str(count))
                count += 1
                assert len(running) <= search.max_concurrent
                continue
            assert running
        trial_id = running.pop(rng.randrange(len(running))) if running else None
        if trial_id and action == "pause":
            search.on_pause(trial_id)
            paused.append(trial_id)
        else:
            search.on_complete(trial_id or paused.pop(), {"loss": 1})
    assert len(inner.completions) == len(set(inner.completions)) == 4


def test_repeater_passes_mean_across_restore():
    before = create_search(Repeater(CountingSearcher(), 3), 2)
    suggestions = {name: before.suggest(name) for name in "ab"}
    search = create_search(Repeater(inner := CountingSearcher(), 3), 7)
    for name, suggestion in suggestions.items():
        search.replay(name, suggestion.config, suggestion.memo)
    suggestions |= {name: search.suggest(name) for name in "cdefg"}
    assert search.suggest("h") == FINISHED
    configs = [(s.config["net"]["n"], s.config["__trial_index__"], s.group) for s in suggestions.values()]
    assert configs == [(1, 0, 0), (1, 1, 0), (1, 2, 0), (2, 0, 1), (2, 1, 1), (2, 2, 1), (3, 0, 2)]
    for name, loss in {"c": 1, "a": math.nan, "b": 5}.items():
        search.on_complete(name, {"loss": loss})
    for name in "def":
        search.on_complete(name, error=True)
    assert inner.completions == [("a", 3, False), ("d", None, True)]


def test_repeater_repeats_every_grid_point():
    search = Search({"a": grid_search([1, 2])}, Repeater(BasicVariantGenerator(), 3, set_index=False))
    assert (search.total, search.is_adaptive) == (6, False)
    assert [search.suggest(str(index)).config for index in range(6)] == [{"a": 1}] * 3 + [{"a": 2}] * 3


def test_best_index_ranks_groups_by_mean():
    scores, groups = [0.1, 0.99, 0.2, 0.6, 0.7, 0.9, 1.0, None], [0, 0, 0, 1, 1, 1, 2, 2]
    assert best_index(scores, "max", groups) == 4
    assert best_index(scores, "min", groups) == 2
    assert group_means(scores, groups)[3:] == pytest.approx([2.2 / 3] * 3 + [1.0] * 2)


def test_best_index_ignores_nan():
    assert [best_index([math.nan, 2, None, 1, math.inf], mode) for mode in ("min", "max")] == [3, 4]
    assert best_index([math.nan, None], "min") is None


@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 3, None])] * n))))
def test_pareto_front_is_set_of_undominated_rows(rows):
    modes = ["min", "max", "min"][: len(rows[0])] if rows else ["min"]
    losses = {
        i: [-v if m == "max" else v for v, m in zip(r, modes, strict=True)]
        for i, r in enumerate(rows)
        if None not in r
    }

    def dominates(left, right):
        return left != right and all(a <= b for a, b in zip(left, right, strict=True))

    expected = [
        i for i, loss in losses.items() if not any(dominates(right, loss) for right in losses.values())
    ]
    assert pareto_front(rows, modes) == expected
