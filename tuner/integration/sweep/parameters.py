"""Converts the `parameters` of a sweep file to a search space."""

import functools
import math
from typing import Any

import numpy as np

import searchers
from tuner.integration.sweep.document import Section, to_builtin

_KEYS = (
    "distribution",
    "value",
    "values",
    "probabilities",
    "min",
    "max",
    "q",
    "mu",
    "sigma",
    "a",
    "b",
    "parameters",
)
_UNIFORM = ("uniform", "log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values")
_QUANTIZABLE = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
_DISTRIBUTIONS = tuple(
    dict.fromkeys(
        ["constant", "categorical", "categorical_w_probabilities", "int_uniform", *_UNIFORM, *_QUANTIZABLE]
        + [f"q_{name}" for name in _QUANTIZABLE]
    )
)
_MAX_GRID_RANGE = 100_000


def build_space(parameters: Section, is_grid: bool) -> dict[str, Any]:
    """Return the search space. If `is_grid`, every parameter must have a finite set of values."""
    space = {}
    for name, definition in parameters.items():
        if not isinstance(definition, Section):
            key = "values" if isinstance(definition, list) else "value"
            parameters.raise_error(
                name, f"{name} must be a mapping, such as {name}: {{{key}: {definition!r}}}."
            )
        definition = definition.normalize_keys(_KEYS)
        if "parameters" in definition:
            _check_keys(definition, "nested parameters", "parameters")
            space[str(name)] = build_space(definition.get_value("parameters", dict), is_grid)
            continue
        try:
            space[str(name)] = _build_domain(definition, is_grid)
        except (ValueError, OverflowError) as error:
            parameters.raise_error(name, f"{name}: {error}")
    return space


def _build_domain(definition: Section, is_grid: bool) -> Any:
    distribution = definition.get_keyword("distribution", _DISTRIBUTIONS, None) or _infer_distribution(
        definition
    )
    if distribution == "constant":
        _check_keys(definition, distribution, "value")
        return to_builtin(definition.get("value"))
    if distribution.startswith("categorical"):
        _check_keys(definition, distribution, "values", "probabilities")
        return _build_categorical(definition, is_grid)
    base = distribution.removeprefix("q_")
    is_quantized = base != distribution
    arguments = (
        ("mu", "sigma") if base.endswith("normal") else ("a", "b") if base == "beta" else ("min", "max")
    )
    _check_keys(definition, distribution, *arguments, *["q"] * is_quantized)
    step = definition.get_value("q", float, 1) if is_quantized else None
    if step is not None and not step > 0:
        raise ValueError(f"q must be positive, got {step}.")
    if is_grid and distribution not in ("int_uniform", "q_uniform"):
        raise ValueError(f"method: grid can't enumerate {distribution}. Give values, or use method: random.")
    if base == "beta":
        return _build_sampled(
            "beta", (definition.get_value("a", float, 1), definition.get_value("b", float, 1)), step
        )
    if base.endswith("normal"):
        mean, deviation = definition.get_value("mu", float, 0), definition.get_value("sigma", float, 1)
        if base == "normal" and step is None:
            return searchers.randn(mean, deviation)
        return _build_sampled(base.replace("_", ""), (mean, deviation), step)
    bound_type = int if base == "int_uniform" else float
    lower, upper = definition.get_value("min", bound_type), definition.get_value("max", bound_type)
    if not lower <= upper:
        raise ValueError(f"min must not exceed max, got {lower} and {upper}.")
    if base == "log_uniform":
        lower, upper = math.exp(lower), math.exp(upper)
    elif base == "inv_log_uniform":
        lower, upper = math.exp(-upper), math.exp(-lower)
    return _build_range(lower, upper, 1 if base == "int_uniform" else step, "log" in base, is_grid)


def _infer_distribution(definition: Section) -> str:
    if "value" in definition:
        return "constant"
    if "values" in definition:
        return "categorical"
    if "min" in definition or "max" in definition:
        return (
            "int_uniform" if type(definition.get("min")) is type(definition.get("max")) is int else "uniform"
        )
    raise ValueError("it requires value, values, min and max, distribution, or parameters.")


def _check_keys(definition: Section, kind: str, *valid_keys: str) -> None:
    for key in definition:
        if key != "distribution" and key not in valid_keys:
            definition.raise_error(
                key, f"{key} has no effect on {kind}, whose keys are {', '.join(valid_keys)}."
            )


def _build_categorical(definition: Section, is_grid: bool) -> Any:
    values = to_builtin(definition.get_value("values", list))
    probabilities = definition.get_value("probabilities", list, None)
    if not values:
        raise ValueError("values is empty.")
    if is_grid or probabilities is None:
        return (searchers.grid_search if is_grid else searchers.choice)(values)
    is_valid = len(probabilities) == len(values) and all(
        type(p) in (int, float) and p >= 0 for p in probabilities
    )
    if not is_valid or not math.isclose(sum(probabilities), 1, abs_tol=0.011):
        raise ValueError(
            f"probabilities must have one number for each value and sum to 1, got {probabilities}."
        )
    return searchers.sample_from(functools.partial(draw_weighted_value, values, probabilities))


def _build_range(lower: float, upper: float, step: float | None, is_log: bool, is_grid: bool) -> Any:
    if step is None:
        return (
            lower if lower == upper else (searchers.loguniform if is_log else searchers.uniform)(lower, upper)
        )
    first_index, last_index = round(lower / step), round(upper / step)
    if is_grid:
        if last_index - first_index > _MAX_GRID_RANGE:
            raise ValueError(f"the range has more than {_MAX_GRID_RANGE} values. Use method: random.")
        return searchers.grid_search(
            [_round_to_step(index * step, step) for index in range(first_index, last_index + 1)]
        )
    if is_log and first_index == 0:  # Small draws round to zero, which no logarithmic domain holds.
        return _build_sampled("loguniform", (lower, upper), step)
    lower, upper = _round_to_step(lower, step), _round_to_step(upper, step)
    if lower == upper:
        return lower
    if isinstance(step, int):
        return (searchers.qlograndint if is_log else searchers.qrandint)(int(lower), int(upper), step)
    return (searchers.qloguniform if is_log else searchers.quniform)(lower, upper, step)


def _build_sampled(method: str, arguments: tuple[float, float], step: float | None) -> Any:
    draw = functools.partial(draw_number, method, arguments, step)
    draw()  # Raises ValueError for invalid arguments.
    return searchers.sample_from(draw)


def draw_number(method: str, arguments: tuple[float, float], step: float | None) -> float:
    """Draw from the distribution `method` of `numpy.random`, which the search has seeded."""
    if method == "loguniform":
        value = math.exp(np.random.uniform(*np.log(arguments)))
    else:
        value = float(getattr(np.random, method)(*arguments))
    return value if step is None else _round_to_step(value, step)


def draw_weighted_value(values: list[Any], weights: list[float]) -> Any:
    """Draw one of `values`, with a probability proportional to its weight."""
    return values[np.random.choice(len(values), p=np.divide(weights, sum(weights)))]


def _round_to_step(value: float, step: float) -> float:
    return round(round(value / step) * step, 12)  # 3 * 0.1 would reach the program as 0.30000000000000004.
