"""`pytorch_lightning`, by the package's newer name."""

from tuner.integration.pytorch_lightning import (
    TuneReportCallback,
    TuneReportCheckpointCallback,
    checkpoint_path,
    load_best_model,
)

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback", "checkpoint_path", "load_best_model"]
