"""Reports and checkpoints from Lightning's `Trainer`, imported as `lightning` or `pytorch_lightning`."""

import importlib
import inspect
import math
import os
import signal
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from tuner.errors import TuneError
from tuner.integration.model_loading import Results, find_subclasses, get_best_checkpoint
from tuner.integration.reporting import (
    MetricNames,
    is_cloned_checkpoint,
    parse_events,
    report_with_checkpoint,
    select_metrics,
)
from tuner.storage.checkpoint import Checkpoint
from tuner.worker.session import get_checkpoint, get_context, report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback", "checkpoint_path", "load_best_model"]

# Each spelling's Trainer accepts only callbacks of its own class.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED_MODULES = [module for name, module in _PACKAGES.items() if find_spec(name)]
_BASES = [importlib.import_module(module).Callback for module in _INSTALLED_MODULES]
if not _BASES:
    raise ImportError("This callback needs Lightning: pip install lightning.")
_Callback: Any = type("Callback", tuple(_BASES), {})

_METRICS_KEY = "nestune_callback_metrics"
_STAGES = [
    "fit",
    "sanity_check",
    *(f"{loop}{unit}" for loop in ("train", "validation", "test") for unit in ("", "_epoch", "_batch")),
]
_EVENTS = [f"{stage}_{boundary}" for stage in _STAGES for boundary in ("start", "end")]


class TuneReportCheckpointCallback(_Callback):  # type: ignore[misc]
    """Reports what the module has logged, and saves the trainer as `filename` in a checkpoint.

    `metrics` is a logged name, a list of them, or a dict from the name to report to the one logged.
    """

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._metrics, self._filename, self._save_checkpoints = metrics, filename, save_checkpoints
        self._events = parse_events("on", on, _EVENTS)
        self._signal_handlers: dict[int, Any] = {}
        self._configured_groups: list[list[dict[str, Any]]] = []
        self._resumed_step: int | None = None
        self._resumed_metrics: dict[str, Any] = {}
        self._first_epoch = math.inf

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the logged metrics, which Lightning does not save."""
        checkpoint[_METRICS_KEY] = dict(trainer.callback_metrics)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Note the step and the metrics that training resumes from."""
        self._resumed_metrics = checkpoint.get(_METRICS_KEY, {})
        self._resumed_step = checkpoint["global_step"] if trainer.state.fn == "fit" else None

    def _handle_event(self, event: str, trainer: Any) -> None:
        if event == "fit_start":
            self._record_initial_state(trainer)
        elif event == "train_start":
            self._restore_configured_hyperparameters(trainer)
            # EarlyStopping and ModelCheckpoint read them when the resumed epoch ends.
            trainer.callback_metrics.update(self._resumed_metrics)
        if event.endswith("_start") and event != "fit_start" and self._signal_handlers:
            self._restore_signal_handlers()
        # After a resume, Lightning first finishes the epoch that the checkpoint has reported already.
        if (
            event in self._events
            and not trainer.sanity_checking
            and trainer.global_step != self._resumed_step
        ):
            self._report_metrics(trainer)

    def _report_metrics(self, trainer: Any) -> None:
        self._first_epoch = min(self._first_epoch, trainer.current_epoch)
        # What is logged per training epoch appears only after the first validation.
        metrics = select_metrics(
            self._metrics, trainer.callback_metrics, trainer.current_epoch > self._first_epoch
        )

        def save_trainer(directory: str) -> None:
            trainer.save_checkpoint(os.path.join(directory, self._filename), weights_only=False)

        if not trainer.is_global_zero:
            if self._save_checkpoints:  # Saving is collective, and only rank 0 writes.
                save_trainer(get_context().get_trial_dir() or os.curdir)
        elif self._save_checkpoints:
            report_with_checkpoint(
                metrics,
                save_trainer,
                filename=self._filename,
                module_class=type(trainer.lightning_module).__name__,
            )
        else:
            report(metrics)

    def _record_initial_state(self, trainer: Any) -> None:
        """Record the signal handlers and optimizer settings, before Lightning replaces them."""
        if get_context().get_trial_id() and threading.current_thread() is threading.main_thread():
            self._signal_handlers = {
                signal_number: signal.getsignal(signal_number) for signal_number in signal.valid_signals()
            }
        if self._resumed_step is not None and is_cloned_checkpoint():
            self._configured_groups = [
                list(map(dict, optimizer.param_groups)) for optimizer in trainer.optimizers
            ]

    def _restore_signal_handlers(self) -> None:
        """Lightning would turn SIGTERM into a quiet exit, and requeue the whole SLURM job for each trial."""
        for signal_number, handler in self._signal_handlers.items():
            if "lightning" in type(signal.getsignal(signal_number)).__module__:
                signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
        self._signal_handlers = {}

    def _restore_configured_hyperparameters(self, trainer: Any) -> None:
        """Another trial's checkpoint brings its optimizer's settings, which PBT has just changed."""
        for optimizer, configured_groups in zip(trainer.optimizers, self._configured_groups, strict=False):
            for group, configured in zip(optimizer.param_groups, configured_groups, strict=True):
                # A schedule keeps its progress, from the new starting rate.
                progress = group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1
                group.update(configured, lr=configured.get("initial_lr", configured["lr"]) * progress)
        for config in trainer.lr_scheduler_configs if self._configured_groups else ():
            if hasattr(config.scheduler, "base_lrs"):
                config.scheduler.base_lrs = [g["initial_lr"] for g in config.scheduler.optimizer.param_groups]
        self._configured_groups = []


def _add_hook(event: str) -> None:
    def call_handler(self: TuneReportCheckpointCallback, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._handle_event(event, trainer)

    setattr(TuneReportCheckpointCallback, f"on_{event}", call_handler)


for _event in _EVENTS:
    _add_hook(_event)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports what the module has logged at the hooks `on`, and saves nothing."""

    def __init__(self, metrics: MetricNames = None, on: str | Sequence[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)


def checkpoint_path() -> str | None:
    """Return the file to continue from, or None: `trainer.fit(module, ckpt_path=checkpoint_path())`."""
    checkpoint = get_checkpoint()
    return _get_checkpoint_file(checkpoint) if checkpoint else None


def load_best_model(results: Results, module_class: Any = None, **arguments: Any) -> Any:
    """Return the LightningModule of the best trial in `results`, or of one result, in evaluation mode.

    Args:
        results: A `ResultGrid` or a `Result`.
        module_class: The module's class; by default the one of that name which this process has defined.
        **arguments: Constructor arguments. Saved hyperparameters need none, nor do `config` and its keys.
    """
    checkpoint, config = get_best_checkpoint(results)
    if module_class is None:
        class_name = checkpoint.get_metadata().get("module_class", "")
        bases = [importlib.import_module(module).LightningModule for module in _INSTALLED_MODULES]
        module_class = next(filter(None, (find_subclasses(base).get(class_name) for base in bases)), None)
        if module_class is None:
            raise TuneError(
                f"This process has not defined the checkpoint's class, {class_name}. "
                "Import it, or pass it: load_best_model(results, module_class)."
            )
    import torch

    path = _get_checkpoint_file(checkpoint)
    saved_arguments = torch.load(path, map_location="meta", weights_only=False).get("hyper_parameters")
    candidates = {} if saved_arguments else {"config": config, **config}
    inferred = {
        name: candidates[name] for name in inspect.signature(module_class).parameters if name in candidates
    }
    return module_class.load_from_checkpoint(path, weights_only=False, **inferred | arguments).eval()


def _get_checkpoint_file(checkpoint: Checkpoint) -> str:
    return os.path.join(checkpoint.path, checkpoint.get_metadata().get("filename", "checkpoint"))
