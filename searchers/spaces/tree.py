"""Validates a search space and parses it into a tree, from which configs are generated quickly."""

import annotationlib
import gc
import inspect
import io
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Any, Protocol

from searchers.spaces.values import SCALAR_TYPES, Path, format_path, is_dict, is_grid, to_sequence

# The indices of the options that enclose a variable, outermost first.
type Scope = tuple[int, ...]

# Longer constant containers are shared between configs instead of copied into each.
_MAX_COPIED_LENGTH = 100
# How many references are followed when a constant is checked for a nested search space.
_MAX_INSPECTION_DEPTH = 12
# These refer to the rest of the program, where search spaces legitimately exist.
_UNINSPECTED_TYPES = (
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.FrameType, types.GeneratorType, io.IOBase),
)
_UNINSPECTED_MODULES = frozenset({"logging", "threading"})


class Node:
    """A part of a search space."""

    has_variable = False
    has_grid = False
    # The number of grid points under this node; None if it depends on a draw or a function.
    grid_size: int | None = 1


class Constant(Node):
    """A value that is the same in every config."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Branch(Node):
    """A dict, list or tuple, with `children` by key or index."""

    def __init__(self, original: Any, children: dict[Any, Node]) -> None:
        self.original, self.children = original, children
        # The last grid is selected first, so the first one changes fastest, as on Ray.
        self.grids = [child for child in reversed(children.values()) if child.has_grid]
        self.has_variable = any(child.has_variable for child in children.values())
        self.has_grid = bool(self.grids)
        sizes = [child.grid_size for child in self.grids]
        self.grid_size = None if None in sizes else math.prod(size or 0 for size in sizes)


class Variable(Node):
    """A parameter that is searched. `source` is the domain or grid that the user wrote."""

    has_variable = True
    is_grid = False

    def __init__(self, source: Any, path: Path, scope: Scope) -> None:
        self.source, self.path, self.scope = source, path, scope
        self.key = format_path(path)


class NumberSource(Protocol):
    """What the tree needs of a numeric domain."""

    def draw(self, rng: Random) -> float:
        """Return a random member."""

    def find_member(self, value: Any) -> float | None:
        """Return the member that equals `value` up to rounding errors, or None."""


class NumberVariable(Variable):
    """A numeric domain."""

    source: NumberSource


class ChoiceVariable(Variable):
    """A `choice`, or a `grid_search` over listed values. Options may contain further variables."""

    def __init__(
        self, source: Any, path: Path, scope: Scope, options: Any, labels: Any = None, is_grid: bool = False
    ) -> None:
        super().__init__(source, path, scope)
        self.is_grid = is_grid
        self.options = self._validate_options(options)
        self.labels = None if labels is None else self._validate_labels(to_sequence(labels))
        # The parsed form of each option that is not a scalar.
        self.option_nodes: dict[int, Node] = {}
        if not isinstance(options, range):
            self.option_nodes = {
                index: parse(option, path, (*scope, index))
                for index, option in enumerate(options)
                if type(option) not in SCALAR_TYPES
            }
        self.has_grid = is_grid or any(node.has_grid for node in self.option_nodes.values())
        if self.has_grid:
            sizes = [node.grid_size for node in self.option_nodes.values()]
            is_countable = is_grid and None not in sizes
            self.grid_size = len(options) + sum((size or 0) - 1 for size in sizes) if is_countable else None

    def get_option_node(self, index: int) -> Node:
        """Return the parsed form of the option at `index`."""
        return self.option_nodes.get(index) or Constant(self.options[index])

    def get_subspaces(self) -> dict[int, Node]:
        """Return the options that contain variables, by index."""
        return {index: node for index, node in self.option_nodes.items() if node.has_variable}

    def find_identical_index(self, value: Any) -> int | None:
        """Return, in constant time, the first index of the object `value` or of an equal scalar of its type."""
        if isinstance(self.options, range):
            return self.options.index(value) if type(value) is int and value in self.options else None
        return self._indices_by_identity.get(_get_identity(value))

    @cached_property
    def _indices_by_identity(self) -> dict[Any, int]:
        return {_get_identity(self.options[index]): index for index in reversed(range(len(self.options)))}

    def _validate_options(self, options: Any) -> Sequence[Any]:
        name = "grid_search" if self.is_grid else "choice"
        if not isinstance(options, list | tuple | range):
            raise TypeError(
                f"{name} for {self.key!r} takes a list of values, as in {name}([1, 2]), got {options!r}."
            )
        if not options:
            raise ValueError(f"{name} for {self.key!r} has no values. Give it at least one.")
        return options

    def _validate_labels(self, labels: Any) -> Sequence[str]:
        if not isinstance(labels, list | tuple) or not all(isinstance(label, str) for label in labels):
            raise TypeError(f"labels for {self.key!r} must be a list of strings, got {labels!r}.")
        if len(labels) != len(self.options) or len(set(labels)) < len(labels):
            raise ValueError(
                f"labels for {self.key!r} must be {len(self.options)} distinct strings, one for each value, "
                f"got {labels!r}."
            )
        return labels


class FunctionVariable(Variable):
    """A `sample_from`, or a `grid_search` whose values a function computes."""

    def __init__(
        self, source: Any, path: Path, scope: Scope, function: Callable[..., Any], is_grid: bool = False
    ) -> None:
        super().__init__(source, path, scope)
        self._function, self._takes_config = function, _takes_config(function)
        self.is_grid = self.has_grid = is_grid
        self.grid_size = None if is_grid else 1

    def call_function(self, config: dict[str, Any]) -> Any:
        """Call the user's function, with `config` if it has a parameter for it."""
        return self._function(config) if self._takes_config else self._function()


class VariableSource:
    """The base of `Domain`: what parsing and describing a search space need of a domain."""

    def create_variable(self, path: Path, scope: Scope) -> Variable:
        """Return the node for this domain at `path`."""
        raise NotImplementedError(
            f"{format_path(path)!r} is a {type(self).__name__}, which can't be searched. "
            "Use sample_from(function) for a distribution of your own."
        )

    def format_call(self, format_argument: Callable[[Any], str]) -> str:
        """Return the call that creates this domain, as text."""
        return f"{type(self).__name__}()"


def parse(value: Any, path: Path = (), scope: Scope = (), ancestor_ids: tuple[int, ...] = ()) -> Node:
    """Validate `value`, which is at `path` in the search space, and return its tree."""
    if type(value) in SCALAR_TYPES or id(value) in ancestor_ids:
        return Constant(value)
    if isinstance(value, VariableSource):
        return value.create_variable(path, scope)
    if is_grid(value):
        return _parse_grid(value, path, scope)
    if not (is_dict(value) or isinstance(value, list | tuple)):
        _check_constant(value, path)
        return Constant(value)
    items = value.items() if is_dict(value) else enumerate(value)
    ancestor_ids = (*ancestor_ids, id(value))
    branch = Branch(value, {key: parse(item, (*path, key), scope, ancestor_ids) for key, item in items})
    if branch.has_variable or not path or (type(value) in (dict, list) and len(value) <= _MAX_COPIED_LENGTH):
        return branch
    return Constant(value)


def parse_space(space: Any) -> Node:
    """Validate a whole search space and return its tree."""
    space = normalize_space(space)
    if is_grid(space):
        raise ValueError('A grid needs a key in the search space: {"name": grid_search([...])}.')
    return parse(space)


def normalize_space(space: Any) -> dict[Any, Any]:
    """Return the argument `param_space` as a dict."""
    if space is None:
        return {}
    if isinstance(space, Mapping):
        return dict(space)
    if hasattr(space, "to_dict"):
        return dict(space.to_dict())
    raise TypeError(
        f'The search space must be a dict, such as {{"lr": loguniform(1e-4, 1e-1)}}, got a {type(space).__name__}.'
    )


def iterate_variables(node: Node) -> Iterator[Variable]:
    """Yield the outermost variables under `node`, in the order in which they are written."""
    if isinstance(node, Variable):
        yield node
    elif isinstance(node, Branch):
        for child in node.children.values():
            yield from iterate_variables(child)


def _get_identity(value: Any) -> Any:
    if type(value) not in SCALAR_TYPES:
        return id(value)
    return type(value), value if value == value else "nan"  # The type separates 1 from 1.0 and True.


def _parse_grid(grid: Mapping[Any, Any], path: Path, scope: Scope) -> Variable:
    if extra_keys := [key for key in grid if key not in ("grid_search", "labels")]:
        raise ValueError(
            f"The grid for {format_path(path)!r} shares its dict with {extra_keys}, which would be lost. "
            "Give each of them, and the grid, a key of its own."
        )
    values, labels = grid["grid_search"], grid.get("labels")
    if isinstance(values, VariableSource):
        values = getattr(values, "func", values)  # grid_search(sample_from(function))
    if not callable(values) or hasattr(type(values), "__iter__"):  # An Enum is callable and iterable.
        return ChoiceVariable(grid, path, scope, to_sequence(values), labels, is_grid=True)
    if labels is not None:
        raise ValueError(f"labels for {format_path(path)!r} require a list of values, got a function.")
    return FunctionVariable(grid, path, scope, values, is_grid=True)


def _takes_config(function: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:  # Built-ins such as random.random have no signature.
        return False
    # `lambda n=n: ...` and `np.random.uniform` have defaults that the config must not replace.
    return any(
        (
            parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and (parameter.default is parameter.empty or parameter.name in ("config", "spec"))
        )
        or (parameter.kind == parameter.VAR_POSITIONAL and inspect.isfunction(function))
        for parameter in signature.parameters.values()
    )


def _check_constant(value: Any, path: Path) -> None:
    """Refuse a domain or grid that would reach the trainable unsampled, making every trial the same."""
    if inspect.isfunction(value) and value.__module__ == "searchers.spaces.domains":
        name = value.__name__
        raise TypeError(f"{format_path(path)!r} is the function {name} itself. Call it: {name}(...).")
    if any(
        isinstance(member, VariableSource) or (is_dict(member) and is_grid(member))
        for member in iterate_members(value)
    ):
        raise TypeError(
            f"{format_path(path)!r} has a search space inside a {type(value).__name__}, where it can't be "
            "searched. Search spaces nest in dicts, lists and tuples: build the object in the trainable."
        )


def iterate_members(root: Any) -> Iterator[Any]:
    """Yield the objects that `root` refers to, breadth first, without loading the items of lazy containers."""
    visited_ids, level = {id(root)}, [root]
    for _ in range(_MAX_INSPECTION_DEPTH):
        next_level = []
        for owner in level:
            owner_type = type(owner)
            if issubclass(owner_type, _UNINSPECTED_TYPES) or owner_type.__module__ in _UNINSPECTED_MODULES:
                continue
            if owner_type.__module__ == "numpy" and owner_type.__name__ == "ndarray":
                members = list(owner.flat) if owner.dtype.kind == "O" else []
            else:
                members = gc.get_referents(owner)
            if owner_type.__module__.startswith("omegaconf."):  # Its nodes refer to the enclosing config.
                visited_ids.add(id(getattr(owner, "__dict__", {}).get("_parent")))
            for member in members:
                if type(member) not in SCALAR_TYPES and id(member) not in visited_ids:
                    visited_ids.add(id(member))
                    next_level.append(member)
        yield from next_level
        level = next_level
