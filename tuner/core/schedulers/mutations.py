"""How population based training changes a config."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from searchers import Domain, choice, sample_from
from searchers.spaces.domains import Categorical, Number
from searchers.spaces.randomness import seed_global_generators
from searchers.spaces.values import Path, are_equal, format_path, is_dict, is_section, rebuild_container
from tuner.core.snapshots import copy_containers

Config = dict[str, Any]
_MISSING: Any = object()


class ConfigMutator:
    """Applies `hyperparam_mutations`. Only values change, never the structure of a config."""

    def __init__(
        self,
        mutations: Mapping[str, Any],
        resample_probability: float,
        factors: Sequence[float],
        custom_function: Callable[[Config], Config] | None,
    ) -> None:
        self._domains = dict(_parse_mutations(mutations, ()))
        self._resample_probability = resample_probability
        self._factors = factors
        self._custom_function = custom_function

    def fill_config(self, config: Config, rng: Random) -> None:
        """Sample, in place, the values that `config` lacks."""
        for keys, domain in self._domains.items():
            path, value = _resolve_path(config, keys)
            if value is _MISSING:
                config.update(_replace_value(config, path, domain.sample(config, random_state=rng)))

    def mutate_config(self, config: Config, rng: Random) -> Config:
        """Return a mutated copy of `config`."""
        config = copy_containers(config)
        for keys, domain in self._domains.items():
            path, value = _resolve_path(config, keys)
            is_perturbed = value is not _MISSING and rng.random() >= self._resample_probability
            value = self._perturb_value(domain, value, rng) if is_perturbed else _MISSING
            if value is _MISSING:
                value = domain.sample(config, random_state=rng)
            config = _replace_value(config, path, value)
        if self._custom_function is None:
            return dict(config)
        with seed_global_generators(rng):
            config = self._custom_function(config)
        if not is_dict(config):
            raise TypeError(f"custom_explore_fn must return the new config, got {config!r}.")
        return dict(config)

    def _perturb_value(self, domain: Domain, value: Any, rng: Random) -> Any:
        """Return a value near `value`, or `_MISSING` if `domain` has none."""
        if isinstance(domain, Categorical):
            options = domain.categories
            index = next((i for i, option in enumerate(options) if are_equal(option, value)), None)
            if index is None:
                return _MISSING
            neighbor = options[min(max(index + rng.choice((-1, 1)), 0), len(options) - 1)]
            return _MISSING if _contains_domain(neighbor) else neighbor
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return _MISSING
        scaled_value = float(value) * rng.choice(self._factors)
        if isinstance(domain, Number):
            return domain.round_to_member(scaled_value)
        return round(scaled_value) if isinstance(value, numbers.Integral) else scaled_value


def _parse_mutations(mutations: Mapping[str, Any], parent_keys: Path) -> Iterator[tuple[Path, Domain]]:
    for key, value in mutations.items():
        keys = (*parent_keys, key)
        if is_section(value):
            yield from _parse_mutations(value, keys)
        elif isinstance(value, Domain):
            yield keys, value
        elif callable(value):
            yield keys, sample_from(value)
        elif _contains_domain(value):
            raise TypeError(
                f"hyperparam_mutations has a domain inside the list or tuple for '{format_path(keys)}', which "
                f"is a list of options. To mutate an item, give its index: '{format_path(keys)}/0'."
            )
        elif hasattr(value, "__len__") and not isinstance(value, str | Mapping) and len(value):
            yield keys, choice(value)
        else:
            raise TypeError(
                f"hyperparam_mutations has {value!r} for '{format_path(keys)}'. "
                "Give it a list of values, a domain such as uniform(0, 1), or a function."
            )


def _contains_domain(value: Any) -> bool:
    if is_dict(value):
        return any(map(_contains_domain, value.values()))
    return any(map(_contains_domain, value)) if isinstance(value, list | tuple) else isinstance(value, Domain)


def _get_items(container: Any) -> dict[Any, Any] | None:
    if is_dict(container):
        return dict(container)
    return dict(enumerate(container)) if isinstance(container, list | tuple) else None


def _resolve_path(container: Any, keys: Path, parent_path: Path = ()) -> tuple[Path, Any]:
    """Return the path and the value that `keys` name. A key may be flat, such as "layers/0/width"."""
    if not keys or container is _MISSING:
        return (*parent_path, *keys), container
    if (items := _get_items(container)) is not None:
        keys_by_text = {str(key): key for key in items}
        text = str(keys[0])
        head, _, tail = (text, "", "") if text in keys_by_text else text.partition("/")
        if head in keys_by_text:
            key = keys_by_text[head]
            return _resolve_path(items[key], (tail, *keys[1:]) if tail else keys[1:], (*parent_path, key))
        if is_dict(container):
            return (*parent_path, *keys), _MISSING
    raise ValueError(
        f"hyperparam_mutations has '{format_path(keys)}' below '{format_path(parent_path)}', "
        f"but the config has {container!r:.80} there."
    )


def _replace_value(container: Any, path: Path, value: Any) -> Any:
    """Return a copy of `container` with `value` at `path`. Missing dicts are created."""
    if not path:
        return value
    items = _get_items(container) or {}
    items[path[0]] = _replace_value(items.get(path[0], {}), path[1:], value)
    return rebuild_container(container, items)
