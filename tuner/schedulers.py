"""Trial schedulers: early stopping, pausing and population based training."""

from tuner.core import schedulers as _implementation
from tuner.core.schedulers import *  # noqa: F403

__path__: list[str] = []  # Ray's submodules are aliases in tuner.compat.
__all__ = _implementation.__all__
__getattr__ = vars(_implementation)["__getattr__"]
