"""The public names that a trial seldom needs. `tuner` loads them together, when one is first used."""

from searchers import (
    Searcher,
    choice,
    create_searcher,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from tuner.compat.run_api import run
from tuner.controller.debugging import debug
from tuner.core.callback import Callback
from tuner.core.config import CheckpointConfig, FailureConfig, RunConfig, SyncConfig, TuneConfig
from tuner.core.schedulers import create_scheduler
from tuner.core.stoppers import Stopper
from tuner.core.trial import Trial
from tuner.results.analysis import ExperimentAnalysis
from tuner.results.loading import load
from tuner.results.management import list_experiments, prune_checkpoints, remove_experiment, remove_trials
from tuner.results.result import Result
from tuner.tuner import Tuner
from tuner.ui.progress.reporters import CLIReporter, JupyterNotebookReporter, ProgressReporter
from tuner.ui.result_rendering import ResultGrid

__all__ = [
    "CLIReporter",
    "Callback",
    "CheckpointConfig",
    "ExperimentAnalysis",
    "FailureConfig",
    "JupyterNotebookReporter",
    "ProgressReporter",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Searcher",
    "Stopper",
    "SyncConfig",
    "Trial",
    "TuneConfig",
    "Tuner",
    "choice",
    "create_scheduler",
    "create_searcher",
    "debug",
    "grid_search",
    "list_experiments",
    "load",
    "lograndint",
    "loguniform",
    "prune_checkpoints",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "remove_experiment",
    "remove_trials",
    "run",
    "sample_from",
    "uniform",
]  # fmt: skip
