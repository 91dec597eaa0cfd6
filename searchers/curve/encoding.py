"""Maps configs to points of the unit cube, and points to the features that the model compares."""

import math
import numbers
from random import Random
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from searchers.searcher import Config
from searchers.spaces.description import format_value
from searchers.spaces.domains import Normal, Number
from searchers.spaces.matching import find_assignment
from searchers.spaces.resolution import Selector, generate_config
from searchers.spaces.space import SearchSpace
from searchers.spaces.tree import ChoiceVariable, Node, NumberVariable, Variable, iterate_variables
from searchers.spaces.values import get_value_at, is_dict

type Array = NDArray[np.float64]

# Normal domains are searched between these quantiles.
_MIN_QUANTILE, _MAX_QUANTILE = 0.001, 0.999
# A value outside a domain's bounds keeps its position up to this distance, in units of the domain's width.
_MAX_OVERSHOOT = 1.0
# Two categories are as far apart as 70% of a numeric range.
_ONE_HOT_SCALE = 0.5


class _NumberAxis:
    """A numeric domain. A uniform coordinate gives the domain's own distribution."""

    column_count = 1

    def __init__(self, domain: Number) -> None:
        self._domain = domain
        margin = (domain.q or 0) / 2  # Each member of a domain with steps gets an interval around it.
        self._lower = self._apply_scale(
            max(domain.first - margin, domain.first / 2) if domain.log else domain.first - margin
        )
        self._width = self._apply_scale(domain.last + margin) - self._lower or 1.0

    def encode_value(self, value: Any) -> float:
        domain = self._domain
        if not isinstance(value, numbers.Real) or not math.isfinite(value) or (domain.log and value <= 0):
            return math.nan
        if isinstance(domain, Normal):
            return NormalDist(domain.mean, domain.sd).cdf(float(value))
        coordinate = (self._apply_scale(float(value)) - self._lower) / self._width
        return min(max(coordinate, -_MAX_OVERSHOOT), 1 + _MAX_OVERSHOOT)

    def decode_coordinate(self, coordinate: float) -> float:
        value = float(self._compute_values(np.array(coordinate)))
        return self._domain.round_to_member(value)

    def snap_coordinates(self, coordinates: Array) -> Array:
        domain = self._domain
        if domain.first == domain.last:
            return np.full_like(coordinates, self.encode_value(domain.first))
        if not domain.q:
            return coordinates
        origin = 0 if isinstance(domain, Normal) else domain.first
        steps = np.round((self._compute_values(coordinates) - origin) / domain.q)
        values = np.clip(float(origin) + steps * domain.q, float(domain.first), float(domain.last))
        if isinstance(domain, Normal):
            return np.asarray(special.ndtr((values - domain.mean) / domain.sd))
        return ((np.log(values) if domain.log else values) - self._lower) / self._width

    def compute_features(self, coordinates: Array) -> Array:
        return np.nan_to_num(coordinates, nan=0.5)[:, None]

    def _apply_scale(self, value: float) -> float:
        return math.log(value) if self._domain.log else float(value)

    def _compute_values(self, coordinates: Array) -> Array:
        domain = self._domain
        if isinstance(domain, Normal):
            return np.asarray(
                domain.mean + domain.sd * special.ndtri(coordinates.clip(_MIN_QUANTILE, _MAX_QUANTILE))
            )
        values = self._lower + coordinates * self._width
        return np.exp(values) if domain.log else values


class _ChoiceAxis:
    """A `choice`. Numbers are ordered by size; other options are one-hot encoded."""

    def __init__(self, variable: ChoiceVariable) -> None:
        options = variable.options
        self._is_ordinal = True
        # The indices of the distinct options, in the order of their coordinates.
        self._indices: Any = range(len(options))
        if not isinstance(options, range):
            self._indices = [i for i in self._indices if variable.find_identical_index(options[i]) == i]
            self._is_ordinal = all(
                isinstance(option, numbers.Real) and option == option for option in options
            )
            if self._is_ordinal:
                self._indices.sort(key=options.__getitem__)
        self.member_count = len(self._indices)
        self.column_count = 1 if self._is_ordinal else self.member_count

    def encode_index(self, index: int) -> float:
        return float((self._indices.index(index) + 0.5) / self.member_count)

    def decode_coordinate(self, coordinate: float) -> int:
        return int(self._indices[min(int(coordinate * self.member_count), self.member_count - 1)])

    def snap_coordinates(self, coordinates: Array) -> Array:
        positions = np.minimum(np.floor(coordinates * self.member_count), self.member_count - 1)
        return np.asarray((positions + 0.5) / self.member_count)

    def compute_features(self, coordinates: Array) -> Array:
        if self._is_ordinal:
            return np.nan_to_num(coordinates, nan=0.5)[:, None]
        return np.asarray(
            _ONE_HOT_SCALE
            * (np.floor(coordinates * self.member_count)[:, None] == np.arange(self.member_count))
        )


class SpaceEncoder:
    """A point has one coordinate for each domain, nested ones included. NaN marks an inactive or unknown one.

    A `sample_from` has no coordinate: it is evaluated when a point is decoded.
    """

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._axes: list[_NumberAxis | _ChoiceAxis] = []
        self._dimensions: dict[Variable, int] = {}
        # For each nested dimension: the dimension of its `choice`, and the coordinate that activates it.
        self._conditions: dict[int, tuple[int, float]] = {}
        self.has_functions = False
        # The number of distinct points; infinite if a domain is continuous.
        self.point_count = self._add_axes(space.tree, None)
        self.dimension_count = len(self._axes)
        self.is_categorical = np.array([axis.column_count > 1 for axis in self._axes], dtype=bool)
        # The dimension of each feature column.
        self.column_dimensions = np.repeat(range(len(self._axes)), [axis.column_count for axis in self._axes])

    def encode_config(self, config: Any) -> Array:
        """Return the point of `config`, which may come from another search space."""
        point = np.full(self.dimension_count, math.nan)
        self._encode_node(self._space.tree, config, point)
        return point

    def decode_point(self, point: Array, rng: Random) -> Config:
        """Return the config at `point`."""
        config: Config = generate_config(self._space.tree, _PointSelector(self, point, rng))
        return config

    def snap_points(self, points: Array) -> Array:
        """Return `points` moved to the nearest members of their domains, with NaN in inactive dimensions."""
        points = points.clip(0, 1)
        for dimension, axis in enumerate(self._axes):
            points[:, dimension] = axis.snap_coordinates(points[:, dimension])
        for dimension, (parent, coordinate) in self._conditions.items():  # Parents come first.
            points[points[:, parent] != coordinate, dimension] = math.nan
        return points

    def compute_features(self, points: Array) -> Array:
        """Return one row of features for each point."""
        if not self.is_categorical.any():
            return np.where(np.isnan(points), 0.5, points)
        return np.hstack([axis.compute_features(points[:, i]) for i, axis in enumerate(self._axes)])

    def decode_variable(self, variable: Variable, point: Array) -> Any:
        """Return the number or the option's index at `point`, or None if `variable` has no coordinate."""
        dimension = self._dimensions.get(variable)
        return None if dimension is None else self._axes[dimension].decode_coordinate(point[dimension])

    def _add_axes(self, node: Node, condition: tuple[int, float] | None) -> float:
        """Add the axes under `node`, and return the number of its distinct points."""
        point_count = 1.0
        for variable in iterate_variables(node):
            if variable.is_grid:
                raise ValueError(
                    f"CurveSearch can't run the grid_search for {variable.key!r}. Use choice(...) there, "
                    "or omit search_alg to run the grid."
                )
            if not isinstance(variable, NumberVariable | ChoiceVariable):
                self.has_functions = True
                continue
            dimension = self._dimensions[variable] = len(self._axes)
            if condition:
                self._conditions[dimension] = condition
            if isinstance(variable, NumberVariable):
                assert isinstance(variable.source, Number)
                self._axes.append(_NumberAxis(variable.source))
                point_count *= variable.source.member_count or math.inf
                continue
            self._axes.append(axis := _ChoiceAxis(variable))
            point_count *= axis.member_count + sum(
                self._add_axes(subspace, (dimension, axis.encode_index(index))) - 1
                for index, subspace in variable.get_subspaces().items()
                if variable.find_identical_index(variable.options[index]) == index
            )
        return point_count

    def _encode_node(self, node: Node, value: Any, point: Array, depth: int = 0) -> None:
        for variable in iterate_variables(node):
            if (dimension := self._dimensions.get(variable)) is None:
                continue
            try:
                item = get_value_at(value, variable.path[depth:])
            except LookupError, TypeError:
                continue
            axis = self._axes[dimension]
            if isinstance(axis, _NumberAxis):
                point[dimension] = axis.encode_value(item)
            elif isinstance(variable, ChoiceVariable) and (index := _find_option(variable, item)) is not None:
                point[dimension] = axis.encode_index(index)
                self._encode_node(variable.get_option_node(index), item, point, len(variable.path))


class _PointSelector(Selector):
    """Selects the values at a point. The domains that a `sample_from` returns are drawn at random."""

    def __init__(self, encoder: SpaceEncoder, point: Array, rng: Random) -> None:
        super().__init__(rng)
        self._encoder, self._point = encoder, point

    def select_number(self, variable: NumberVariable) -> float:
        value: float | None = self._encoder.decode_variable(variable, self._point)
        return super().select_number(variable) if value is None else value

    def select_option(self, variable: ChoiceVariable) -> int:
        index: int | None = self._encoder.decode_variable(variable, self._point)
        return super().select_option(variable) if index is None else index


def _find_option(variable: ChoiceVariable, value: Any) -> int | None:
    """Return the index of the option that is most like `value`, or None if none is."""
    if (assignment := find_assignment(variable, value)) and variable in assignment:
        return variable.find_identical_index(variable.options[assignment[variable]])
    if isinstance(variable.options, range):
        return None
    # A stored config has lists in place of tuples, and an option's subspace may have had other bounds.
    text = format_value(value)
    for option in variable.options:
        if format_value(option) == text or _has_same_constants(option, value):
            return variable.find_identical_index(option)
    if isinstance(value, numbers.Real) and all(
        isinstance(option, numbers.Real) for option in variable.options
    ):
        return variable.find_identical_index(min(variable.options, key=lambda option: abs(option - value)))
    return None


def _has_same_constants(option: Any, value: Any) -> bool:
    if not (is_dict(option) and is_dict(value)):
        return False
    names = {key: item for key, item in option.items() if isinstance(item, str)}
    return (
        all(value.get(key) == name for key, name in names.items()) if names else option.keys() == value.keys()
    )
