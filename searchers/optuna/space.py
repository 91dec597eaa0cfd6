"""Converts between a search space's configs and Optuna's parameters."""

import math
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from searchers.optuna.probe import ProbeTrial
from searchers.searcher import Config
from searchers.spaces.description import describe, format_value
from searchers.spaces.domains import Categorical, Float, Integer
from searchers.spaces.matching import Assignment, find_assignment, match_point
from searchers.spaces.merging import merge, merge_point
from searchers.spaces.resolution import Selector, generate_config
from searchers.spaces.space import SearchSpace
from searchers.spaces.tree import (
    ChoiceVariable,
    Node,
    NumberVariable,
    Variable,
    iterate_variables,
    normalize_space,
)
from searchers.spaces.values import (
    SCALAR_TYPES,
    are_equal,
    flatten,
    is_section,
    rebuild_container,
    unflatten,
)

type Params = dict[str, Any]

# A `choice` from a longer range is searched as an integer.
_MAX_CATEGORICAL_RANGE_LENGTH = 1000


class Point(NamedTuple):
    """A config with its Optuna parameters, which are rounded so that equal configs have equal `params`."""

    config: Config
    params: Params


class _Parameter(NamedTuple):
    """A variable as a parameter of Optuna."""

    name: str
    domain: Float | Integer | Categorical
    # For a categorical parameter: the index of the option that each of Optuna's choices represents.
    option_indices: dict[Any, int] | None = None


class OptunaSpace:
    """`param_space` combined with the searcher's own space, which is a dict or a define-by-run function."""

    def __init__(
        self, param_space: Config, own_space: Config | Callable[[Any], Config | None] | None
    ) -> None:
        self._function = own_space if callable(own_space) else None
        own_definition = {} if callable(own_space) else normalize_space(own_space)
        self._space = SearchSpace(_convert_distributions(merge(param_space, own_definition)))
        self._parameters: dict[Variable, _Parameter] = {}
        self._add_parameters(self._space.tree, "", 0)
        self._function_keys: dict[str, None] = {}
        if not self._parameters and self._function is None:
            raise ValueError(
                "OptunaSearch has nothing to search. Put a domain, such as uniform(0, 1), in param_space."
            )

    def suggest_point(self, trial: Any) -> Point:
        """Ask `trial`, an Optuna trial or a `ProbeTrial`, for every parameter."""
        selector = _TrialSelector(trial, self._parameters)
        config = generate_config(self._space.tree, selector)
        if self._function is None:
            return Point(config, selector.params)
        constants = self._function(trial)
        if constants is not None and not isinstance(constants, Mapping):
            raise TypeError(
                f"A define-by-run function must return a dict of constants or None, got {constants!r}. "
                "It only suggests values: the training belongs in the trainable."
            )
        function_params = {name: value for name, value in trial.params.items() if name not in selector.params}
        self._function_keys.update(dict.fromkeys(function_params))
        config = merge(merge(config, unflatten(function_params)), dict(constants or {}))
        return Point(config, {**selector.params, **function_params})

    def convert_point(self, point: Config) -> Params:
        """Return the parameters that make Optuna suggest `point`, which may omit some."""
        tree, definition = self._space.tree, self._space.definition
        if self._function is None:
            return self._convert_assignment(match_point(tree, merge_point(definition, point)))
        declared_values = {key: value for key, value in point.items() if key in definition}
        assignment = match_point(tree, merge(definition, declared_values))
        return {**flatten(point), **self._convert_assignment(assignment)}

    def find_params(self, config: Config) -> Params | None:
        """Return the parameters that produce `config`, or None if it is outside the search space."""
        if self._function is None:
            assignment = find_assignment(self._space.tree, config)
            return None if assignment is None else self._convert_assignment(assignment)
        try:
            point = self.suggest_point(ProbeTrial(self.convert_point(config), Random(0)))
        except ValueError:
            return None
        return point.params if are_equal(point.config, config) else None

    def get_description(self) -> dict[str, str]:
        """Return the text of each parameter, by flat key."""
        description = describe(self._space.definition)
        if self._function is not None:
            description["(define-by-run)"] = format_value(self._function)
        return description

    def get_varied_keys(self) -> list[str]:
        """Return the flat keys of the variables, and of the parameters that the function has suggested."""
        return list(dict.fromkeys([*self._space.get_varied_keys(), *self._function_keys]))

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        """Return the searched values of `config`, by flat key."""
        flat_config = flatten(config) if self._function_keys else {}
        function_values = {key: flat_config[key] for key in self._function_keys if key in flat_config}
        return {**self._space.get_varied_values(config), **function_values}

    def _add_parameters(self, node: Node, prefix: str, depth: int) -> None:
        for variable in iterate_variables(node):
            name = "/".join(filter(None, [prefix, *map(str, variable.path[depth:])]))
            # The key "a/b" may exist next to {"a": {"b": ...}}.
            while any(parameter.name == name for parameter in self._parameters.values()):
                name += "'"
            self._parameters[variable] = _create_parameter(name, variable)
            if isinstance(variable, ChoiceVariable):
                for index, subspace in variable.get_subspaces().items():
                    self._add_parameters(subspace, f"{name}[{index}]", len(variable.path))

    def _convert_assignment(self, assignment: Assignment) -> Params:
        params = {}
        for variable, selection in assignment.items():
            name, _, option_indices = self._parameters[variable]
            if option_indices is not None:
                selection = next(choice for choice, index in option_indices.items() if index == selection)
            elif isinstance(variable, ChoiceVariable):
                selection = variable.options[selection]
            params[name] = selection
        return params


class _TrialSelector(Selector):
    """Selects what an Optuna trial suggests."""

    def __init__(self, trial: Any, parameters: dict[Variable, _Parameter]) -> None:
        self._trial, self._parameters = trial, parameters
        self.params: Params = {}

    def select_number(self, variable: NumberVariable) -> float:
        value: float = self._suggest_value(self._parameters[variable])
        return value

    def select_option(self, variable: ChoiceVariable) -> int:
        parameter = self._parameters[variable]
        value = self._suggest_value(parameter)
        option_indices = parameter.option_indices
        return variable.options.index(value) if option_indices is None else option_indices[value]

    def _suggest_value(self, parameter: _Parameter) -> Any:
        name, domain, trial = parameter.name, parameter.domain, self._trial
        if isinstance(trial, ProbeTrial):
            value = trial.suggest_from_domain(name, domain)
        elif isinstance(domain, Categorical):
            value = trial.suggest_categorical(name, domain.categories)
        elif isinstance(domain, Integer):
            step = 1 if domain.log else domain.q  # Optuna has no steps on a log scale.
            value = trial.suggest_int(name, domain.first, domain.last, step=step, log=domain.log)
        else:
            float_step = None if domain.log else domain.q
            value = trial.suggest_float(name, domain.first, domain.last, step=float_step, log=domain.log)
        self.params[name] = value if isinstance(domain, Categorical) else domain.round_to_member(value)
        return self.params[name]


def _create_parameter(name: str, variable: Variable) -> _Parameter:
    domain = variable.source
    if variable.is_grid:
        raise ValueError(
            f"OptunaSearch can't run the grid_search for {variable.key!r}. Use choice(...) there, "
            "or omit search_alg to run the grid."
        )
    if isinstance(domain, Float | Integer) and math.isfinite(domain.last):
        return _Parameter(name, domain)
    if not isinstance(variable, ChoiceVariable):
        raise ValueError(
            f"OptunaSearch can't search {variable.key!r}: {domain!r}. Use a domain with bounds, compute the "
            "value in the trainable, or define the space by run: OptunaSearch(space=function)."
        )
    options = variable.options
    if isinstance(options, range) and options.step > 0 and len(options) > _MAX_CATEGORICAL_RANGE_LENGTH:
        return _Parameter(name, Integer(options.start, options.stop, options.step))
    distinct_options = {
        index: option
        for index, option in enumerate(options)
        if variable.find_identical_index(option) == index
    }
    option_indices = {
        option: index
        for index, option in distinct_options.items()
        if type(option) in SCALAR_TYPES and option == option
    }
    if len(option_indices) < len(distinct_options):
        # Optuna stores only scalars, and does not distinguish 1 from 1.0 or True.
        option_indices = {
            f"{index}: {format_value(option)[:60]}": index for index, option in distinct_options.items()
        }
    return _Parameter(name, Categorical(list(option_indices)), option_indices)


def _convert_distributions(value: Any) -> Any:
    """Return `value` with domains in place of Optuna's distributions."""
    if is_section(value):
        return rebuild_container(value, {key: _convert_distributions(item) for key, item in value.items()})
    if not isinstance(value, BaseDistribution):
        return value
    if isinstance(value, FloatDistribution):
        return Float(value.low, value.high, value.step, value.log)
    if isinstance(value, IntDistribution):
        return Integer(value.low, value.high + 1, value.step, value.log)
    assert isinstance(value, CategoricalDistribution)
    return Categorical(value.choices)
