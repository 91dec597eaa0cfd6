"""The report's answers in words: what won and how surely, what failures share, and what to search next."""

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuner.core.metrics import flatten_dict, to_score
from tuner.results.ranking import find_best_trial
from tuner.results.reevaluation import are_means_separated, read_reevaluation
from tuner.ui.report.axes import build_axis, select_active
from tuner.ui.report.importance import compute_importance
from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint, is_number
from tuner.ui.text import format_assignments, format_cell, format_count

_EDGE_FRACTION = 0.15  # Of a parameter's range.
_MAX_CHANCE = 0.01  # That a trait is shared by coincidence.
_NEGLIGIBLE_SHARE = 0.03
_MIN_EXPLAINED = 0.5


class Winner(NamedTuple):
    """`point` shows the winning config. `notes` say how sure the result is."""

    point: TrialPoint
    criterion: str
    score_text: str
    notes: list[str]


def find_winner(study: Study) -> Winner:
    """Return the best config by the strongest evidence that the study has."""
    points, metric = study.get_comparable_points(), format_cell(study.metric, 80)
    extreme = "highest" if study.mode == "max" else "lowest"
    reevaluation = read_reevaluation(study.states[0]) if len(study.states) == 1 else None
    if reevaluation and reevaluation.objective[:2] == (study.metric, study.mode) and reevaluation.configs:
        leader = reevaluation.configs[0]
        point = next((point for point in study.points if point.trial.trial_id == leader.trial_id), None)
        if point and leader.scores:
            score_text = f"{leader.mean:.6g} ± {leader.standard_error:.2g}"
            return Winner(
                point, f"{extreme} mean {metric} over new seeds", score_text, str(reevaluation).splitlines()
            )
    if groups := study.config_groups:
        best = groups[0]
        notes = [f"Mean ± standard deviation of {format_count(len(best.points), 'trial')}."]
        for runner_up in groups[1:2]:
            samples = [[point.score or 0.0 for point in group.points] for group in (best, runner_up)]
            verdict = (
                "separated"
                if are_means_separated(samples[0], samples[1], study.mode or "min")
                else "not separated"
            )
            notes.append(
                f"It is {verdict} from the runner-up ({runner_up.mean:.6g} ± {runner_up.deviation:.2g}, with "
                f"{format_assignments(runner_up.parameters)}) at 95% confidence."
            )
        return Winner(
            best.points[0], f"{extreme} mean {metric}", f"{best.mean:.6g} ± {best.deviation:.2g}", notes
        )
    if len(winners := find_experiment_winners(study)) > 1:
        scores = [point.score or 0.0 for point in winners]
        return Winner(
            sorted(winners, key=lambda point: point.score or 0.0)[len(winners) // 2],
            f"mean of each experiment's {extreme} {metric}",
            f"{statistics.fmean(scores):.6g} ± {statistics.stdev(scores):.2g}",
            [
                f"The {len(winners)} experiments tried different configs. This is the winner of the median one."
            ],
        )
    return Winner(
        points[0], f"{extreme} {metric}", format_cell(points[0].score), _describe_margin(study, points)
    )


def _describe_margin(study: Study, points: list[TrialPoint]) -> list[str]:
    best, notes = points[0], []
    if len(points) > 1:
        margin = abs((points[1].score or 0.0) - (best.score or 0.0))
        notes.append(
            f"It leads {format_count(len(points) - 1, 'other trial')} by at least {margin:.3g}. "
            "Each ran once, so that may be luck: Tuner.reevaluate_best_configs() tests it over new seeds."
        )
    if best.is_partial:
        notes.append("No trial has finished, so these scores are from different stages of training.")
    api_best = find_best_trial(study.trials, study.metric or "", study.mode or "min", best.state.fit.scope)
    if api_best not in (None, best.trial):
        notes.append(
            f"get_best_result() returns trial {api_best.trial_id}, which has not trained to the end."
        )
    return notes


def find_experiment_winners(study: Study) -> list[TrialPoint]:
    """Return the best point of each experiment that has one."""
    winners = {point.state.path: point for point in reversed(study.get_scored_points())}
    return [winners[state.path] for state in study.states if state.path in winners]


def find_edge(study: Study, name: str) -> str | None:
    """Return "lower" or "upper" if the best trials lie at that end of a numeric parameter's range."""
    points = select_active(study.get_scored_points(), name)
    axis = build_axis(study, name, points)
    if not axis.is_numeric or len(axis.levels) < 3 or len(points) < 6 or name not in study.tuned_names:
        return None
    lower, upper = map(axis.to_position, axis.get_bounds())
    fractions = [(position - lower) / (upper - lower) for position in axis.get_positions()]
    top_fractions = fractions[: min(max(len(points) // 10, 2), 10)]
    for edge, distances in (
        ("lower", top_fractions),
        ("upper", [1 - fraction for fraction in top_fractions]),
    ):
        if max(distances[0], statistics.median_high(distances)) <= _EDGE_FRACTION:
            return edge
    return None


def find_shared_traits(study: Study, failed_points: Sequence[TrialPoint]) -> list[str]:
    """Return conditions such as "batch_size ≥ 512" that hold for all of `failed_points` and few other trials."""
    failed_set = set(failed_points)
    other_points = [point for point in study.points if point not in failed_set and point.trial.num_starts]
    traits = []
    for name in study.parameter_names:
        values = [point.parameters.get(name) for point in failed_points]
        other_values = [point.parameters.get(name) for point in other_points]
        candidates = []
        if len(set(map(repr, values))) == 1:
            if name in failed_points[0].parameters:
                candidates.append(
                    ("=", values[0], sum(repr(value) == repr(values[0]) for value in other_values))
                )
        elif len(numbers := _select_numbers(values)) == len(values):
            other_numbers = _select_numbers(other_values)
            lower, upper = min(numbers), max(numbers)
            candidates.append(("≥", lower, sum(value >= lower for value in other_numbers)))
            candidates.append(("≤", upper, sum(value <= upper for value in other_numbers)))
        for operator, value, other_count in candidates:
            # The chance that as many random trials would all satisfy it.
            chance = math.prod((other_count + k) / (len(other_points) + k) for k in range(1, len(values) + 1))
            is_evident = operator == "=" and len(values) > 1 and not other_count
            if (chance <= _MAX_CHANCE and len(values) > 1) or (is_evident and other_points):
                traits.append((other_count, f"{format_cell(name, 60)} {operator} {format_cell(value)}"))
    return [
        f"{trait} (as do {count} of the {len(other_points)} others)" for count, trait in sorted(traits)[:3]
    ]


def _select_numbers(values: list[Any]) -> list[float]:
    return [value for value in values if is_number(value)]


def suggest_next_steps(study: Study) -> list[str]:
    """Return what the results suggest for the next search."""
    points, suggestions, negligible_names = study.get_comparable_points(), [], []
    with contextlib.suppress(InsufficientDataError):
        if (importance := compute_importance(study)).explained >= _MIN_EXPLAINED:
            negligible_names = [
                name for name, share in importance.shares.items() if share < _NEGLIGIBLE_SHARE
            ]
    for name in study.tuned_names:
        if name not in negligible_names and (edge := find_edge(study, name)):
            suggestions.append(
                f"Extend {format_cell(name, 60)} past its {edge} bound, where the best trials lie. "
                "With resume=True, a wider space keeps the finished trials."
            )
    if negligible_names:
        names = ", ".join(format_cell(name, 60) for name in negligible_names[:10])
        suggestions.append(f"Fix {names} at the winner's values: they had almost no effect in these ranges.")
    curve = [to_score(flatten_dict(report).get(study.metric or "")) for report in points[0].trial.history]
    curve = [score for score in curve if not math.isnan(score)]  # Some reports may lack the metric.
    if len(curve) > 2 and curve.index((max if study.mode == "max" else min)(curve)) == len(curve) - 1:
        suggestions.append("Train longer: the best trial's last report was its best.")
    is_grid = any(study.get_declaration(name).startswith("grid_search") for name in study.tuned_names)
    if (
        len(points) > 5
        and points[0].index >= 0.8 * len(study.points)
        and len(study.states) == 1
        and not is_grid
    ):
        suggestions.append("Run more trials: the best one was among the last fifth.")
    return suggestions


def sum_seconds_by_status(study: Study) -> list[tuple[str, int, float]]:
    """Return each status with its number of trials and their training time, the longest first."""
    counts = Counter(point.status for point in study.points)
    seconds = dict.fromkeys(counts, 0.0)
    for point in study.points:
        if is_number(trial_seconds := point.trial.last_result.get("time_total_s", "")):
            seconds[point.status] += trial_seconds
    return sorted(((status, counts[status], seconds[status]) for status in counts), key=lambda row: -row[2])
