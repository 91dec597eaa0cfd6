"""What every logger takes from a report or a config."""

import math
from collections.abc import Mapping
from typing import Any

from tuner.core.configs import describe_config
from tuner.core.metrics import AUTO_METRICS, flatten_dict

_EXCLUDED_KEYS = frozenset([*AUTO_METRICS, "config"]) - {"time_this_iter_s", "time_total_s"}


def get_scalars(report: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers of `report` under flat names, without bookkeeping such as `pid`."""
    metrics = flatten_dict({key: value for key, value in report.items() if key not in _EXCLUDED_KEYS})
    return {key: to_float(value) for key, value in metrics.items() if isinstance(value, (int, float))}


def get_step(report: Mapping[str, Any]) -> int:
    """Return the x coordinate of `report` in a chart."""
    for key in ("timesteps_total", "training_iteration"):
        if isinstance(step := report.get(key), (int, float)) and 0 <= step < 2**63:
            return int(step)
    return 0


def get_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` as plain values under flat names."""
    return flatten_dict(describe_config(config))


def to_float(value: float) -> float:
    """Convert a number, also an integer beyond the range of floats."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
