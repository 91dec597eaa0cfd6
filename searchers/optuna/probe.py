"""A substitute for Optuna's trial, which generates points of a search space without modifying the study."""

from collections.abc import Sequence
from random import Random
from typing import Any

from optuna.trial import FixedTrial

from searchers.spaces.domains import Categorical, Float, Integer
from searchers.spaces.grid_cursor import GridCursor


class ProbeTrial(FixedTrial):
    """Suggests the value in `fixed_params` if it is valid, else that of `cursor`, else a random one."""

    def __init__(self, fixed_params: dict[str, Any], rng: Random, cursor: GridCursor | None = None) -> None:
        super().__init__({})
        self._fixed_params, self._rng, self._cursor = fixed_params, rng, cursor
        self._selected_params: dict[str, Any] = {}
        self.is_finite = True  # Whether every domain so far has finitely many members.

    @property
    def params(self) -> dict[str, Any]:
        """The values that were suggested so far."""
        return dict(self._selected_params)

    def suggest_from_domain(self, name: str, domain: Float | Integer | Categorical) -> Any:
        """Return the value of the parameter `name`, which is the same in every call."""
        if name not in self._selected_params:
            self._selected_params[name] = self._select_value(name, domain)
        return self._selected_params[name]

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        """Return a float from `low` to `high`."""
        high = low + int((high - low) / step + 1e-9) * step if step else high
        return float(self.suggest_from_domain(name, Float(low, high, step, log)))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        """Return an integer from `low` to `high`, both included."""
        return int(self.suggest_from_domain(name, Integer(low, high + 1, step, log)))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """Return one of `choices`."""
        return self.suggest_from_domain(name, Categorical(choices))

    def _select_value(self, name: str, domain: Float | Integer | Categorical) -> Any:
        if name in self._fixed_params and domain.is_valid(self._fixed_params[name]):
            return self._fixed_params[name]
        if isinstance(domain, Categorical):
            select_index = self._cursor.select_index if self._cursor else self._rng.randrange
            return domain.categories[select_index(len(domain.categories))]
        if domain.member_count is None:
            self.is_finite = False
        elif self._cursor:
            return domain.get_member(self._cursor.select_index(domain.member_count))
        return domain.draw(self._rng)
