"""Reports and checkpoints from Hugging Face's `Trainer`."""

import os
import shutil
from typing import Any

import transformers

from tuner.integration.reporting import MetricNames, report_with_checkpoint, select_metrics
from tuner.worker.session import get_checkpoint, report

__all__ = ["RayTrainReportCallback", "TuneReportCheckpointCallback", "checkpoint_path", "prepare_trainer"]

CHECKPOINT_NAME = "checkpoint"


class TuneReportCheckpointCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Reports each evaluation, with the checkpoint that the Trainer saves at that step.

    The checkpoint moves from the Trainer's `output_dir` to the trial, so it is stored once. With
    `load_best_model_at_end=True`, the last report and checkpoint are those of the loaded model.

    Args:
        metrics: A logged name, a list of them, or a dict from the name to report to the logged name.
    """

    CHECKPOINT_NAME = CHECKPOINT_NAME

    def __init__(self, metrics: MetricNames = None) -> None:
        self._metrics = metrics
        self._trainer_paths: set[str] = set()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Report, unless a save follows."""
        if not control.should_save and state.is_world_process_zero:
            report(self._get_metrics(state, state.global_step))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Report with the checkpoint that was just written."""
        if not state.is_world_process_zero:
            return
        step = state.global_step
        path = saved_path = os.path.join(args.output_dir, f"checkpoint-{step}")
        is_last = control.should_training_stop or step >= state.max_steps
        if is_last and args.load_best_model_at_end and state.best_model_checkpoint:
            path, step = state.best_model_checkpoint, state.best_global_step
        self._trainer_paths.add(saved_path)

        def move_checkpoint(directory: str) -> None:
            shutil.copytree(path, os.path.join(directory, CHECKPOINT_NAME), copy_function=_link_or_copy)
            # The Trainer still loads its best checkpoint, which therefore stays, as hard links.
            for obsolete_path in self._trainer_paths - {state.best_model_checkpoint}:
                shutil.rmtree(obsolete_path, ignore_errors=True)
                self._trainer_paths.remove(obsolete_path)

        report_with_checkpoint(self._get_metrics(state, step), move_checkpoint)

    def _get_metrics(self, state: Any, step: int) -> dict[str, Any]:
        logs = {
            name: value
            for entry in state.log_history
            if entry.get("step") == step
            for name, value in entry.items()
        }
        return select_metrics(self._metrics, logs, any(name.startswith("eval_") for name in logs))


RayTrainReportCallback = TuneReportCheckpointCallback


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # output_dir is on another file system.
        shutil.copy2(source, target)


def checkpoint_path() -> str | None:
    """Return the directory to continue from, or None: `trainer.train(resume_from_checkpoint=checkpoint_path())`."""
    checkpoint = get_checkpoint()
    return os.path.join(checkpoint.path, CHECKPOINT_NAME) if checkpoint else None


def prepare_trainer[T](trainer: T) -> T:
    """Return `trainer`. Ray needs this call for its data sets; a trial here needs no preparation."""
    return trainer
