"""The contract of every searcher, built-in or custom."""

import json
import math
import pickle
import random
from collections import OrderedDict, namedtuple

import numpy as np
import optuna
import pytest

from searchers import (
    FINISHED,
    BasicVariantGenerator,
    ConcurrencyLimiter,
    OptunaSearch,
    Repeater,
    Search,
    Searcher,
    choice,
    difference,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    quniform,
    randint,
    uniform,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
    pytest.mark.filterwarnings("ignore:The search ends early"),
]


class CustomSearcher(Searcher):
    """Written as Ray's docs show: no super().__init__, no replay, and it fills in only some keys."""

    def __init__(self):
        self.rng, self.live = random.Random(0), {}

    def suggest(self, trial_id):
        self.live[trial_id] = {"extra": self.rng.random()}
        return self.live[trial_id]

    def on_trial_complete(self, trial_id, result=None, error=False):
        del self.live[trial_id]


def make_optuna_factory(name, **options):
    return lambda: OptunaSearch(sampler=getattr(optuna.samplers, name)(seed=0, **options))


SEARCHERS = {
    "random": BasicVariantGenerator,
    "custom": CustomSearcher,
    "tpe": OptunaSearch,
    "cmaes": make_optuna_factory("CmaEsSampler", warn_independent_sampling=False),
    "qmc": make_optuna_factory("QMCSampler", warn_independent_sampling=False),
    "nsga2": make_optuna_factory("NSGAIISampler", population_size=4),
    "limited": lambda: ConcurrencyLimiter(OptunaSearch(), 3),
    "limited_custom": lambda: ConcurrencyLimiter(CustomSearcher(), 3, batch=True),
    "repeated": lambda: Repeater(OptunaSearch(), 1),
    "repeated_limited": lambda: Repeater(ConcurrencyLimiter(BasicVariantGenerator(), 3), 1),
}
SPACE = {"x": uniform(0, 1), "net": {"width": randint(1, 100), "act": choice(["relu", "tanh"])}, "epochs": 3}


@pytest.fixture(params=SEARCHERS)
def make_search(request):
    def make_search(space=SPACE, num_samples=15, seed=0, **options):
        return Search(space, SEARCHERS[request.param](), "loss", "min", num_samples, seed, **options)

    return make_search


def run_search(search, loss=lambda config: 0.5, first_index=0):
    suggestions = []
    while (suggestion := search.suggest(trial_id := f"t{first_index + len(suggestions)}")) != FINISHED:
        suggestions.append(suggestion)
        result = {"loss": loss(suggestion.config), "training_iteration": 1}
        search.on_result(trial_id, result)
        search.on_complete(trial_id, result)
    return suggestions


def collect_configs(search, **options):
    return [suggestion.config for suggestion in run_search(search, **options)]


def test_suggests_num_samples_complete_configs(make_search):
    search = make_search()
    suggestions = run_search(search, lambda config: config["x"])
    assert search.total == len(suggestions) == 15
    assert len({repr(s.config) for s in suggestions}) == 15
    for config, varied, *_ in suggestions:
        assert config["epochs"] == 3
        assert varied["net/width"] == config["net"]["width"]
        assert "epochs" not in varied
    assert search.varied_keys[:3] == ["x", "net/width", "net/act"]
    assert search.suggest("late") == FINISHED


def test_values_have_domain_types_and_bounds(make_search):
    space = {
        "log": loguniform(1e-4, 1e-1),
        "int": randint(-2, 1),
        "logint": lograndint(1, 4),
        "q": quniform(0.1, 0.4, 0.1),
        "qlog": qloguniform(0.5, 1.5, 0.5),
        "qint": qrandint(1, 10, 3),
        "q1": qrandint(0, 1),
        "qlogint": qlograndint(1, 5, 2),
    }
    configs = collect_configs(
        make_search(space, 30), loss=lambda config: random.Random(config["log"]).random()
    )
    assert all(type(c["log"]) is float and 1e-4 <= c["log"] <= 1e-1 for c in configs)
    members = {
        "int": [-2, -1, 0],
        "logint": [1, 2, 3],
        "q": [0.1, 0.2, 0.3, 0.4],
        "qlog": [0.5, 1.0, 1.5],
        "qint": [3, 6, 9],
        "q1": [0, 1],
        "qlogint": [2, 4],
    }
    for key, values in members.items():
        assert {repr(config[key]) for config in configs} <= set(map(repr, values))
    assert {config["q1"] for config in configs} == {0, 1}


@pytest.mark.parametrize(
    "options",
    [
        [1, 1.0, True],
        [None, dict, len],
        [[64, 32], (1, 2), {"a/b": {"c": 1}}, {}],
        [np.float32(0.5), np.arange(3), math.nan],
    ],
)
def test_choice_values_reach_config_unchanged(make_search, options):
    configs = collect_configs(make_search({"pick": choice(options), "x": uniform(0, 1)}, 12))
    assert {repr(config["pick"]) for config in configs} <= set(map(repr, options))
    assert len({repr(config["pick"]) for config in configs}) > 1


def test_nested_containers_and_keys_are_preserved(make_search):
    Pair = namedtuple("Pair", "left right")
    space = {
        "a/b": uniform(0, 1),
        "a": {"b": uniform(2, 3), "empty": {}},
        7: [uniform(4, 5), (uniform(6, 7), "fixed")],
        ("t", 1): OrderedDict(pair=Pair(uniform(8, 9), None)),
        "model": choice([{"depth": randint(1, 3)}, {"depth": randint(10, 12), "drop": choice([[0.1]])}]),
    }
    for config in collect_configs(make_search(space, 12)):
        assert [int(config["a/b"]), int(config["a"]["b"]), int(config[7][0])] == [0, 2, 4]
        assert config["a"]["empty"] == {}
        assert (type(config[7]), type(config[7][1]), config[7][1][1]) == (list, tuple, "fixed")
        assert type(config["t", 1]) is OrderedDict
        assert 8 <= config["t", 1]["pair"].left <= 9
        assert config["model"] in [{"depth": d} for d in (1, 2)] + [
            {"depth": d, "drop": [0.1]} for d in (10, 11)
        ]


def test_configs_do_not_share_mutable_containers(make_search):
    space = {"x": uniform(0, 1), "net": {"layers": [8]}}
    search = make_search(space)
    search.suggest("a").config["net"]["layers"].append(9)
    assert search.suggest("b").config["net"] == space["net"] == {"layers": [8]}


def test_continues_after_failed_nan_and_unreported_trials(make_search):
    search = make_search(num_samples=25)
    outcomes = [{"error": True}, {"result": {"loss": math.nan}}, {}, {"result": {"loss": "text"}}]
    outcomes += [
        {"result": {"loss": math.inf}},
        {"result": {"loss": 1, "training_iteration": 1}},
    ]
    for index in range(25):
        assert 0 <= search.suggest(str(index)).config["x"] <= 1
        search.on_complete(str(index), **outcomes[index % len(outcomes)])
        search.on_complete(str(index), error=True)


def test_seed_determines_configs(make_search):
    assert collect_configs(make_search(), loss=lambda c: c["x"]) == collect_configs(
        make_search(), loss=lambda c: c["x"]
    )


def test_constraint_holds_without_consuming_samples(make_search):
    configs = collect_configs(
        make_search(constraint=lambda c: c["x"] * 100 > 50 + c["net"]["width"]), loss=lambda c: c["x"]
    )
    assert len(configs) == 15
    assert all(c["x"] * 100 > 50 + c["net"]["width"] for c in configs)


def test_paused_trials_do_not_count_as_concurrent(make_search):
    search = make_search()
    for index in range(15):
        assert search.suggest(str(index)).config
        search.on_pause(str(index))


@pytest.mark.parametrize("constraint", [None, lambda config: config["x"] > 0.4])
def test_replay_continues_without_duplicates(make_search, constraint):
    first = make_search(num_samples=13, constraint=constraint)
    before = run_search(first, lambda config: config["x"])
    second = make_search(num_samples=20, constraint=constraint)
    assert difference(json.loads(json.dumps(first.description)), second.description) == []
    for index, suggestion in enumerate(before):
        second.replay(f"t{index}", suggestion.config, json.loads(json.dumps(suggestion.memo)))
        if index < 12:
            second.on_complete(f"t{index}", {"loss": suggestion.config["x"]})
    second.on_complete("t12", {"loss": 0.0})
    after = run_search(second, first_index=13)
    assert len(after) == 7
    assert len({repr(suggestion.config) for suggestion in before + after}) == 20


def test_description_detects_changed_space(make_search):
    changed = make_search({**SPACE, "x": uniform(0, 2)})
    assert difference(make_search().description, changed.description) == [
        "x: was uniform(0, 1), now uniform(0, 2)"
    ]


@pytest.mark.parametrize("name", [name for name in SEARCHERS if "custom" not in name])
def test_one_instance_serves_concurrent_fits(name):
    searcher = SEARCHERS[name]()
    low = Search({"x": uniform(0, 1)}, searcher, "loss", "min", 4)
    high = Search({"x": uniform(5, 6)}, searcher, "other", "max", 4)
    assert [int(config["x"]) for config in collect_configs(low)] == [0] * 4
    assert [int(config["x"]) for config in collect_configs(high)] == [5] * 4
    copied = pickle.loads(pickle.dumps(searcher))
    assert [
        int(config["x"]) for config in collect_configs(Search({"x": uniform(2, 3)}, copied, "loss", "min"))
    ] == [2]
