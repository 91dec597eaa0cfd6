"""Reports and checkpoints from Keras 3's `model.fit`, on any backend."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from tuner.errors import TuneError
from tuner.integration.keras_state import load_training_state, save_training_state
from tuner.integration.model_loading import Results, find_subclasses, get_best_checkpoint
from tuner.integration.reporting import (
    MetricNames,
    is_cloned_checkpoint,
    parse_events,
    report_with_checkpoint,
    select_metrics,
)
from tuner.storage.checkpoint import Checkpoint
from tuner.worker.session import get_checkpoint, report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback", "load_best_model", "resume"]

MODEL_FILE = "model.keras"
WEIGHTS_FILE = "model.weights.h5"  # For a model that has no config.
_STAGES = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
_EVENTS = [f"{stage}_{boundary}" for stage in _STAGES for boundary in ("begin", "end")]
_TRACKED_EVENTS = {"train_begin", "epoch_begin", "epoch_end", "train_end"}

# From `resume` until the model's next `fit`, which resets the state of callbacks as it begins.
_resumed_checkpoints: weakref.WeakKeyDictionary[Any, Checkpoint] = weakref.WeakKeyDictionary()


class TuneReportCheckpointCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Reports Keras's logs, and saves the model as `model.keras` in a checkpoint.

    With `EarlyStopping(restore_best_weights=True)`, the last report and checkpoint are those of the restored epoch.

    Args:
        checkpoint_on: The Keras events at which to report with a checkpoint, or None.
        report_metrics_on: The Keras events at which to report.
        metrics: A name in the logs, a list of them, or a dict from the name to report to the logged name.
    """

    def __init__(
        self,
        checkpoint_on: str | Sequence[str] | None = "epoch_end",
        report_metrics_on: str | Sequence[str] = "epoch_end",
        metrics: MetricNames = None,
    ) -> None:
        super().__init__()
        self._checkpoint_events = parse_events("checkpoint_on", checkpoint_on, _EVENTS)
        self._report_events = parse_events("report_metrics_on", report_metrics_on, _EVENTS)
        self._metrics = metrics
        self._other_callbacks: list[Any] = []
        self._epoch_count = 0
        self._logs: dict[str, Any] = {}
        self._best_logs: dict[str, Any] = {}
        self._has_deferred_report = False
        self._has_config = True
        # Only the hooks in use are overridden, because a batch hook makes Keras wait for each batch.
        for event in self._checkpoint_events | self._report_events | _TRACKED_EVENTS:
            setattr(self, f"on_{event}", functools.partial(self._handle_event, event))

    def set_model(self, model: Any) -> None:
        """Also move this callback to the end of its list, so that it saves the others' state after each epoch."""
        super().set_model(model)
        # Keras gives a callback no reference to its list, which is the caller.
        callback_list = sys._getframe(1).f_locals.get("self")
        if isinstance(callback_list, keras.callbacks.CallbackList):
            self._other_callbacks = [callback for callback in callback_list.callbacks if callback is not self]
            callback_list.callbacks = [*self._other_callbacks, self]

    def _handle_event(self, event: str, *args: Any, logs: dict[str, Any] | None = None) -> None:
        if args and not isinstance(args[-1], int):
            logs = args[-1]
        self._logs = logs or self._logs
        events = {event}
        match event:
            case "train_begin":
                if checkpoint := _resumed_checkpoints.pop(self.model, None):
                    self._best_logs = load_training_state(
                        checkpoint.path, self.model, self._other_callbacks, is_cloned_checkpoint(checkpoint)
                    )
            case "epoch_begin":
                self._epoch_count = args[0]
            case "epoch_end":
                self._end_epoch(args[0])
                if self._has_deferred_report:
                    return
            case "train_end" if self._has_deferred_report:
                self._logs, self._has_deferred_report = self._best_logs, False
                events.add("epoch_end")
        if events & self._checkpoint_events:
            report_with_checkpoint(self._select_metrics(), self._save_model, epochs_done=self._epoch_count)
        elif events & self._report_events:
            report(self._select_metrics())

    def _end_epoch(self, epoch: int) -> None:
        max_epoch_count = (self.params or {}).get("epochs")
        is_last_epoch = getattr(self.model, "stop_training", False) or epoch + 1 == max_epoch_count
        # A resume after an early stop must train no further.
        self._epoch_count = max_epoch_count if is_last_epoch and max_epoch_count else epoch + 1
        for callback in self._other_callbacks:
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.best_weights is not None:
                if callback.best_epoch == epoch:
                    self._best_logs = dict(self._logs)
                # The weights are restored at train_end, which a report that stops the trial would prevent.
                self._has_deferred_report = bool(is_last_epoch and self._best_logs)

    def _select_metrics(self) -> dict[str, Any]:
        # Under validation_freq, some epochs have no validation metrics.
        has_validation = any(name.startswith("val_") for name in self._logs)
        is_complete = has_validation or self._epoch_count == (self.params or {}).get("epochs")
        return select_metrics(self._metrics, self._logs, is_complete and bool(self._logs))

    def _save_model(self, directory: str) -> None:
        model_path = os.path.join(directory, MODEL_FILE)
        if self._has_config:
            try:
                self.model.save(model_path)
            except NotImplementedError, TypeError:
                self._has_config = False
                if os.path.exists(model_path):
                    os.remove(model_path)
        if not self._has_config:
            self.model.save_weights(os.path.join(directory, WEIGHTS_FILE))
        save_training_state(directory, self.model, self._other_callbacks, self._best_logs)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports Keras's logs at the events `on`, and saves nothing."""

    def __init__(self, metrics: MetricNames = None, on: str | Sequence[str] = "epoch_end") -> None:
        super().__init__(None, on, metrics)


def resume(model: Any) -> int:
    """Load the trial's checkpoint, if it has one, into a compiled model, and return `fit`'s `initial_epoch`.

    The state of the optimizer, of random generators and of EarlyStopping, ModelCheckpoint and ReduceLROnPlateau
    is restored too. The learning rate is not, if the checkpoint is another trial's.
    """
    checkpoint = get_checkpoint()
    if checkpoint is None:
        return 0
    _check_built(model, "resume()")
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    # A learning rate that follows a schedule is not a variable, and is not saved.
    learning_rate = getattr(optimizer, "learning_rate", None)
    is_overridden = isinstance(learning_rate, keras.Variable) and is_cloned_checkpoint(checkpoint)
    configured_rate = float(keras.ops.convert_to_numpy(learning_rate)) if is_overridden else None
    model.load_weights(_find_model_file(checkpoint))
    if configured_rate is not None:
        model.optimizer.learning_rate = configured_rate
    _resumed_checkpoints[model] = checkpoint
    return int(checkpoint.get_metadata().get("epochs_done", 0))


def load_best_model(
    results: Results,
    build_model: Callable[[dict[str, Any]], Any] | None = None,
    *,
    custom_objects: Mapping[str, Any] | None = None,
) -> Any:
    """Return the model of the best trial in `results`, or of one result.

    Args:
        results: A `ResultGrid` or a `Result`.
        build_model: Returns a built model for a config. Required for a subclassed model without `get_config`.
        custom_objects: As for `keras.saving.load_model`. Layers that this process has defined need no entry.
    """
    checkpoint, config = get_best_checkpoint(results)
    path = _find_model_file(checkpoint)
    if build_model is not None:
        model = build_model(config)
        _check_built(model, "load_best_model()")
        if (optimizer := getattr(model, "optimizer", None)) is not None and not optimizer.built:
            optimizer.build(model.trainable_variables)
        model.load_weights(path)
        return model
    if path.endswith(WEIGHTS_FILE):
        raise TuneError(
            f"{path} has only weights, because the model has no get_config(). "
            "Pass the function that builds it from a config: load_best_model(results, build_model)."
        )
    user_layers = {
        name: layer
        for name, layer in find_subclasses(keras.layers.Layer).items()
        if not layer.__module__.startswith("keras.")
    }
    return keras.saving.load_model(path, custom_objects={**user_layers, **(custom_objects or {})})


def _find_model_file(checkpoint: Checkpoint) -> str:
    weights_path = os.path.join(checkpoint.path, WEIGHTS_FILE)
    return weights_path if os.path.exists(weights_path) else os.path.join(checkpoint.path, MODEL_FILE)


def _check_built(model: Any, caller: str) -> None:
    if not model.built:
        raise ValueError(
            f"{caller} requires a model with weights. Begin it with keras.Input, or call it once."
        )
