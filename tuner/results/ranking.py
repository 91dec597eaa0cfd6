"""Scores trials and selects the best."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import searchers
from tuner.core.metrics import Metrics, flatten_dict, to_score
from tuner.core.records import FitStarted
from tuner.core.scores import SCOPES
from tuner.core.trial import Trial


class Objective(NamedTuple):
    """What ranks trials. `scope` selects the reports that make up a trial's score."""

    metric: str
    mode: str
    scope: str = "last"


def get_fit_objective(fit: FitStarted) -> Objective | None:
    """Return the fit's own objective, if it has a metric and a mode."""
    return Objective(fit.metric, fit.mode, fit.scope) if fit.metric and fit.mode else None


def resolve_objective(
    fit: FitStarted, metric: str | None = None, mode: str | None = None, scope: str | None = None
) -> Objective:
    """Complete the given values with the fit's. Raises ValueError if one is missing or invalid."""
    metric = metric or fit.metric
    mode = mode or dict(fit.objectives).get(metric or "") or fit.mode
    scope = scope or fit.scope
    if not metric or not mode:
        raise ValueError(
            f"There is no {'mode' if metric else 'metric'} to rank trials by. Pass metric= and mode= "
            "('min' or 'max') here, or set them in TuneConfig."
        )
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {list(SCOPES)}, got {scope!r}.")
    return Objective(metric, mode, scope)


def get_trial_score(
    trial: Trial, metric: str, mode: str, scope: str = "last", finite: bool = True
) -> float | None:
    """Return None for an excluded trial, for NaN and, with `finite`, for an infinity."""
    score = math.nan if trial.is_excluded else trial.get_score(metric, mode, scope, finite)
    return score if math.isfinite(score) or (math.isinf(score) and not finite) else None


def is_incomplete(trial: Trial) -> bool:
    """Return whether the trial failed or timed out, so that its config is not known to be usable."""
    return trial.failure is not None or trial.stop_reason == "trial_timeout"


def get_scores(
    trials: Sequence[Trial], metric: str, mode: str, scope: str = "last", finite: bool = True
) -> list[float | None]:
    """Return each trial's score. Trials that failed or timed out have one only if no other trial does."""
    scores = [get_trial_score(trial, metric, mode, scope, finite) for trial in trials]
    complete_scores = [None if is_incomplete(t) else score for t, score in zip(trials, scores, strict=True)]
    return complete_scores if any(score is not None for score in complete_scores) else scores


def get_repeat_groups(trials: Sequence[Trial]) -> list[int | None] | None:
    """Return each trial's Repeater group, or None if the trials have no groups."""
    groups = [trial.group for trial in trials]
    return groups if any(group is not None for group in groups) else None


def find_best_trial(
    trials: Sequence[Trial], metric: str, mode: str, scope: str = "last", finite: bool = True
) -> Trial | None:
    """Return the best trial. Under a Repeater, it is one of the config with the best mean."""
    scores = get_scores(trials, metric, mode, scope, finite)
    index = searchers.best_index(scores, mode, get_repeat_groups(trials))
    return None if index is None else trials[index]


def rank_configs(trials: Sequence[Trial], objective: Objective) -> list[list[Trial]]:
    """Return the scored trials, best first, in the order of `find_best_trial`. Each list is one config's repeats."""
    groups: dict[object, list[tuple[Trial, float]]] = {}
    for trial, score in zip(trials, get_scores(trials, *objective), strict=True):
        if score is not None:
            key = trial.trial_id if trial.group is None else trial.group
            groups.setdefault(key, []).append((trial, score if objective.mode == "min" else -score))
    ranked = sorted(groups.values(), key=lambda g: (-len(g), sum(loss for _, loss in g) / len(g)))
    return [[trial for trial, _ in group] for group in ranked]


def find_best_position(reports: Sequence[Metrics], metric: str, mode: str) -> int | None:
    """Return the position, from 1, of the first report with the best finite value of `metric`."""
    scores = (to_score(flatten_dict(report).get(metric)) for report in reports)
    index = searchers.best_index([score if math.isfinite(score) else None for score in scores], mode)
    return None if index is None else index + 1
