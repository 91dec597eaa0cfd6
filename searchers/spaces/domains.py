"""The domains that parameters are drawn from, and the functions that create them."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from random import Random
from typing import Any

from searchers.spaces import samplers
from searchers.spaces.description import format_value
from searchers.spaces.randomness import create_rng
from searchers.spaces.resolution import Resolution, Selector
from searchers.spaces.tree import (
    ChoiceVariable,
    FunctionVariable,
    NumberVariable,
    Scope,
    Variable,
    VariableSource,
    parse,
)
from searchers.spaces.values import Path, to_sequence


class Domain(VariableSource):
    """The values that a parameter can take, with their distribution."""

    @property
    def sampler(self) -> samplers.Sampler:
        """The distribution, as Ray describes it."""
        return samplers.BaseSampler()

    def get_sampler(self) -> samplers.Sampler:
        """Return `sampler`."""
        return self.sampler

    def sample(self, config: dict[str, Any] | None = None, size: int = 1, random_state: Any = None) -> Any:
        """Return one value, or a list of `size` values. A `sample_from` function receives `config`."""
        selector = Selector(create_rng(random_state))
        root = parse({} if isinstance(self, Number) else config or {})
        variable = self.create_variable(("sample()",), ())
        values = [Resolution(root, selector).get_value(variable) for _ in range(size)]
        return values[0] if size == 1 else values

    def cast(self, value: Any) -> Any:
        """Convert `value` to the type of this domain's members."""
        return value

    def is_valid(self, value: Any) -> bool:
        """Return whether `value` is within this domain's bounds or among its categories."""
        return True

    def is_grid(self) -> bool:
        """Return False: `grid_search` returns a dict, not a domain."""
        return False

    def is_function(self) -> bool:
        """Return whether this is a `sample_from`."""
        return isinstance(self, Function)

    def __repr__(self) -> str:
        return format_value(self)


class Number(Domain):
    """Numbers from `first` to `last`, both included, in steps of `q` if it is set."""

    first: float
    last: float
    q: float | None = None
    log = False
    spelling: str  # The call that created the domain.

    @property
    def sampler(self) -> samplers.Sampler:
        """The distribution, as Ray describes it."""
        sampler = self._get_continuous_sampler()
        has_step = self.spelling.startswith("q") or self.q not in (None, 1)
        return samplers.Quantized(sampler, self.q) if self.q and has_step else sampler

    @property
    def member_count(self) -> int | None:
        """The number of members, or None if it is infinite."""
        if self.first == self.last:
            return 1
        if self.q is None or math.isinf(self.last):
            return None
        return round((self.last - self.first) / self.q) + 1

    def draw(self, rng: Random) -> float:
        """Return a random member."""
        raise NotImplementedError

    def round_to_member(self, value: float) -> float:
        """Return the member that is closest to `value`."""
        raise NotImplementedError

    def get_member(self, index: int) -> float:
        """Return the member at `index`, in a domain with a `member_count`."""
        return self.round_to_member(self.first + index * (self.q or 0))

    def find_member(self, value: Any) -> float | None:
        """Return the member that equals `value` up to rounding errors, or None."""
        if not self.is_valid(value) or math.isinf(value):
            return None
        member = self.round_to_member(value)
        return member if abs(member - value) <= 1e-9 * abs(value) else None

    def is_valid(self, value: Any) -> bool:
        """Return whether `value` is a number within the bounds."""
        return isinstance(value, numbers.Real) and self.first <= float(value) <= self.last

    def create_variable(self, path: Path, scope: Scope) -> Variable:
        """Return the node for this domain at `path`."""
        return NumberVariable(self, path, scope)

    def format_call(self, format_argument: Callable[[Any], str]) -> str:
        """Return the call that creates this domain, as text."""
        return self.spelling

    def _get_continuous_sampler(self) -> samplers.Sampler:
        return samplers.LogUniform() if self.log else samplers.Uniform()


class Float(Number):
    """Floats from `lower` to `upper`, optionally in steps of `q` or on a log scale."""

    def __init__(
        self, lower: float, upper: float, q: float | None = None, log: bool = False, spelling: str = ""
    ) -> None:
        self.lower = self.first = float(lower)
        self.upper = self.last = float(upper)
        self.q, self.log = q, log
        self.spelling = spelling or f"Float({lower}, {upper}, q={q}, log={log})"
        self._digits = max(_count_decimals(q), _count_decimals(lower)) if q else 0

    def draw(self, rng: Random) -> float:
        """Return a random member."""
        if self.log:
            return self.round_to_member(math.exp(rng.uniform(math.log(self.first), math.log(self.last))))
        if self.q:
            return self.get_member(rng.randrange(self.member_count or 1))
        return self.round_to_member(rng.uniform(self.first, self.last))

    def round_to_member(self, value: float) -> float:
        """Return the member that is closest to `value`."""
        if self.q:
            # The outer rounding turns 0.30000000000000004 into 0.3.
            value = round(self.first + round((value - self.first) / self.q) * self.q, self._digits)
        return min(max(float(value), self.first), self.last)

    def cast(self, value: Any) -> float:
        """Convert `value` to a float."""
        return float(value)


class Integer(Number):
    """The integers of `range(lower, upper, q)`, optionally on a log scale."""

    first: int
    last: int
    q: int

    def __init__(self, lower: int, upper: int, q: int = 1, log: bool = False, spelling: str = "") -> None:
        self.lower, self.upper, self.q, self.log = lower, upper, q, log
        self.first, self.last = lower, range(lower, upper, q)[-1]
        self.spelling = spelling or f"Integer({lower}, {upper}, q={q}, log={log})"

    def draw(self, rng: Random) -> int:
        """Return a random member."""
        if not self.log:
            return rng.randrange(self.first, self.last + 1, self.q)
        value = math.exp(rng.uniform(math.log(self.first), math.log(self.last + self.q)))
        return self.round_to_member(value - (value - self.first) % self.q)

    def round_to_member(self, value: float) -> int:
        """Return the member that is closest to `value`."""
        step_count = int((2 * (value - self.first) + self.q) // (2 * self.q))
        return min(max(self.first + step_count * self.q, self.first), self.last)

    def cast(self, value: Any) -> int:
        """Convert `value` to an integer."""
        return int(value)


class Normal(Float):
    """Normally distributed floats, optionally rounded to multiples of `q`. A `Float`, as on Ray."""

    first = lower = -math.inf
    last = upper = math.inf

    def __init__(self, mean: float, sd: float, q: float | None, spelling: str) -> None:
        self.mean, self.sd, self.q, self.spelling = mean, sd, q, spelling

    def draw(self, rng: Random) -> float:
        """Return a random member."""
        return self.round_to_member(rng.normalvariate(self.mean, self.sd))

    def round_to_member(self, value: float) -> float:
        """Return the member that is closest to `value`."""
        return float(round(round(value / self.q) * self.q, _count_decimals(self.q)) if self.q else value)

    def _get_continuous_sampler(self) -> samplers.Sampler:
        return samplers.Normal(self.mean, self.sd)


class Categorical(Domain):
    """One of `categories`, each with the same probability. `labels` name them in tables."""

    labels: Sequence[str] | None = None

    def __init__(self, categories: Iterable[Any], labels: Iterable[str] | None = None) -> None:
        self.categories: Sequence[Any] = to_sequence(categories)
        self.labels = _validate_label_order(categories, labels)

    @property
    def sampler(self) -> samplers.Sampler:
        """The distribution, as Ray describes it."""
        return samplers.Uniform()

    def is_valid(self, value: Any) -> bool:
        """Return whether `value` is one of the categories."""
        return value in self.categories

    def create_variable(self, path: Path, scope: Scope) -> Variable:
        """Return the node for this domain at `path`."""
        return ChoiceVariable(self, path, scope, self.categories, self.labels)

    def format_call(self, format_argument: Callable[[Any], str]) -> str:
        """Return the call that creates this domain, as text."""
        return f"choice({format_argument(self.categories)})"


class Function(Domain):
    """The return value of `func`, which receives the other parameters if it takes an argument."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"sample_from takes a function, such as lambda config: ..., got {func!r}.")
        self.func = func

    def create_variable(self, path: Path, scope: Scope) -> Variable:
        """Return the node for this domain at `path`."""
        return FunctionVariable(self, path, scope, self.func)

    def format_call(self, format_argument: Callable[[Any], str]) -> str:
        """Return the call that creates this domain, as text."""
        return f"sample_from({format_argument(self.func)})"


def uniform(lower: float, upper: float) -> Float:
    """A float from `lower` up to `upper`."""
    return _create_float("uniform", lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """A multiple of `q` from `lower` to `upper`, both included."""
    return _create_float("quniform", lower, upper, q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """A float whose logarithm is uniform. Every `base` gives the same distribution."""
    return _create_float("loguniform", lower, upper)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    """`loguniform`, rounded to a multiple of `q`, both bounds included."""
    return _create_float("qloguniform", lower, upper, q)


def randint(lower: int, upper: int) -> Integer:
    """An integer from `lower` up to, but not including, `upper`."""
    return _create_integer("randint", lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """A multiple of `q` from `lower` to `upper`, both included."""
    return _create_integer("qrandint", lower, upper, q)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    """An integer on a log scale from `lower` up to, but not including, `upper`."""
    return _create_integer("lograndint", lower, upper)


def qlograndint(lower: int, upper: int, q: int = 1, base: float = 10) -> Integer:
    """A multiple of `q` on a log scale from `lower` to `upper`, both included."""
    return _create_integer("qlograndint", lower, upper, q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """A float from a normal distribution."""
    return _create_normal("randn", mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """`randn`, rounded to a multiple of `q`."""
    return _create_normal("qrandn", mean, sd, q)


def choice(categories: Iterable[Any], labels: Iterable[str] | None = None) -> Categorical:
    """One of `categories`, which may be any objects or search spaces. `labels` name them in tables."""
    return Categorical(categories, labels)


def sample_from(func: Callable[..., Any]) -> Function:
    """The return value of `func(config)` or `func()`. `config` holds the trial's other parameters."""
    return Function(func)


def grid_search(
    values: Iterable[Any] | Callable[..., Iterable[Any]], labels: Iterable[str] | None = None
) -> dict[str, Any]:
    """Each of `values`, or of the list that `values(config)` returns. `labels` name the values in tables."""
    grid = {"grid_search": to_sequence(values)}
    return grid if labels is None else {**grid, "labels": _validate_label_order(values, labels)}


def _validate_label_order(values: Any, labels: Iterable[str] | None) -> Any:
    """Return `labels` as a sequence. The parser validates the rest, because it knows the parameter's key."""
    if labels is not None and any(isinstance(argument, set | frozenset) for argument in (values, labels)):
        raise TypeError("labels are matched with values by position, so neither can be a set. Pass lists.")
    return to_sequence(labels)


def _count_decimals(number: float) -> int:
    return -int(Decimal(repr(float(number))).as_tuple().exponent)


def _validate_arguments(name: str, first: Any, second: Any, *q: Any) -> str:
    """Validate the arguments of the domain function `name`, and return the call as text."""
    arguments = (first, second, *q)
    for argument in arguments:
        if not isinstance(argument, numbers.Real):
            call = f"{name}({', '.join(map(repr, arguments))})"
            raise TypeError(f"{call} takes numbers, but {argument!r} is a {type(argument).__name__}.")
    call = f"{name}({', '.join(f'{float(argument):.15g}' for argument in arguments)})"
    if not all(map(math.isfinite, arguments)):
        raise ValueError(f"{call} requires finite numbers.")
    if q and q[0] <= 0:
        raise ValueError(f"{call} requires a step q above 0.")
    if "log" in name and first <= 0:
        raise ValueError(f"{call} is on a log scale, so lower must be above 0.")
    if not name.endswith("randn") and first > second:
        raise ValueError(f"{call} requires lower <= upper. Swap the bounds.")
    return call


def _create_float(name: str, lower: float, upper: float, *q: float) -> Float:
    call = _validate_arguments(name, lower, upper, *q)
    for bound in (lower, upper) if q else ():
        if not math.isclose(bound / q[0], round(bound / q[0]), abs_tol=1e-9):
            raise ValueError(f"{call} requires bounds that are multiples of q, and {bound} is not.")
    return Float(lower, upper, float(q[0]) if q else None, "log" in name, call)


def _create_integer(name: str, lower: int, upper: int, *q: int) -> Integer:
    call = _validate_arguments(name, lower, upper, *q)
    if any(number != int(number) for number in (lower, upper, *q)):
        raise ValueError(f"{call} takes integers. For fractions, use uniform or quniform.")
    step = int(q[0]) if q else 1
    start, stop = -(-int(lower) // step) * step, int(upper) + bool(q)
    if start >= stop:
        reason = "no multiple of q lies between its bounds" if q else "upper is excluded"
        raise ValueError(f"{call} has no values, because {reason}.")
    return Integer(start, stop, step, "log" in name, call)


def _create_normal(name: str, mean: float, sd: float, *q: float) -> Normal:
    call = _validate_arguments(name, mean, sd, *q)
    if sd <= 0:
        raise ValueError(f"{call} requires a standard deviation sd above 0.")
    return Normal(float(mean), float(sd), float(q[0]) if q else None, call)
