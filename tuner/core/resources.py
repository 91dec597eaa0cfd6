"""The resource request of a trial."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import runtime

_RESOURCE_NAMES = {"cpu": "CPU", "gpu": "GPU", "memory": "memory", "gpu_memory": "gpu_memory"}
_MISSPELLINGS = {"cpus": "cpu", "num_cpus": "cpu", "gpus": "gpu", "num_gpus": "gpu", "mem": "memory"}
AUTO_GPU = "auto"
_AUTO_GPU_FRACTION = 0.02  # What {"gpu": "auto"} counts as where a number is needed.
_TASK_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory", "gpu_memory": "gpu_memory"}


class PlacementGroupFactory:
    """A trial's resources. The first bundle is its own; the others are for the tasks and actors it starts.

    Those request their resources themselves. The number of concurrent trials is limited so that all of their
    bundles fit.
    """

    def __init__(self, bundles: Sequence[Mapping[str, Any]], strategy: str = "PACK") -> None:
        if not isinstance(bundles, list | tuple) or not bundles:
            raise ValueError(f'bundles must be a list such as [{{"CPU": 2}}], got {bundles!r}.')
        if strategy not in ("PACK", "STRICT_PACK", "SPREAD"):
            raise ValueError(f"strategy={strategy!r} is not supported. Use 'PACK'.")
        self.bundles = [_parse_amounts(bundle) for bundle in bundles]
        self.strategy = strategy
        if any(AUTO_GPU in bundle.values() for bundle in self.bundles[1:]):
            raise ValueError(f'Only the first bundle may have {{"gpu": "auto"}}, got {bundles!r}.')

    @property
    def head_cpus(self) -> float:
        """The CPUs of the trial's own bundle."""
        return float(self.bundles[0].get("CPU", 0))

    @property
    def required_resources(self) -> dict[str, float]:
        """The sum of all bundles."""
        total: Counter[str] = Counter()
        for bundle in self.bundles:
            total.update({name: _AUTO_GPU_FRACTION if a == AUTO_GPU else a for name, a in bundle.items()})
        return dict(total)

    def get_task_options(self) -> dict[str, Any]:
        """Return the first bundle as options of a remote function."""
        amounts = {"CPU": 0.0, **self.bundles[0]}
        options: dict[str, Any] = {
            _TASK_OPTIONS[name]: amounts.pop(name) for name in _TASK_OPTIONS if name in amounts
        }
        return {**options, "resources": amounts} if amounts else options

    def count_concurrent_trials(self, totals: Mapping[str, float]) -> int:
        """Return how many trials fit in `totals`: at least 1, so that the runtime reports what is missing."""
        required = self.required_resources.items()
        counts = [totals[name] / amount for name, amount in required if amount and name in totals]
        return max(math.floor(min(counts, default=2**31) + 1e-6), 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and self.bundles == other.bundles

    def __hash__(self) -> int:
        return hash(tuple(frozenset(bundle.items()) for bundle in self.bundles))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self.bundles})"


def to_placement_group(resources: object) -> PlacementGroupFactory:
    """Return a dict of resources as one bundle, with 1 CPU unless it says otherwise."""
    if isinstance(resources, PlacementGroupFactory):
        return resources
    return PlacementGroupFactory([{"CPU": 1, **_parse_amounts(resources)}])


def _parse_amounts(resources: object) -> dict[str, Any]:
    if not isinstance(resources, Mapping):
        raise TypeError(f'resources must be a dict such as {{"cpu": 2, "gpu": 1}}, got {resources!r}.')
    amounts: dict[str, Any] = {}
    for key, amount in resources.items():
        lowercase_key = str(key).lower()
        if lowercase_key in _MISSPELLINGS:
            raise ValueError(f"A trial's resources have no {key!r}. Write {_MISSPELLINGS[lowercase_key]!r}.")
        if key == "custom_resources":
            amounts.update(_parse_amounts(amount))
        elif lowercase_key in ("memory", "gpu_memory"):
            amounts[lowercase_key] = runtime.parse_size(amount, lowercase_key)
        elif lowercase_key == "gpu" and isinstance(amount, str) and amount == AUTO_GPU:
            amounts["GPU"] = AUTO_GPU
        elif isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf:
            amounts[_RESOURCE_NAMES.get(lowercase_key, str(key))] = float(amount)
        else:
            raise ValueError(f"The resource {key!r} needs a number, 0 or more, got {amount!r}.")
    return {name: amount for name, amount in amounts.items() if amount or name == "CPU"}
