"""Learning curves, and the rungs at which trials are compared: 1/27, 1/9, 1/3 and all of the longest training."""

import math
from collections.abc import Iterator

RUNG_COUNT = 4
FINAL_RUNG = RUNG_COUNT - 1
# Each rung is this many times as long as the one below it, and gets this many times fewer trials.
REDUCTION_FACTOR = 3


def find_rung(time: float, max_t: float) -> int:
    """Return the highest rung that a trial has reached at `time`, or -1."""
    return sum(time * REDUCTION_FACTOR**power >= max_t for power in range(RUNG_COUNT)) - 1


class LearningCurve:
    """The losses of one trial by time. Lower is better, and NaN is stored as infinity."""

    def __init__(self, uses_best_loss: bool) -> None:
        self._uses_best_loss = uses_best_loss
        self.times: list[float] = []
        self.losses: list[float] = []

    def append(self, time: float, loss: float) -> None:
        """Add a report."""
        self.times.append(time)
        self.losses.append(math.inf if math.isnan(loss) else loss)

    def compute_loss(self, report_count: int | None = None) -> float:
        """Return the loss that represents the first `report_count` reports; by default, all.

        Unless the best report scores a trial, only the last third counts. Its minimum is less noisy than the
        last loss, and still reveals overfitting.
        """
        stop = len(self.losses) if report_count is None else report_count
        return min(self.losses[0 if self._uses_best_loss else stop * 2 // 3 : stop], default=math.inf)

    def iterate_rung_losses(self, max_t: float) -> Iterator[tuple[int, float]]:
        """Yield each rung at which the curve has a report, with the loss there."""
        last_rung = -1
        for index, time in enumerate(self.times):
            if (rung := find_rung(time, max_t)) > last_rung:
                last_rung = rung
                yield rung, self.compute_loss(index + 1)

    def has_diverged(self) -> bool:
        """Return whether the last three losses are NaN or infinite after a finite one."""
        return len(self.losses) > 3 and self.losses[-4] < math.inf == min(self.losses[-3:])
