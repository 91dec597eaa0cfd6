import json
import math
import pickle
import statistics

import optuna
import pytest
from optuna.trial import TrialState

import searchers
from searchers import FINISHED, Search
from searchers.optuna.optuna_search import OptunaSearch

pytestmark = [
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
    pytest.mark.filterwarnings("ignore:The search ends early"),
]
SPACE = {"x": searchers.uniform(-5, 5), "y": searchers.uniform(-5, 5)}


def compute_loss(config):
    return (config["x"] - 2) ** 2 + (config["y"] + 1) ** 2


def create_search(space, searcher=None, num_samples=10, seed=0, **options):
    return Search(space, searcher or OptunaSearch(), "loss", "min", num_samples, seed, **options)


def run_search(search, loss=lambda config: 1.0, first_index=0):
    suggestions = []
    while (suggestion := search.suggest(trial_id := f"t{first_index + len(suggestions)}")) != FINISHED:
        suggestions.append(suggestion)
        result = {"loss": loss(suggestion.config), "training_iteration": 1}
        search.on_result(trial_id, result)
        search.on_complete(trial_id, result, error=result["loss"] is None)
    return suggestions


def collect_configs(*args):
    return [suggestion.config for suggestion in run_search(*args)]


def replay_trials(search, suggestions, loss):
    for index, suggestion in enumerate(suggestions):
        search.replay(f"t{index}", suggestion.config, json.loads(json.dumps(suggestion.memo)))
        search.on_complete(f"t{index}", {"loss": loss(suggestion.config)})


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_tpe_converges(mode, sign):
    configs = collect_configs(
        Search(SPACE, "optuna", "loss", mode, 60, seed=0), lambda c: sign * compute_loss(c)
    )
    assert statistics.median(map(compute_loss, configs[-20:])) < 3  # Random search gives about 19.


def test_gp_sampler_converges():
    pytest.importorskip("torch")
    searcher = OptunaSearch(sampler=optuna.samplers.GPSampler(seed=0, n_startup_trials=8))
    assert min(map(compute_loss, collect_configs(create_search(SPACE, searcher, 13), compute_loss))) < 0.5


@pytest.mark.parametrize("invalid_loss", [math.nan, None])
def test_tpe_avoids_region_with_nan_or_failures(invalid_loss):
    configs = collect_configs(
        create_search(SPACE, num_samples=80), lambda c: invalid_loss if c["x"] > 2.5 else compute_loss(c)
    )
    assert sum(config["x"] > 2.5 for config in configs[-50:]) < 20


@pytest.mark.parametrize("sampler", [None, "RandomSampler", "NSGAIISampler", "BruteForceSampler"])
def test_finite_space_is_exhausted_without_duplicates(sampler):
    space = {
        "q": searchers.quniform(0.1, 0.4, 0.1),
        "model": searchers.choice(["linear", "linear", {"depth": searchers.qlograndint(2, 6, 2)}, [1]]),
    }
    searcher = OptunaSearch(sampler=sampler and getattr(optuna.samplers, sampler)(seed=0))
    with pytest.warns(UserWarning, match="every config"):
        configs = collect_configs(create_search(space, searcher, 100), lambda config: config["q"])
    assert len(configs) == len(set(map(repr, configs))) == 4 * 5


def test_running_failed_and_replayed_configs_are_not_repeated():
    space = {"n": searchers.randint(0, 6)}
    search = create_search(space)
    earlier = [search.suggest(f"t{index}") for index in range(3)]
    search.on_complete("t0", error=True)
    assert len({suggestion.config["n"] for suggestion in earlier + run_search(search, first_index=3)}) == 6
    restored = create_search(space)
    replay_trials(restored, earlier, lambda config: 1.0)
    assert sorted(x.config["n"] for x in earlier + run_search(restored, first_index=3)) == list(range(6))


def test_constraint_on_finite_space_yields_all_valid_configs():
    search = create_search(
        {"a": searchers.randint(0, 5), "b": searchers.randint(0, 5)},
        num_samples=-1,
        constraint=lambda c: c["a"] < c["b"],
    )
    assert sorted((c["a"], c["b"]) for c in collect_configs(search)) == [
        (a, b) for a in range(5) for b in range(a + 1, 5)
    ]
    with pytest.raises(ValueError, match="constraint"):
        run_search(create_search({"a": searchers.randint(0, 5)}, constraint=lambda config: False))


def test_define_by_run_is_conditional_nested_and_merged():
    def define_space(trial):
        if trial.suggest_categorical("kind", ["sgd", "adam"]) == "sgd":
            trial.suggest_float("opt/momentum", 0, 0.2, step=0.1)
        return {"batch": 32}

    search = create_search({"epochs": 3}, OptunaSearch(define_space, points_to_evaluate=[{"kind": "adam"}]))
    configs = collect_configs(search)
    assert configs[0] == {"epochs": 3, "kind": "adam", "batch": 32}
    assert sorted(round(config["opt"]["momentum"], 9) for config in configs[1:]) == [0, 0.1, 0.2]
    assert search.varied_keys == ["kind", "opt/momentum"]
    with pytest.raises(TypeError, match="trainable"):
        run_search(create_search({}, OptunaSearch(lambda trial: trial.suggest_float("x", 0, 1))))


def test_own_space_accepts_distributions_and_inherits_metric():
    distributions = optuna.distributions
    own_space = {
        "a": distributions.IntDistribution(1, 7, step=3),
        "b": {"c": distributions.CategoricalDistribution([None])},
    }
    assert sorted(
        config["a"] for config in collect_configs(create_search({"k": 1}, OptunaSearch(own_space)))
    ) == [1, 4, 7]


def test_works_outside_fit():
    searcher = OptunaSearch(SPACE, metric="a/b", mode="max")
    config = searcher.suggest("t")
    searcher.on_trial_complete("t", {"a": {"b": 3}})
    assert (searcher.study.best_params, searcher.study.best_value) == (config, 3)


@pytest.mark.parametrize(
    "value",
    [
        searchers.grid_search([1]),
        searchers.randn(),
        searchers.sample_from(lambda: 1),
        searchers.choice([searchers.randn()]),
    ],
)
def test_unsupported_domain_error_names_key(value):
    with pytest.raises(ValueError, match="'net/x'"):
        create_search({"net": {"x": value}})


@pytest.mark.parametrize(
    ("create_invalid", "message"),
    [
        (lambda: Search(SPACE, OptunaSearch()), "mode"),
        (lambda: create_search({"x": 1}), "nothing to search"),
        (lambda: create_search(SPACE, OptunaSearch(metric="loss", mode="max")), "only one of"),
        (lambda: create_search(SPACE, OptunaSearch(points_to_evaluate=[{"x": 9}])), "'x' = 9"),
        (lambda: create_search(SPACE, OptunaSearch(points_to_evaluate=[{"z": 0}])), "'z'"),
        (
            lambda: create_search(SPACE, OptunaSearch(points_to_evaluate=[{"x": 0}], evaluated_rewards=[1])),
            "'y'",
        ),
        (lambda: OptunaSearch(metric=["a", "b"], mode="min"), "mode of its own"),
        (lambda: OptunaSearch(sampler="tpe"), "sampler"),
        (lambda: OptunaSearch(points_to_evaluate={"x": 1}), "list of dicts"),
        (lambda: create_search(SPACE, "hyperopt"), "OptunaSearch"),
        (lambda: create_search(SPACE, OptunaSearch), "Call the class"),
    ],
)
def test_invalid_arguments_raise(create_invalid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_invalid()


def test_points_run_first_and_once_across_restore():
    space = {
        "n": searchers.choice([1, True]),
        "m": searchers.choice([[8, 8], {"depth": searchers.randint(1, 9)}]),
        "x": searchers.uniform(0, 1),
    }
    points = [{"n": True, "m": [8, 8], "x": 0.5}, {"n": 1, "m": {"depth": 4}}]
    suggestions = run_search(create_search(space, OptunaSearch(points_to_evaluate=points), 1))
    restored = create_search(space, OptunaSearch(points_to_evaluate=points), 2)
    replay_trials(restored, suggestions, lambda config: 1.0)
    (second,) = run_search(restored, first_index=1)
    assert repr(suggestions[0].config) == repr(points[0])
    assert repr(second.config) == repr({**points[1], "x": second.config["x"]})


def test_evaluated_points_are_added_without_running():
    searcher = OptunaSearch(points_to_evaluate=[{"n": 0}, {"n": 1}], evaluated_rewards=[0.25, 0.75])
    assert collect_configs(create_search({"n": searchers.randint(0, 3)}, searcher)) == [{"n": 2}]
    assert searcher.study.best_value == 0.25


def test_save_and_restore_transfer_trials(tmp_path):
    saved_searcher, restored_searcher = OptunaSearch(), OptunaSearch()
    before = collect_configs(create_search(SPACE, saved_searcher, 3), compute_loss)
    saved_searcher.save(tmp_path / "state")
    restored_searcher.restore(tmp_path / "state")
    after = collect_configs(create_search(SPACE, restored_searcher, 3), compute_loss)
    assert [trial.params for trial in restored_searcher.study.trials] == before + after
    assert len(set(map(repr, before + after))) == 6


def test_multiple_objectives():
    searcher = OptunaSearch(metric=["loss", "speed"], mode=["min", "max"])
    search = Search({"x": searchers.uniform(0, 1)}, searcher, num_samples=15)
    assert (search.objectives, search.metric, search.mode) == (
        [("loss", "min"), ("speed", "max")],
        "loss",
        "min",
    )
    for index in range(15):
        x = search.suggest(str(index)).config["x"]
        search.on_complete(str(index), {"loss": x, "speed": x if index % 7 else math.nan})
    assert len(searcher.study.best_trials) == 12


@pytest.mark.parametrize("searcher", ["optuna", "random"])
def test_objectives_are_inherited_from_fit(searcher):
    search = Search(SPACE, searcher, ["a", "b"], ["max", "min"])
    assert (search.objectives, search.metric, search.mode) == ([("a", "max"), ("b", "min")], "a", "max")


def test_storage_holds_each_trial_once_and_one_study_per_fit(tmp_path):
    url = f"sqlite:///{tmp_path}/optuna.db"
    space = {**SPACE, "layers": searchers.choice([[8], [8, 8]])}
    search = create_search(space, OptunaSearch(storage=url), 3)
    suggestions = [search.suggest(f"t{index}") for index in range(3)]
    search.on_complete("t0", {"loss": compute_loss(suggestions[0].config)})
    search.on_complete("t1", error=True)
    restored = create_search(space, OptunaSearch(storage=url), 4)
    replay_trials(restored, suggestions, compute_loss)
    suggestions += run_search(restored, compute_loss, first_index=3)
    study = optuna.load_study(study_name=None, storage=url)
    complete = study.get_trials(states=[TrialState.COMPLETE])
    assert {t.user_attrs["trial_id"]: t.value for t in complete} == {
        f"t{i}": compute_loss(suggestions[i].config) for i in range(4)
    }
    assert len(study.trials) == 5
    assert complete[-1].intermediate_values == {1: complete[-1].value}
    assert complete[0].params["layers"] in ("0: [8]", "1: [8, 8]")
    run_search(create_search(space, OptunaSearch(storage=url), 1))
    assert len(optuna.get_all_study_names(url)) == 2


def test_named_study_continues_only_in_same_direction():
    options = {"storage": optuna.storages.InMemoryStorage(), "study_name": "mine"}
    space = {"n": searchers.randint(0, 4)}
    configs = collect_configs(create_search(space, OptunaSearch(**options), 2)) + collect_configs(
        create_search(space, OptunaSearch(**options))
    )
    assert sorted(config["n"] for config in configs) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="study_name"):
        run_search(Search(space, OptunaSearch(**options), "loss", "max"))


@pytest.mark.parametrize("sampler", [None, "TPESampler", "RandomSampler", "NSGAIISampler"])
def test_restored_search_proposes_same_configs_as_uninterrupted_one(sampler):
    def create_seeded_search(sample_count):
        searcher = OptunaSearch(sampler=sampler and getattr(optuna.samplers, sampler)(seed=0))
        return create_search(SPACE, searcher, sample_count)

    suggestions = []
    for sample_count in (1, 12, 21, 24):
        search = create_seeded_search(sample_count)
        replay_trials(search, suggestions, compute_loss)
        suggestions += run_search(search, compute_loss, first_index=len(suggestions))
    assert [x.config for x in suggestions] == collect_configs(create_seeded_search(24), compute_loss)


@pytest.mark.parametrize(
    ("space", "constraint"),
    [
        (SPACE, lambda config: config["x"] < 1),
        ({"x": searchers.randint(-2, 3), "y": searchers.randint(-2, 3)}, None),
        ({"x": searchers.qloguniform(0.1, 5, 0.1), "y": searchers.quniform(-5, 5, 0.1)}, None),
    ],
    ids=["rejected", "repeated", "rounded"],
)
def test_restored_search_accounts_for_discarded_and_rounded_proposals(space, constraint):
    suggestions = []
    for sample_count in (14, 22, 25):
        search = create_search(space, num_samples=sample_count, constraint=constraint)
        replay_trials(search, suggestions, compute_loss)
        suggestions += run_search(search, compute_loss, first_index=len(suggestions))
    uninterrupted = create_search(space, num_samples=25, constraint=constraint)
    assert [x.config for x in suggestions] == collect_configs(uninterrupted, compute_loss)


def test_qmc_continues_sequence_after_restore():
    def create_qmc_search(samples):
        return create_search(SPACE, OptunaSearch(sampler=optuna.samplers.QMCSampler(seed=0)), samples)

    uninterrupted = run_search(create_qmc_search(8), compute_loss)
    restored = create_qmc_search(8)
    replay_trials(restored, uninterrupted[:4], compute_loss)
    assert [x.config for x in run_search(restored, compute_loss, first_index=4)] == [
        x.config for x in uninterrupted[4:]
    ]


def test_cma_es_keeps_generation_after_restore():
    def create_cma_searcher():
        return OptunaSearch(sampler=optuna.samplers.CmaEsSampler(seed=0, popsize=4))

    suggestions = run_search(create_search(SPACE, create_cma_searcher(), 20), compute_loss)
    restored = create_search(SPACE, searcher := create_cma_searcher(), 21)
    replay_trials(restored, suggestions, compute_loss)
    run_search(restored, compute_loss, first_index=20)
    assert searcher.study.trials[-1].system_attrs["cma:generation"] >= 4


def test_optuna_constraints_apply_to_evaluated_and_rerun_trials():
    def define_space(trial):
        trial.set_constraint("small", trial.suggest_float("x", 1, 2))

    options = {"storage": optuna.storages.InMemoryStorage(), "points_to_evaluate": [{"x": 1.5}]}
    searcher = OptunaSearch(define_space, evaluated_rewards=[0], **options)
    search = create_search({}, searcher)
    failed = search.suggest("t0")
    search.on_complete("t0", error=True)
    replay_trials(create_search({}, searcher), [failed], lambda config: 1.0)
    complete = searcher.study.get_trials(states=[TrialState.COMPLETE])
    assert [trial.constraints for trial in complete] == [{"small": 1.5}, {"small": failed.config["x"]}]


@pytest.mark.parametrize("module", ["searchers.hyperopt", "tuner.search.hyperopt"])
def test_unsupported_searcher_error_recommends_optuna(module):
    with pytest.raises(ImportError, match="Use OptunaSearch"):
        exec(f"from {module} import HyperOptSearch; HyperOptSearch()")


def test_restored_searcher_uses_saved_space_and_objective(tmp_path):
    saved_searcher, restored_searcher = OptunaSearch(), OptunaSearch()
    run_search(create_search({**SPACE, "epochs": 3}, saved_searcher, 2), compute_loss)
    with pytest.raises(RuntimeError, match="save_to_dir"):
        restored_searcher.restore_from_dir(tmp_path)
    saved_searcher.save_to_dir(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["searcher-state-default.pkl"]
    restored_searcher.restore_from_dir(tmp_path)
    (config,) = collect_configs(Search(None, restored_searcher), compute_loss)
    assert config.keys() == {"x", "y", "epochs"}
    assert len(restored_searcher.study.trials) == 3


def test_sampler_with_nested_lock_is_pickled_and_reused():
    sampler = optuna.samplers.PartialFixedSampler(
        {"y": 1.0}, optuna.samplers.NSGAIISampler(population_size=3)
    )
    searcher = pickle.loads(pickle.dumps(OptunaSearch(sampler=sampler)))
    for _ in range(2):
        assert [config["y"] for config in collect_configs(create_search(SPACE, searcher, 8))] == [1.0] * 8


@pytest.mark.parametrize("study_name", [None, "shared"])
def test_restore_fails_only_its_own_unrecorded_trials(study_name):
    storage = optuna.storages.InMemoryStorage()

    def start_fit(experiment_id):
        search = create_search(SPACE, OptunaSearch(storage=storage, study_name=study_name))
        search.set_experiment_id(experiment_id)
        return search

    start_fit("other").suggest("foreign")
    start_fit("own").suggest("unrecorded")
    recorded = start_fit("own").suggest("recorded")
    restored = start_fit("own")
    restored.replay("recorded", recorded.config, recorded.memo)
    restored.suggest("new")
    studies = [
        optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)
    ]
    assert len(studies) == (1 if study_name else 2)
    states = {trial.user_attrs["trial_id"]: trial.state.name for study in studies for trial in study.trials}
    assert states == {"foreign": "RUNNING", "unrecorded": "FAIL", "recorded": "RUNNING", "new": "RUNNING"}
