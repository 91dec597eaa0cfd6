"""What the frameworks' `load_best_model` functions share."""

from typing import TYPE_CHECKING, Any

from tuner.errors import TuneError
from tuner.storage.checkpoint import Checkpoint

if TYPE_CHECKING:  # Trials import this module, and need none of the code that reads results.
    from tuner.results.grid import ResultGrid
    from tuner.results.result import Result

type Results = ResultGrid | Result


def get_best_checkpoint(results: Results) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the checkpoint and the config of a result, or of a grid's best result."""
    result = results.get_best_result() if hasattr(results, "get_best_result") else results
    if result.checkpoint is None:
        raise TuneError(
            f"Trial {result.trial_id} has no checkpoint. Train with TuneReportCheckpointCallback to save one."
        )
    return result.checkpoint, result.config


def find_subclasses(base: Any) -> dict[str, type]:
    """Return the subclasses of `base` that this process has defined, by name. The latest of a name wins."""
    subclasses: dict[str, type] = {}
    for subclass in base.__subclasses__():
        subclasses |= {subclass.__name__: subclass, **find_subclasses(subclass)}
    return subclasses
