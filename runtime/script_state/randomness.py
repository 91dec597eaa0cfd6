"""Reseeds the random number generators that forked or unpickled copies would otherwise share."""

import gc
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import compress
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from runtime.objects.definitions import walk_code
from runtime.script_state.import_hooks import call_after_import
from runtime.script_state.libraries import is_library_path

_SEEDED_MODULES = ("random", "numpy.random", "torch", "tensorflow", "keras")

# Generators that were created without a seed, by id: while the fork server imported, and in the script.
_imported_generators: dict[int, Any] = {}
_script_generators: dict[int, Any] = {}
# A `random.Random` doesn't record its seed, so `_track_python_generators` does, by id.
_unseeded_python_generators: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
_seeded_python_generators: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
_task_seed = 0
literal_seeds: set[int] = set()  # Long seeds that the user chose, here or in the submitter.


def seed_generators(seed: int) -> None:
    """Seed `random`, numpy, torch, TensorFlow and Keras, now or when this task imports them.

    Generators that the script created without a seed get seeds derived from `seed`.
    """
    global _task_seed
    _task_seed = seed
    for module_name in _SEEDED_MODULES:
        call_after_import(module_name, _seed_module)
    for index, generator in enumerate(_script_generators.values(), start=1):
        # As long as system entropy, so that `appears_unseeded` still holds for a nested fit.
        _seed_generator(generator, 1 << 127 | index << 64 | seed % 2**64)


def reseed_generators() -> None:
    """Give the global generators, and those that imports created without a seed, new entropy after a fork."""
    for generator in _imported_generators.values():
        _seed_generator(generator, None)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(os.urandom(8)))
    random.seed()


def adopt_generator[T](generator: T) -> T:
    """Reseed a generator that the script created without a seed, and let `seed_generators` seed it."""
    _seed_generator(generator, None)
    _script_generators[id(generator)] = generator
    return generator


def was_imported_unseeded(value: Any) -> bool:
    """Return whether `value` is a generator that an import in the fork server created without a seed."""
    return id(value) in _imported_generators


def appears_unseeded(value: Any) -> bool:
    """Return whether `value` is a `random.Random` or a numpy BitGenerator that the user has not seeded."""
    if type(value) is random.Random:
        return id(value) in _unseeded_python_generators
    if not (entropy := _get_long_entropy(value)):
        return False
    # numpy's manual recommends seeds of that length, which are then constants or globals of the script.
    constants = [constant for code in list_running_code() for constant in code.co_consts]
    if any(
        type(item) is int and item == entropy
        for item in (*constants, *vars(sys.modules["__main__"]).values())
    ):
        literal_seeds.add(entropy)
    return entropy not in literal_seeds


def has_unknown_seed(value: Any) -> bool:
    """Return whether `value` is a `random.Random` that was last seeded before this module was imported."""
    return type(value) is random.Random and not (
        id(value) in _unseeded_python_generators or id(value) in _seeded_python_generators
    )


def list_running_code() -> Iterator[CodeType]:
    """Yield the user's code on this thread's stack, with the functions that it defines."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not is_library_path(frame.f_code.co_filename):
            yield from walk_code(frame.f_code)


def _get_long_entropy(value: Any) -> int | None:
    """Return the entropy of a numpy BitGenerator, if it is as long as the 128 bits that the system supplies."""
    numpy_random = sys.modules.get("numpy.random")
    if not (numpy_random and issubclass(type(value), numpy_random.BitGenerator)):
        return None
    entropy = getattr(value.seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) and entropy >> 96 else None


@contextmanager
def track_unseeded_generators() -> Iterator[None]:
    """Record the generators that imports in this block create without a seed, for `reseed_generators`."""
    earlier_generators = dict(_unseeded_python_generators)
    drawn_entropies: set[int] = set()

    def track_numpy(module: ModuleType) -> None:
        def draw_entropy(bit_count: int) -> int:
            drawn_entropies.add(entropy := original_draw(bit_count))
            return int(entropy)

        if is_tracking:
            original_draw = module.randbits
            vars(module)["randbits"] = draw_entropy
            patches.callback(setattr, module, "randbits", original_draw)

    with ExitStack() as patches:
        is_tracking = True
        call_after_import("numpy.random.bit_generator", track_numpy)
        try:
            yield
        finally:
            is_tracking = False
    generators: list[Any] = [
        generator for key, generator in _unseeded_python_generators.items() if key not in earlier_generators
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        drawn_entropies.discard(_get_long_entropy(numpy_random.get_bit_generator()) or 0)
        generator_types = set(numpy_random.BitGenerator.__subclasses__())
        objects = gc.get_objects() if drawn_entropies else []  # A million, with Keras.
        candidates = compress(objects, map(generator_types.__contains__, map(type, objects)))
        generators += [
            candidate for candidate in candidates if _get_long_entropy(candidate) in drawn_entropies
        ]
    _imported_generators.update((id(generator), generator) for generator in generators)


def _seed_generator(generator: Any, seed: int | None) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
        _record_seed(generator, is_seeded=False)
    else:
        # Not only the state: `spawn` derives its children from the seed sequence.
        generator.__init__(seed)


def _seed_module(module: ModuleType) -> None:
    match module.__name__:
        case "torch":
            module.manual_seed(_task_seed)
        case "tensorflow":
            module.random.set_seed(_task_seed)
        case "keras":  # It seeds its global generator from `random` when that is first used.
            module.src.backend.common.global_state.set_global_attribute("global_seed_generator", None)
        case _:
            module.seed(_task_seed % 2**32)


def _record_seed(generator: random.Random, is_seeded: bool) -> None:
    (_unseeded_python_generators if is_seeded else _seeded_python_generators).pop(id(generator), None)
    (_seeded_python_generators if is_seeded else _unseeded_python_generators)[id(generator)] = generator


def _track_python_generators() -> None:
    original_seed, original_setstate = random.Random.seed, random.Random.setstate

    @wraps(original_seed)
    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        original_seed(generator, a, version)
        _record_seed(generator, is_seeded=a is not None)

    @wraps(original_setstate)
    def setstate(generator: random.Random, state: Any) -> None:
        original_setstate(generator, state)
        _record_seed(generator, is_seeded=True)

    random.Random.seed, random.Random.setstate = seed, setstate  # type: ignore[method-assign, assignment]


_track_python_generators()
