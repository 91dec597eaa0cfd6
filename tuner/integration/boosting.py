"""What the callbacks for XGBoost and LightGBM share."""

import os
from collections.abc import Callable
from typing import Any

from tuner.integration.reporting import MetricNames, report_with_checkpoint, select_metrics
from tuner.worker.session import report, save_final_checkpoint

type Postprocessor = Callable[[dict[str, Any]], dict[str, Any]]


class BoostingReporter:
    """Reports once for each boosting round, with a checkpoint every `frequency` rounds and at the end."""

    CHECKPOINT_NAME: str  # The default `filename`.

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str | None = None,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocessor | None = None,
    ) -> None:
        """Configure the callback.

        Args:
            metrics: A logged name, a list of them, or a dict from the name to report to the logged name.
            filename: The model's file in a checkpoint; by default `CHECKPOINT_NAME`.
            frequency: Rounds between checkpoints; 0 for none during training.
            checkpoint_at_end: Whether the last report has a checkpoint, also if the trial is stopped there.
            results_postprocessing_fn: Maps the selected metrics to those to report.
        """
        self._metrics, self._filename = metrics, filename or self.CHECKPOINT_NAME
        self._frequency, self._checkpoint_at_end = frequency, checkpoint_at_end
        self._postprocess = results_postprocessing_fn

    def _report_round(
        self, logs: dict[str, Any], round_count: int, is_last: bool, save: Callable[[str], object] | None
    ) -> None:
        """`save(path)` writes the model. It is None under cross-validation, which has no single model."""
        metrics = select_metrics(self._metrics, logs)
        metrics = self._postprocess(metrics) if self._postprocess else metrics
        if save is None:
            report(metrics)
            return

        def save_model(directory: str) -> None:
            save(os.path.join(directory, self._filename))

        is_due = (is_last and self._checkpoint_at_end) or (
            self._frequency and round_count % self._frequency == 0
        )
        if is_due:
            report_with_checkpoint(metrics, save_model)
            return
        try:
            report(metrics)
        except SystemExit:
            if self._checkpoint_at_end:
                save_final_checkpoint(save_model)
            raise
