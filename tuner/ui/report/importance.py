"""Parameter importance: the total effect of each parameter in a random forest that predicts a trial's rank.

Ranks make it robust to diverged scores, and let pruned trials count as worse than finished ones. The total
effect is the variance that remains when every other parameter is fixed, so it includes interactions.
"""

import functools
from typing import NamedTuple

from tuner.ui.report.study import InsufficientDataError, Study

MIN_TRIALS = 6
_MAX_TRIALS = 1000


class Importance(NamedTuple):
    """`shares` sum to 1, largest first. `explained` is the forest's R² on trials that a tree has not seen."""

    shares: dict[str, float]
    explained: float


@functools.lru_cache(1)
def compute_importance(study: Study) -> Importance:
    """Return the importance of each parameter that varies."""
    points = study.get_scored_points()
    points = points[:: -(-len(points) // _MAX_TRIALS)]
    if len(points) < MIN_TRIALS:
        raise InsufficientDataError(f"This requires at least {MIN_TRIALS} trials with a score.")
    from tuner.ui.report.forest import compute_total_effects  # It imports numpy, which takes 0.1 s.

    shares, explained = compute_total_effects(study, points)
    return Importance(dict(sorted(shares.items(), key=lambda item: -item[1])), explained)
