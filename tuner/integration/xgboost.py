"""Reports and checkpoints from XGBoost's training loop."""

import os
from typing import Any

import xgboost

from tuner.integration.boosting import BoostingReporter
from tuner.storage.checkpoint import Checkpoint

__all__ = ["TuneReportCheckpointCallback"]

MODEL_FILE = "model.ubj"


class TuneReportCheckpointCallback(BoostingReporter, xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """Reports each round's evaluation, under names such as `eval-logloss`, and saves the booster.

    After early stopping, the last report and checkpoint are those of the best round.
    """

    CHECKPOINT_NAME = MODEL_FILE
    _history: dict[str, Any]
    _has_unreported_round = False

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = MODEL_FILE) -> Any:
        """Return the booster in `checkpoint`."""
        return xgboost.Booster(model_file=os.path.join(checkpoint.path, filename))

    def before_iteration(self, model: Any, epoch: int, evals_log: dict[str, Any]) -> bool:
        """Report the previous round: only now is it known not to have been the last."""
        if self._has_unreported_round:
            self._report_logs(model, -1, is_last=False)
        self._history, self._has_unreported_round = evals_log, True
        return False

    def after_training(self, model: Any) -> Any:
        """Report the last round, or the best one after early stopping."""
        if self._has_unreported_round:
            self._has_unreported_round = False
            best_round = model.attr("best_iteration") if isinstance(model, xgboost.Booster) else None
            if best_round is None:
                self._report_logs(model, -1, is_last=True)
            else:
                # Indexed by score, because the history of a resumed booster begins at its first new round.
                scores = list(list(self._history.values())[-1].values())
                best_score = float(model.attr("best_score"))
                index = next(
                    (curve.index(best_score) for curve in reversed(scores) if best_score in curve), -1
                )
                self._report_logs(model[: int(best_round) + 1], index, is_last=True)
        return model

    def _report_logs(self, model: Any, index: int, is_last: bool) -> None:
        logs = {
            f"{data_name}-{metric}": curve[index]
            for data_name, curves in self._history.items()
            for metric, curve in curves.items()
        }
        if isinstance(model, xgboost.Booster):
            self._report_round(logs, model.num_boosted_rounds(), is_last, model.save_model)
        else:
            self._report_round(logs, 0, is_last, None)
