"""`ray.train`: the spellings that Ray Tune's trainables used before they moved to `ray.tune`."""

from tuner.core.config import CheckpointConfig, FailureConfig, RunConfig, SyncConfig
from tuner.results.result import Result
from tuner.storage.checkpoint import Checkpoint
from tuner.worker.session import get_checkpoint, get_context, report

__all__ = [
    "Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig", "SyncConfig", "get_checkpoint",
    "get_context", "report",
]  # fmt: skip
