"""The inverse of generating a config: finds the selections in a search space that produce it."""

import contextlib
from random import Random
from typing import Any

from searchers.spaces.description import format_value
from searchers.spaces.resolution import EmptyGridError, Resolution, Selector
from searchers.spaces.tree import (
    Branch,
    ChoiceVariable,
    Constant,
    FunctionVariable,
    Node,
    NumberVariable,
    Variable,
    parse,
)
from searchers.spaces.values import are_equal, is_dict

# The value of each `NumberVariable`, and the option's index for each `ChoiceVariable`.
type Assignment = dict[Variable, Any]


class MismatchError(ValueError):
    """A config is outside the search space. Most are caught, so the message is formatted lazily."""

    def __str__(self) -> str:
        value, node = self.args
        if isinstance(node, Variable):
            return f"The point has {node.key!r} = {value!r}, which is not in {format_value(node.source)}."
        expected = node.original if isinstance(node, Branch) else node.value
        return f"The point has {value!r} where the search space has {format_value(expected)}."


def match_point(root: Node, point: Any) -> Assignment:
    """Return the assignment for `point`, a result of `merge_point`, or raise `MismatchError`.

    The variables that `point` leaves open are not assigned.
    """
    return _Matcher(point, allow_missing_keys=True).match_node(root, point)


def find_assignment(node: Node, value: Any, config: Any = None) -> Assignment | None:
    """Return the assignment under `node` that produces `value`, or None if there is none.

    Unless `node` is the root, dependent grids need the whole `config`. Any value matches a `sample_from`.
    """
    try:
        return _Matcher(value if config is None else config, allow_missing_keys=False).match_node(node, value)
    except MismatchError:
        return None


class _Matcher:
    def __init__(self, config: Any, allow_missing_keys: bool) -> None:
        self._config, self._allow_missing_keys = config, allow_missing_keys

    def match_node(self, node: Node, value: Any) -> Assignment:
        if isinstance(node, Constant):
            if are_equal(node.value, value):
                return {}
        elif isinstance(node, Branch):
            return self._match_branch(node, value)
        elif isinstance(node, Variable) and value is node.source:
            return {}
        elif isinstance(node, NumberVariable):
            if (member := node.source.find_member(value)) is not None:
                return {node: member}
        elif isinstance(node, ChoiceVariable):
            return self._match_choice(node, value)
        elif isinstance(node, FunctionVariable):
            return self._match_dependent_grid(node, value) if node.is_grid else {}
        raise MismatchError(value, node)

    def _match_branch(self, branch: Branch, value: Any) -> Assignment:
        if is_dict(branch.original) and is_dict(value):
            items, allow_missing_keys = value, self._allow_missing_keys
        elif not is_dict(branch.original) and isinstance(value, list | tuple):
            items, allow_missing_keys = dict(enumerate(value)), False
        else:
            raise MismatchError(value, branch)
        if not items.keys() <= branch.children.keys() or (
            len(items) < len(branch.children) and not allow_missing_keys
        ):
            raise MismatchError(value, branch)
        assignment: Assignment = {}
        for key, item in items.items():
            assignment |= self.match_node(branch.children[key], item)
        return assignment

    def _match_choice(self, variable: ChoiceVariable, value: Any) -> Assignment:
        if (index := variable.find_identical_index(value)) is not None:
            return {variable: index}
        for index, node in variable.option_nodes.items():
            with contextlib.suppress(MismatchError):
                return {variable: index, **self.match_node(node, value)}
        # No option has the type of `value`, but 1, 1.0 and numpy.int64(1) are equal.
        for scalar_type in (int, float, bool, str):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                scalar = scalar_type(value)
                if are_equal(scalar, value) and (index := variable.find_identical_index(scalar)) is not None:
                    return {variable: index}
        raise MismatchError(value, variable)

    def _match_dependent_grid(self, variable: FunctionVariable, value: Any) -> Assignment:
        try:
            grid = Resolution(parse(self._config), Selector(Random(0))).get_selection(variable)
        except EmptyGridError, ValueError:  # The function need not accept a config of another search space.
            raise MismatchError(value, variable) from None
        return self.match_node(grid, value)
