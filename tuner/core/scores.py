"""The score of a trial under each `scope`."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from tuner.core.metrics import to_score

# The number of last values that each scope uses. None means all.
SCOPES = {"last": 1, "all": None, "avg": None, "last-5-avg": 5, "last-10-avg": 10}


def compute_score(
    reports: Sequence[Mapping[str, Any]], metric: str, mode: str, scope: str = "last", finite: bool = True
) -> float:
    """Return the score of flattened `reports`, or NaN if there is none.

    Reports that lack `metric`, or have None for it, are skipped. The scope "all" selects the best value,
    which with `finite` is never an infinity.
    """
    present = (value for report in reversed(reports) if (value := report.get(metric)) is not None)
    values = list(map(to_score, islice(present, SCOPES[scope])))
    if scope != "all":
        return sum(reversed(values)) / len(values) if values else math.nan
    candidates = [value for value in values if math.isfinite(value) or (math.isinf(value) and not finite)]
    return (max if mode == "max" else min)(candidates, default=math.nan)
