"""Generates one config from a tree. A `Selector` chooses the values; dependencies are resolved on demand."""

from collections.abc import Iterator
from random import Random
from typing import Any

from searchers.spaces.randomness import seed_global_generators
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
from searchers.spaces.values import is_dict, rebuild_container, to_sequence


class EmptyGridError(Exception):
    """A dependent grid has no values for the parameters selected so far."""


class Selector:
    """Selects values at random. A searcher overrides the methods for what it selects differently."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng

    def get_rng(self, variable: Variable) -> Random:
        """Return the generator for `variable`."""
        return self._rng

    def select_number(self, variable: NumberVariable) -> float:
        """Return a member of a numeric domain."""
        return variable.source.draw(self.get_rng(variable))

    def select_option(self, variable: ChoiceVariable) -> int:
        """Return the index of an option of a `choice`."""
        return self.get_rng(variable).randrange(len(variable.options))

    def select_grid_option(self, variable: ChoiceVariable) -> int:
        """Return the index of an option of a `grid_search`."""
        raise ValueError(
            f"{variable.key!r} is a grid_search, which only the default searcher can run. "
            "Use choice(...) there, or omit search_alg."
        )


class Resolution:
    """The state of one config while it is generated. Each variable is selected at most once."""

    def __init__(self, root: Node, selector: Selector) -> None:
        self._root, self._selector = root, selector
        self._selections: dict[Variable, Node] = {}
        self._call_stack: list[Variable] = []

    def select_grids(self, node: Node) -> None:
        """Select the grid point under `node`, drawing only the variables that the grids depend on."""
        if isinstance(node, Branch):
            for child in node.grids:
                self.select_grids(child)
        elif isinstance(node, Variable) and node.has_grid:
            self.select_grids(self.get_selection(node))

    def get_value(self, node: Node) -> Any:
        """Return the value of `node`, with every variable under it selected."""
        while isinstance(node, Variable):
            node = self.get_selection(node)
        if isinstance(node, Constant):
            return node.value
        assert isinstance(node, Branch)
        return rebuild_container(
            node.original, {key: self.get_value(child) for key, child in node.children.items()}
        )

    def get_view(self, node: Node) -> Any:
        """Like `get_value`, but select each member when it is read, so that members can read each other."""
        while isinstance(node, Variable):
            node = self.get_selection(node)
        if isinstance(node, Branch) and (
            is_dict(node.original)
            # A list is a view only while one of its items reads the others.
            or any(child in self._call_stack for child in node.children.values())
        ):
            return ConfigView(self, node)
        return self.get_value(node)

    def get_selection(self, variable: Variable) -> Node:
        """Return the node that replaces `variable` in this config."""
        if variable not in self._selections:
            self._selections[variable] = self._select_node(variable)
        return self._selections[variable]

    def _select_node(self, variable: Variable) -> Node:
        selector = self._selector
        if isinstance(variable, NumberVariable):
            return Constant(selector.select_number(variable))
        if isinstance(variable, ChoiceVariable):
            select_index = selector.select_grid_option if variable.is_grid else selector.select_option
            return variable.get_option_node(select_index(variable))
        assert isinstance(variable, FunctionVariable)
        value = self._call_function(variable)
        if variable.is_grid:
            options = to_sequence(value)
            if isinstance(options, list | tuple | range) and not options:
                raise EmptyGridError
            return ChoiceVariable(variable.source, variable.path, variable.scope, options, is_grid=True)
        node = parse(value, variable.path, variable.scope)
        if node.has_grid:
            raise ValueError(
                f"sample_from for {variable.key!r} returned a grid. "
                "For a grid that depends on other parameters, write grid_search(lambda config: [...])."
            )
        return node

    def _call_function(self, variable: FunctionVariable) -> Any:
        if variable in self._call_stack:
            cycle = [*self._call_stack[self._call_stack.index(variable) :], variable]
            raise ValueError(f"Parameters depend on each other: {' -> '.join(item.key for item in cycle)}.")
        self._call_stack.append(variable)
        try:
            with seed_global_generators(self._selector.get_rng(variable)):
                return _materialize_views(variable.call_function(self.get_view(self._root)))
        except EmptyGridError:
            raise
        except Exception as error:
            if len(self._call_stack) > 1:
                raise
            raise ValueError(
                f"The function for {variable.key!r} failed with {type(error).__name__}: {error}"
            ) from error
        finally:
            self._call_stack.pop()


class ConfigView(dict[Any, Any]):
    """The lazy config that a user's function receives: `config["a"]`, `config.a` or Ray's `spec.config.a`."""

    def __init__(self, resolution: Resolution, branch: Branch) -> None:
        super().__init__(branch.children)
        self._resolution = resolution

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            if key == "config":
                return self
            raise KeyError(f"{key!r} is not among the parameters {list(self)}")
        return self._resolution.get_view(super().__getitem__(key))

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __iter__(self) -> Iterator[Any]:
        # Overriding __iter__ makes dict(view) and **view call __getitem__.
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def get(self, key: Any, default: Any = None) -> Any:
        node = super().get(key)
        return default if node is None else self._resolution.get_view(node)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def copy(self) -> dict[Any, Any]:
        return {key: self._resolution.get_value(node) for key, node in super().items()}


def generate_config(root: Node, selector: Selector) -> Any:
    """Return the config that `selector` selects from the tree `root`."""
    return Resolution(root, selector).get_value(root)


def _materialize_views(value: Any) -> Any:
    """Return `value` with dicts in place of views, which occur when a function returns part of the config."""
    if isinstance(value, ConfigView):
        return value.copy()
    if type(value) is dict:
        return {key: _materialize_views(item) for key, item in value.items()}
    return type(value)(map(_materialize_views, value)) if type(value) in (list, tuple) else value
