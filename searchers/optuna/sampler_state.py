"""Records how far a seeded sampler has drawn, so that a restored search continues the same sequence.

Optuna's own way is to pickle the sampler. A generator's state alone is 2.5 kB, too much for each trial's record.
"""

import copy
import zlib
from collections.abc import Iterator
from typing import Any

from numpy.random import RandomState
from optuna.samplers import BaseSampler

# The checksum of a Mersenne Twister's current block of output, and its index in that block.
type Position = list[int]

_BLOCK_BYTES = 4 * 624
_MAX_BLOCKS_PER_TRIAL = 100  # TPE draws about one block for every 12 parameters.


class SamplerState:
    """The generators of a sampler that has not drawn yet. An unseeded sampler creates its own only later."""

    def __init__(self, sampler: BaseSampler) -> None:
        self._sampler = sampler
        self._generators = list(dict.fromkeys(_iterate_generators(sampler, set())))

    def get_positions(self) -> list[Position]:
        """Return the generators' positions, as JSON data."""
        return list(map(_get_position, self._generators))

    def seek_positions(self, positions: list[Position], trial_count: int) -> None:
        """Advance to `positions`, recorded after `trial_count` trials. Reseed what does not reach them."""
        initial_generators = copy.deepcopy(self._generators)
        self._sampler.reseed_rng()
        for generator, initial, position in zip(
            self._generators, initial_generators, positions, strict=False
        ):
            for _ in range(_MAX_BLOCKS_PER_TRIAL * trial_count):
                if _get_position(initial)[0] == position[0]:
                    generator.set_state(("MT19937", _get_state(initial)["key"], position[1], 0, 0.0))
                    break
                initial.bytes(_BLOCK_BYTES)


def _iterate_generators(owner: object, visited_ids: set[int]) -> Iterator[RandomState]:
    visited_ids.add(id(owner))
    for value in getattr(owner, "__dict__", {}).values():
        if isinstance(value, RandomState):
            if "key" in _get_state(value):  # Other bit generators have no blocks.
                yield value
        elif id(value) not in visited_ids and (
            isinstance(value, BaseSampler) or type(value).__module__.startswith("optuna.samplers.")
        ):
            yield from _iterate_generators(value, visited_ids)


def _get_state(generator: RandomState) -> Any:
    return generator.get_state(legacy=False)["state"]


def _get_position(generator: RandomState) -> Position:
    state = _get_state(generator)
    return [zlib.crc32(state["key"]), state["pos"]]
