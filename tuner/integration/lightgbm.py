"""Reports and checkpoints from LightGBM's training loop."""

import os
import sys
from typing import Any

import lightgbm

from tuner.integration.boosting import BoostingReporter
from tuner.storage.checkpoint import Checkpoint

__all__ = ["TuneReportCheckpointCallback"]

MODEL_FILE = "model.txt"


class TuneReportCheckpointCallback(BoostingReporter):
    """Reports each round's evaluation, under names such as `eval-binary_error`, and saves the booster.

    After early stopping, the last report and checkpoint are those of the best round.
    """

    CHECKPOINT_NAME = MODEL_FILE
    # LightGBM sorts callbacks by `order`. Early stopping, at 30, ends training by raising.
    order = 25

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = MODEL_FILE) -> Any:
        """Return the booster in `checkpoint`."""
        return lightgbm.Booster(model_file=os.path.join(checkpoint.path, filename))

    def __call__(self, env: Any) -> None:
        """Report the round that `env` describes."""
        evaluations, round_count = env.evaluation_result_list or [], env.iteration + 1
        early_stop = _run_early_stopping(env)
        if early_stop:
            evaluations, round_count = early_stop.best_score, early_stop.best_iteration + 1
        logs: dict[str, float] = {}
        for data_name, metric, value, _, *deviation in evaluations:
            name = f"{data_name}-{metric}"
            logs |= {f"{name}-mean": value, f"{name}-stdv": deviation[0]} if deviation else {name: value}

        def save_model(path: str) -> None:
            env.model.save_model(path, num_iteration=round_count)

        is_last = bool(early_stop) or round_count == env.end_iteration
        self._report_round(
            logs, round_count, is_last, save_model if isinstance(env.model, lightgbm.Booster) else None
        )
        if early_stop:
            raise early_stop


def _run_early_stopping(env: Any) -> Any:
    """Return the exception with which an early stopping callback is about to end training, if any.

    LightGBM has no hook for the end of training, and gives a callback no reference to the others. Calling that
    one twice for a round changes nothing, since the second call sees no improvement.
    """
    for callback in sys._getframe(2).f_locals.get("callbacks_after_iter", ()):
        if isinstance(callback, lightgbm.callback._EarlyStoppingCallback):
            try:
                callback(env)
            except lightgbm.callback.EarlyStopException as exception:
                return exception
    return None
