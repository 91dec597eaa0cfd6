"""Ranks trials by one score, by the mean over repeats, or by several objectives."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

type Score = float | None


def get_score(result: Mapping[str, Any] | None, metric: str) -> Score:
    """Return the number at the flat key `metric` in `result`, or None if it is missing or NaN."""
    value: Any = result or {}
    for key in [metric] if metric in value else metric.split("/"):
        value = value.get(key) if isinstance(value, Mapping) else None
    try:
        return None if math.isnan(value) else float(value)
    except TypeError:
        return None


def compute_mean(scores: Sequence[Score]) -> float:
    """Return the mean of the scores other than None and NaN, or NaN if there are none."""
    numbers = [score for score in scores if _is_number(score)]
    return sum(numbers) / len(numbers) if numbers else math.nan


def group_means(scores: Sequence[Score], groups: Sequence[int | None]) -> list[Score]:
    """Return, for each trial, the mean score of its group."""
    means = {
        key: compute_mean(list(members.values())) for key, members in _group_scores(scores, groups).items()
    }
    return [means.get(_get_group_key(index, group)) for index, group in enumerate(groups)]


def best_index(scores: Sequence[Score], mode: str, groups: Sequence[int | None] | None = None) -> int | None:
    """Return the index of the best trial; with `groups`, of the trial nearest to the best group mean.

    Only the groups with the most scores are compared, because a mean of fewer repeats has a higher variance.
    """
    if not groups:
        numbers = {index: score for index, score in enumerate(scores) if _is_number(score)}
        return (max if mode == "max" else min)(numbers, key=numbers.__getitem__, default=None)
    sign = 1 if mode == "max" else -1
    candidates = [
        (members, mean)
        for members in _group_scores(scores, groups).values()
        if _is_number(mean := compute_mean(list(members.values())))  # The mean of inf and -inf is NaN.
    ]
    if not candidates:
        return None
    members, mean = max(candidates, key=lambda candidate: (len(candidate[0]), sign * candidate[1]))
    return min(members, key=lambda index: 0 if members[index] == mean else abs(members[index] - mean))


def pareto_front(rows: Sequence[Sequence[Score]], modes: Sequence[str]) -> list[int]:
    """Return the indices of the rows that no other row dominates."""
    signs = [-1 if mode == "max" else 1 for mode in modes]
    sorted_losses = sorted(
        (tuple(sign * (score or 0) for score, sign in zip(row, signs, strict=True)), index)
        for index, row in enumerate(rows)
        if all(map(_is_number, row))
    )
    front: list[tuple[tuple[float, ...], int]] = []
    for losses, index in sorted_losses:  # In this order, only an earlier row can dominate a later one.
        candidates = front[-1:] if len(modes) <= 2 else front
        if not any(
            other != losses and all(map(operator.le, other, losses, strict=True)) for other, _ in candidates
        ):
            front.append((losses, index))
    return sorted(index for _, index in front)


def _is_number(score: Score) -> TypeGuard[float]:
    return score is not None and score == score


def _get_group_key(index: int, group: int | None) -> int:
    return -1 - index if group is None else group


def _group_scores(scores: Sequence[Score], groups: Sequence[int | None]) -> dict[int, dict[int, float]]:
    scores_by_group: dict[int, dict[int, float]] = {}
    for index, (score, group) in enumerate(zip(scores, groups, strict=True)):
        if _is_number(score):
            scores_by_group.setdefault(_get_group_key(index, group), {})[index] = score
    return scores_by_group
