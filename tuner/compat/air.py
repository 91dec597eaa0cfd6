"""`air`: Ray's older spellings, such as `air.RunConfig` and `air.session.report`."""

from tuner.compat import session
from tuner.core.config import CheckpointConfig, FailureConfig, RunConfig
from tuner.results.result import Result
from tuner.storage.checkpoint import Checkpoint

__all__ = ["Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig", "session"]
