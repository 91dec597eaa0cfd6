"""Ray's descriptions of how a domain is sampled. Libraries read `Domain.sampler` to convert a search space."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampler:
    """The base of the values of `Domain.sampler`. It describes a distribution; `Domain.sample` draws from it."""

    def __str__(self) -> str:
        return type(self).__name__


class BaseSampler(Sampler):
    """The sampler of `sample_from`."""

    def __str__(self) -> str:
        return "Base"


class Uniform(Sampler):
    """The sampler of `uniform`, `randint` and `choice`."""


class LogUniform(Sampler):
    """The sampler of `loguniform` and `lograndint`."""


class Grid(Sampler):
    """Exists for `isinstance` checks. No domain has it, because `grid_search` returns a dict."""


@dataclass(frozen=True)
class Normal(Sampler):
    """The sampler of `randn`."""

    mean: float = 0.0
    sd: float = 1.0


@dataclass(frozen=True)
class Quantized(Sampler):
    """The sampler of the domains with a step: `sampler`'s values, rounded to multiples of `q`."""

    sampler: Sampler
    q: float

    def get_sampler(self) -> Sampler:
        """Return the sampler whose values are rounded."""
        return self.sampler
