"""Callbacks that write results to files and trackers."""

from tuner.integration.loggers.base import CSVLoggerCallback, JsonLoggerCallback, LoggerCallback
from tuner.integration.loggers.mlflow import MLflowLoggerCallback, setup_mlflow
from tuner.integration.loggers.tensorboard import TBXLoggerCallback
from tuner.integration.loggers.wandb import WandbLoggerCallback, setup_wandb

__path__: list[str] = []  # Ray's submodules are aliases in tuner.compat.
__all__ = [
    "CSVLoggerCallback", "JsonLoggerCallback", "LoggerCallback", "MLflowLoggerCallback", "TBXLoggerCallback",
    "WandbLoggerCallback", "setup_mlflow", "setup_wandb",
]  # fmt: skip
