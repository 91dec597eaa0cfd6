"""A parsed search space, with the queries that every searcher needs."""

from functools import cached_property
from typing import Any

from searchers.spaces.matching import find_assignment
from searchers.spaces.tree import ChoiceVariable, Node, iterate_variables, normalize_space, parse_space
from searchers.spaces.values import get_value_at


class SearchSpace:
    """`definition` is the dict that the user wrote, `tree` its parsed form, `variables` its outermost variables."""

    def __init__(self, definition: Any) -> None:
        self.definition = normalize_space(definition)
        self.tree = parse_space(self.definition)
        self.variables = list(iterate_variables(self.tree))

    def get_varied_keys(self) -> list[str]:
        """Return the flat keys of the outermost variables."""
        return list(dict.fromkeys(variable.key for variable in self.variables))

    def get_varied_values(self, config: Any) -> dict[str, Any]:
        """Return the values of the outermost variables in `config`, by flat key."""
        try:
            return {variable.key: get_value_at(config, variable.path) for variable in self.variables}
        except LookupError, TypeError:  # One of `points_to_evaluate` replaced a section with another type.
            return {str(variable.path[0]): config[variable.path[0]] for variable in self.variables}

    def contains_variables(self, config: Any) -> bool:
        """Return whether each variable can produce its value in `config`. Other keys are ignored."""
        try:
            return all(
                find_assignment(variable, get_value_at(config, variable.path), config) is not None
                for variable in self.variables
            )
        except LookupError, TypeError:
            return False

    def get_labels(self, config: Any) -> dict[str, str]:
        """Return the `labels=` of the values in `config`, by flat key."""
        labels: dict[str, str] = {}
        for variable in self._labelled_variables:
            try:
                assignment = find_assignment(variable, get_value_at(config, variable.path), config) or {}
            except LookupError, TypeError:
                continue
            for selected, index in assignment.items():
                if isinstance(selected, ChoiceVariable) and selected.labels:
                    labels.setdefault(selected.key, selected.labels[index])
        return labels

    @cached_property
    def _labelled_variables(self) -> list[Any]:
        return [variable for variable in self.variables if _has_labels(variable)]


def _has_labels(node: Node) -> bool:
    return any(
        isinstance(variable, ChoiceVariable)
        and (variable.labels is not None or any(map(_has_labels, variable.get_subspaces().values())))
        for variable in iterate_variables(node)
    )
