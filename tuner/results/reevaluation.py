"""The outcome of training the best configs again over fresh seeds."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.results.ranking import Objective, get_trial_score, is_incomplete, resolve_objective
from tuner.results.tables import create_dataframe, get_labeled_config, summarize_values, to_columns
from tuner.storage.journal import has_journal
from tuner.storage.reading import read_experiment

if TYPE_CHECKING:
    import pandas

SOURCE_TRIALS_TAG = "source_trials"  # Trial i of a reevaluation repeats source trial i modulo their number.
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class ReevaluatedConfig:
    """One config's scores over the seeds. `trial_id` and `original_score` are those of the search."""

    trial_id: str
    config: dict[str, Any]
    labeled_config: dict[str, Any]
    original_score: float | None
    scores: list[float]
    mean: float
    standard_error: float
    varied_keys: tuple[str, ...] = ()  # The parameters that the search varied, other than the seed.


@dataclass(frozen=True)
class Reevaluation:
    """The reevaluated configs, best mean first. `path` is the directory of the experiment that trained them."""

    objective: Objective
    configs: list[ReevaluatedConfig]
    path: str

    @property
    def best_config(self) -> dict[str, Any]:
        """The config with the best mean."""
        if not self.configs or not self.configs[0].scores:
            raise RuntimeError(f"No trial of the reevaluation in {self.path} completed with a score.")
        return self.configs[0].config

    @property
    def is_separated(self) -> bool:
        """Whether Welch's two-sided t-test tells the leader's mean from the runner-up's, at 95% confidence."""
        samples = [entry.scores for entry in self.configs[:2]]
        return len(samples) == 2 and are_means_separated(samples[0], samples[1], self.objective.mode)

    def get_dataframe(self) -> pandas.DataFrame:
        """Return a row for each config: its mean, standard error, count, and score in the search."""
        metric = self.objective.metric
        rows = [
            {
                **{f"config/{key}": value for key, value in entry.labeled_config.items()},
                f"{metric}_mean": entry.mean,
                f"{metric}_sem": entry.standard_error,
                f"{metric}_count": len(entry.scores),
                f"{metric}_original": entry.original_score,
                "trial_id": entry.trial_id,
            }
            for entry in self.configs
        ]
        return create_dataframe(to_columns(rows))

    def serialize(self) -> dict[str, Any]:
        """Return the outcome as plain data, with labels in place of objects."""
        fields = ("trial_id", "original_score", "scores", "mean", "standard_error")
        configs = [
            {"config": entry.labeled_config, **{name: getattr(entry, name) for name in fields}}
            for entry in self.configs
        ]
        return {"metric": self.objective.metric, "is_separated": self.is_separated, "configs": configs}

    def format_verdict(self) -> str:
        """Return one sentence on whether the leader is separated from the runner-up."""
        if len(self.configs) < 2:
            return "There is no runner-up to compare the leader with."
        if self.is_separated:
            return f"The leader is separated from the runner-up at {_CONFIDENCE:.0%} confidence."
        return (
            f"The leader is not separated from the runner-up at {_CONFIDENCE:.0%} confidence. "
            "A larger num_seeds may separate them."
        )

    def __str__(self) -> str:
        lines = [f"Reevaluated {self.objective.metric} (mean ± standard error):"]
        for rank, entry in enumerate(self.configs, 1):
            parameters = ", ".join(
                f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}"
                for key, value in entry.labeled_config.items()
                if any(f"{key}/".startswith(f"{varied_key}/") for varied_key in entry.varied_keys)
            )
            lines.append(
                f"  {rank}. {entry.mean:.4g} ± {entry.standard_error:.2g} over {len(entry.scores)} seeds, "
                f"trial {entry.trial_id}{': ' if parameters else ''}{parameters}"
            )
        return "\n".join([*lines, self.format_verdict()])


def read_reevaluation(state: ExperimentState) -> Reevaluation | None:
    """Read the experiment's latest reevaluation, if it has one."""
    directory = f"{state.path}/{state.reevaluation_directory}"
    if state.reevaluation_directory and has_journal(directory):
        return summarize_reevaluation(state, read_experiment(directory))
    return None


def summarize_reevaluation(source: ExperimentState, reevaluation: ExperimentState) -> Reevaluation:
    """Rank the configs of `source` by their scores in `reevaluation`."""
    objective = resolve_objective(reevaluation.fit)
    trial_ids = reevaluation.fit.tags.get(SOURCE_TRIALS_TAG, [])
    configs = []
    for offset, trial_id in enumerate(trial_ids):
        if not (trial := source.trials_by_id.get(trial_id)):
            continue
        repeats = reevaluation.trials[offset :: len(trial_ids)]
        completed = (t for t in repeats if t.status == Trial.TERMINATED and not is_incomplete(t))
        scores = [score for t in completed if (score := get_trial_score(t, *objective)) is not None]
        mean, deviation, count = summarize_values(scores)
        standard_error = deviation / math.sqrt(count or 1)
        original_score = get_trial_score(trial, *objective)
        labeled_config = get_labeled_config(trial)
        seeded_keys = {
            key
            for repeat in repeats
            for key, value in repeat.config.items()
            if isinstance(value, int) and value != trial.config.get(key)
        }
        varied_keys = tuple(key for key in trial.varied_keys if key not in seeded_keys)
        configs.append(
            ReevaluatedConfig(
                trial_id,
                trial.config,
                labeled_config,
                original_score,
                scores,
                mean,
                standard_error,
                varied_keys,
            )
        )
    # A config that diverged or failed under some seeds ranks below those that did not.
    sign = 1 if objective.mode == "min" else -1
    configs.sort(key=lambda entry: (-len(entry.scores), sign * entry.mean if entry.scores else 0))
    return Reevaluation(objective, configs, reevaluation.path)


def are_means_separated(leader: list[float], runner_up: list[float], mode: str) -> bool:
    """Return whether Welch's two-sided t-test finds the mean of `leader` better, at 95% confidence."""
    if min(len(leader), len(runner_up)) < 2:
        return False
    from scipy.special import stdtrit

    means, deviations, counts = zip(*map(summarize_values, (leader, runner_up)), strict=True)
    gap = (means[0] - means[1]) * (1 if mode == "max" else -1)
    errors = [deviation / math.sqrt(count) for deviation, count in zip(deviations, counts, strict=True)]
    if not (total_error := math.hypot(*errors)):
        return bool(gap > 0)
    shares = [(error / total_error) ** 4 / (count - 1) for error, count in zip(errors, counts, strict=True)]
    return bool(gap > total_error * stdtrit(1 / sum(shares), (1 + _CONFIDENCE) / 2))
