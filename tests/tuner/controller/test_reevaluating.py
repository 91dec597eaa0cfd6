"""`Tuner.reevaluate_best_configs`."""

import itertools
import random

import pytest

import tuner as tune
from tuner.results.ranking import Objective
from tuner.results.reevaluation import ReevaluatedConfig, Reevaluation
from tuner.schedulers import ASHAScheduler
from tuner.ui.cli.main import main


def train(config):
    """With the search's seed, quality 1 is lucky. Over other seeds, quality 0 is better."""
    noise = -5 * (config["quality"] == 1) if config["seed"] == 0 else random.random() * config["noise"]
    for step in itertools.count(1):
        tune.report({"loss": config["quality"] + noise, "step": step})


def create_tuner(directory, noise):
    return tune.Tuner(
        train,
        param_space={"quality": tune.grid_search([9, 0, 1]), "seed": 0, "noise": noise},
        tune_config=tune.TuneConfig("min", "loss", scheduler=ASHAScheduler(max_t=3), max_concurrent_trials=1),
        run_config=tune.RunConfig("run", directory, resume=True, verbose=0),
    )


def test_reevaluation_ranks_by_mean_is_stored_and_resumes(fit, tmp_path, capsys):
    tuner = create_tuner(tmp_path, 0.01)
    assert tuner.fit().get_best_result().config["quality"] == 1
    first = tuner.reevaluate_best_configs(num_configs=2, num_seeds=2)
    assert first.best_config["quality"] == 0
    outcome = tune.Tuner.restore(tmp_path / "run", train).reevaluate_best_configs(num_configs=2, num_seeds=3)
    assert outcome.configs[0].scores[:2] == first.configs[0].scores and outcome.is_separated
    table = tune.ResultGrid.from_path(tmp_path / "run").reevaluation.get_dataframe()
    assert table[["config/quality", "loss_count", "loss_original"]].values.tolist() == [[0, 3, 0], [1, 3, -4]]
    assert all(table["loss_sem"] > 0) and len(tune.load(tmp_path)) == 3
    repeats = tune.ResultGrid.from_path(outcome.path).get_dataframe()
    assert set(repeats["step"]) == {3} and repeats["config/seed"].nunique() == 3
    assert main(["status", str(tmp_path / "run")]) == main(["status", str(tmp_path / "run"), "--json"]) == 0
    printed = capsys.readouterr().out
    assert "The leader is separated" in printed and '"is_separated": true' in printed
    assert str(outcome).splitlines()[1].endswith(": quality=0")
    assert main(["status", outcome.path]) == 0 and "Best, by" not in capsys.readouterr().out
    tuner.get_results().to_html(tmp_path / "report.html")
    assert "The leader is separated" in (tmp_path / "report.html").read_text()


def test_reevaluation_says_when_the_leader_is_not_separated():
    def create_outcome(gap):
        configs = [
            ReevaluatedConfig("t", {}, {}, 0, [mean + offset for offset in range(-2, 3)], mean, 0.5**0.5)
            for mean in (0, gap)
        ]
        return Reevaluation(Objective("loss", "min"), configs, "")

    # Student's t with 8 degrees of freedom exceeds 2.306 with a probability of 5%.
    assert "is not separated" in str(create_outcome(2.30)) and create_outcome(2.31).is_separated


def test_reevaluation_needs_results_and_two_seeds(fit, tmp_path):
    with pytest.raises(RuntimeError, match="no results yet"):
        create_tuner(tmp_path, 0).reevaluate_best_configs()
    fit(lambda config: 1, name="other", mode="min")
    with pytest.raises(ValueError, match="num_seeds"):
        tune.Tuner.restore(tmp_path / "other", lambda config: 1).reevaluate_best_configs(num_seeds=1)
