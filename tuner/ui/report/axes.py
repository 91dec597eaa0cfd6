"""One parameter's values across trials, and the scale on which they are compared."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint, is_number

NOT_SET = "(not set)"
_MIN_LOG_RATIO = 100  # Positive values that span this factor get a logarithmic scale.
_BOUNDED_DOMAIN = re.compile(r"q?(?:log)?(uniform|randint)\(([-+\d.e]+), ([-+\d.e]+)")


def spans_decades(values: Sequence[float]) -> bool:
    """Return whether `values` are best shown on a logarithmic scale."""
    return bool(values) and min(values) > 0 and max(values) / min(values) >= _MIN_LOG_RATIO


class Axis:
    """Numbers, or else categories. `declaration` is the parameter's spelling in the search space."""

    def __init__(self, name: str, values: Sequence[Any], declaration: str = "") -> None:
        self.name, self.values, self.declaration = name, values, declaration
        self.is_numeric = bool(values) and all(map(is_number, values))
        domain = declaration.removeprefix("q")
        self.is_log = (
            self.is_numeric
            and min(values) > 0
            and not domain.startswith(("uniform", "rand"))
            and (domain.startswith("log") or spans_decades(values))
        )
        keys = [value if is_number(value) else repr(value) for value in values]
        levels = sorted(
            dict(zip(keys, values, strict=True)).items(),
            key=lambda item: (0, item[1]) if is_number(item[1]) else (1, 0),
        )
        self.levels = [value for _, value in levels]
        level_indexes = {key: index for index, (key, _) in enumerate(levels)}
        self.indexes = [level_indexes[key] for key in keys]

    def to_position(self, value: float) -> float:
        """Return the coordinate of a number on this axis."""
        return math.log10(value) if self.is_log else value

    def get_positions(self) -> list[float]:
        """Return the coordinate of each value."""
        return list(map(self.to_position, self.values)) if self.is_numeric else list(self.indexes)

    def get_bounds(self) -> tuple[float, float]:
        """Return the declared range of a numeric parameter, widened to the observed one."""
        lower, upper = self.levels[0], self.levels[-1]
        if match := _BOUNDED_DOMAIN.match(self.declaration):
            excludes_upper = match[1] == "randint" and not self.declaration.startswith("q")
            lower, upper = min(lower, float(match[2])), max(upper, float(match[3]) - excludes_upper)
        return lower, upper


def build_axis(study: Study, name: str, points: Sequence[TrialPoint]) -> Axis:
    """Return the axis of parameter `name` over `points`."""
    return Axis(name, [point.parameters.get(name, NOT_SET) for point in points], study.get_declaration(name))


def build_varying_axes(study: Study, points: Sequence[TrialPoint]) -> list[Axis]:
    """Return the axes of the parameters that differ among `points`."""
    axes = [build_axis(study, name, points) for name in study.parameter_names]
    if varying_axes := [axis for axis in axes if len(axis.levels) > 1]:
        return varying_axes
    raise InsufficientDataError("No parameter differs among the trials that have a score.")


def select_active(points: Sequence[TrialPoint], name: str) -> list[TrialPoint]:
    """Return the points whose config has the parameter `name`, which may be conditional."""
    return [point for point in points if point.parameters.get(name) is not None]
