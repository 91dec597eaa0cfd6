"""Derives seeds, and applies them to the global generators that users' functions draw from."""

import contextlib
import numbers
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

_global_generators_lock = threading.RLock()
_thread_state = threading.local()


def derive_seed(source: Any = None) -> int:
    """Return a seed from `source`, an integer or a generator.

    The default source is numpy's global generator if numpy is imported, because Ray programs fix their
    configs with `numpy.random.seed`.
    """
    if source is None:
        source = (
            getattr(_thread_state, "rng", None) or sys.modules.get("numpy.random") or random.SystemRandom()
        )
    if isinstance(source, numbers.Integral):
        return int(source)
    if not hasattr(source, "random"):
        raise TypeError(f"seed must be an integer or a random generator, got {source!r}.")
    return int(source.random() * 2**53)


def create_rng(source: Any = None) -> random.Random:
    """Return `source` if it is a `random.Random`, otherwise a new one that is seeded from it."""
    return source if isinstance(source, random.Random) else random.Random(derive_seed(source))


@contextlib.contextmanager
def seed_global_generators(rng: random.Random) -> Iterator[None]:
    """Seed `random`, `numpy.random` and `Domain.sample` from `rng`, and restore their state on exit."""
    numpy = sys.modules.get("numpy")
    with _global_generators_lock, contextlib.ExitStack() as exit_stack:
        seed = rng.getrandbits(32)
        exit_stack.callback(setattr, _thread_state, "rng", getattr(_thread_state, "rng", None))
        _thread_state.rng = rng
        exit_stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy:
            exit_stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(seed)
        yield
