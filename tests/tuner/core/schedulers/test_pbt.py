from random import Random

import pytest

import tuner as tune
from tuner.core import events, records
from tuner.core.schedulers.mutations import ConfigMutator
from tuner.schedulers import PopulationBasedTraining


def create_pbt(**options):
    options = {"custom_explore_fn": lambda config: config, "log_config": False, **options}
    return PopulationBasedTraining("training_iteration", perturbation_interval=2, **options)


def list_clones(simulation):
    index = {trial.trial_id: trial.index for trial in simulation.state.trials}
    return [(index[r.trial], index[r.source]) for r in simulation.journal if isinstance(r, records.Cloned)]


@pytest.mark.parametrize("synch", [False, True])
@pytest.mark.parametrize("worker_count", [1, 2, 4])
@pytest.mark.parametrize("qualities", [[1, 2, 3, 4], [4, 3, 2, 1]])
def test_population_converges_to_best_config(simulate, synch, worker_count, qualities):
    simulation = simulate(create_pbt(synch=synch), qualities, lambda q, step: q + step / 100, step_count=15)
    assert [trial.config["q"] for trial in simulation.run_to_end(worker_count)] == [4] * 4


def test_first_time_shared_trial_is_replaced_despite_rising_scores(simulate):
    simulation = simulate(create_pbt(), [1, 2, 3, 4], lambda q, step: q + 10 * step, max_concurrent_trials=1)
    assert simulation.run_to_end()[0].config["q"] > 1


def test_synch_replaces_the_bottom_quantile_after_the_burn_in(simulate):
    simulation = simulate(create_pbt(synch=True, burn_in_period=8), [5, 1, 6, 7, 8, 2, 3, 4])
    simulation.run_to_end()
    assert [trial for trial, _ in list_clones(simulation)] == [1, 5]
    assert {source for _, source in list_clones(simulation)} <= {3, 4}


def test_population_with_enough_workers_never_pauses(simulate):
    simulation = simulate(create_pbt(), [1, 2, 3], step_count=20)
    while not all(task.has_started for task in simulation.tasks.values()):
        simulation.step_task(list(simulation.tasks)[-1])
    simulation.run_to_end(worker_count=3)
    assert list_clones(simulation)
    assert not any(isinstance(r, records.Ended) and r.status == "PAUSED" for r in simulation.journal)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_restore_applies_a_clone_that_the_fit_did_not_record(simulate, is_aborted):
    simulation = simulate(create_pbt(), [2, 1], step_count=20)
    for index in (0, 1, 0, 0, 1):
        simulation.step_task(simulation.state.trials[index])
    simulation.delays_policy = True
    simulation.step_task(simulation.state.trials[1])
    simulation.send_event(
        records.Prioritized(simulation.now, 1)
    )  # So that the report is not the last record.
    if is_aborted:
        simulation.send_event(events.HaltRequested(simulation.now, "aborted"))
        for trial in list(simulation.tasks):
            simulation.end_task(trial, events.TaskOutcome.KILLED)
    assert not list_clones(simulation)
    for _ in range(2):  # The second restore finds the clone recorded.
        simulation.restore_fit()
        source, clone = simulation.state.trials
        assert list_clones(simulation) == [(1, 0)]
        assert (clone.status, clone.config, clone.checkpoint) == ("PENDING", {"q": 2}, source.checkpoint)


def test_trainable_without_checkpoints_gets_warning(simulate):
    with pytest.warns(UserWarning, match="saved none"):
        simulate(create_pbt(), [1, 2], checkpoint_interval=0).run_to_end()


def test_missing_keys_are_filled_and_given_ones_kept(simulate):
    mutations = {"q": [7], "opt": {"lr": tune.uniform(0, 1), "b": lambda: 3}}
    trials = simulate(create_pbt(hyperparam_mutations=mutations), [1, 2], step_count=1).run_to_end()
    assert [(trial.config["q"], trial.config["opt"]["b"]) for trial in trials] == [(1, 3), (2, 3)]
    assert trials[0].config["opt"]["lr"] != trials[1].config["opt"]["lr"]


@pytest.mark.parametrize("options", [{"search_alg": tune.search.OptunaSearch()}, {"num_samples": -1}])
def test_adaptive_searcher_and_unlimited_population_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        create_pbt().set_search_properties("score", "max", **options)


@pytest.mark.parametrize(
    ("mutation", "value", "expected"),
    [
        ([1, 2, 4, 8], 2, {1, 4}),
        ((1, 2, 4, 8), 8, {4, 8}),
        (["a", "b"], "z", {"a", "b"}),
        (tune.choice([16, 32, 64]), 32, {16, 64}),
        (tune.uniform(0, 1), 1.0, {0.8, 1.0}),
        (tune.randint(1, 12), 10, {8, 11}),
        (tune.quniform(0, 10, 0.5), 3.0, {2.5, 3.5}),
        (lambda: 0, 13, {10, 16}),
        (lambda: "relu", "tanh", {"relu"}),
    ],
)
def test_perturbation_selects_neighbor_or_scales_within_domain(mutation, value, expected):
    mutations, config = ConfigMutator({"net": {"x": mutation}}, 0, (1.2, 0.8), None), {"net": {"x": value}}
    actual = {repr(mutations.mutate_config(config, Random(seed))["net"]["x"]) for seed in range(30)}
    assert actual == set(map(repr, expected))
    assert config == {"net": {"x": value}}


def test_resample_probability_applies_before_custom_function():
    mutations = ConfigMutator({"x": lambda: 100.0}, 0.25, (1,), lambda config: {"x": config["x"] + 1})
    actual = [mutations.mutate_config({"x": 1.0}, Random(seed))["x"] for seed in range(400)]
    assert set(actual) == {2, 101}
    assert actual.count(101) == pytest.approx(100, abs=30)


@pytest.mark.parametrize(
    "mutations", [{"opt/lr": [2], "steps/0/p": [2]}, {"opt": {"lr": [2]}, "steps": {0: {"p": [2]}}}]
)
def test_nested_mutation_preserves_config_structure(mutations):
    config = {"opt": {"lr": 1}, "steps": ({"p": 1}, "last")}
    mutator = ConfigMutator(mutations, 1, (1,), None)
    mutator.fill_config(config, Random(0))
    assert mutator.mutate_config(config, Random(0)) == {"opt": {"lr": 2}, "steps": ({"p": 2}, "last")}
    assert config == {"opt": {"lr": 1}, "steps": ({"p": 1}, "last")}


def test_mutation_that_would_change_config_structure_is_refused():
    with pytest.raises(TypeError, match="'steps/0'"):
        ConfigMutator({"steps": ({"p": tune.uniform(0, 1)},)}, 1, (1,), None)
    with pytest.raises(ValueError, match="'lr' below 'opt'"):
        ConfigMutator({"opt/lr": [1]}, 1, (1,), None).fill_config({"opt": "adam"}, Random(0))
