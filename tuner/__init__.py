"""Hyperparameter searches under Ray Tune's names: `import tuner as tune`.

Only what trials use is imported eagerly, because each module makes every fork slower.
"""

# ruff: noqa: F405
import importlib
import sys
from typing import TYPE_CHECKING

from tuner.compat.aliases import AliasFinder, install_ray_alias
from tuner.core.resources import PlacementGroupFactory
from tuner.errors import TrialError, TuneError
from tuner.storage.checkpoint import Checkpoint
from tuner.worker.session import TuneContext, get_checkpoint, get_context, report
from tuner.worker.trainable import Trainable, register_trainable, with_parameters, with_resources

__all__ = [
    "CLIReporter", "Callback", "Checkpoint", "CheckpointConfig", "ExperimentAnalysis", "FailureConfig",
    "JupyterNotebookReporter", "PlacementGroupFactory", "ProgressReporter", "Result", "ResultGrid", "RunConfig",
    "Searcher", "Stopper", "SyncConfig", "Trainable", "Trial", "TrialError", "TuneConfig", "TuneContext",
    "TuneError", "Tuner", "air", "choice", "command", "create_scheduler", "create_searcher", "debug",
    "get_checkpoint", "get_context", "grid_search", "install_ray_alias", "list_experiments", "load", "logger",
    "lograndint", "loguniform", "make_distributed",
    "prune_checkpoints", "qlograndint", "qloguniform", "qrandint", "qrandn", "quniform",
    "randint", "randn", "register_trainable",
    "remove_experiment", "remove_trials", "report", "run", "sample_from", "schedulers",
    "search", "stopper", "uniform", "with_parameters", "with_resources",
]  # fmt: skip

_SUBMODULES = (
    "air",
    "experiment",
    "integration",
    "logger",
    "result",
    "schedulers",
    "search",
    "stopper",
    "train",
    "utils",
)
# Loaded apart from `lazy_exports`, since they import `multiprocessing` and other modules that few fits need.
_MODULES_BY_NAME = {
    "command": "tuner.integration.command",
    "make_distributed": "tuner.integration.distributed",
}
sys.meta_path.insert(0, AliasFinder)

if TYPE_CHECKING:
    from tuner import logger, schedulers, search, stopper
    from tuner.compat import air
    from tuner.integration.command import command
    from tuner.integration.distributed import make_distributed
    from tuner.lazy_exports import *  # noqa: F403
else:

    def __getattr__(name):
        if name in __all__ or name in _SUBMODULES:
            importlib.import_module("searchers")  # Threads that enter it by different modules can deadlock.
        if name in _SUBMODULES:
            return importlib.import_module(f"tuner.{name}")
        if name == "__version__":
            return importlib.import_module("runtime").__version__
        if name not in __all__:
            raise AttributeError(f"module 'tuner' has no attribute {name!r}")
        module = importlib.import_module(_MODULES_BY_NAME.get(name, "tuner.lazy_exports"))
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return list({*globals(), *__all__})
