"""How the terminal and the report label a trial's status and config, and order scores."""

from collections.abc import Iterable
from typing import Any

from searchers import TRIAL_INDEX
from tuner.core.trial import Trial

STATUS_LABELS = {
    Trial.TERMINATED: "done",
    Trial.RUNNING: "running",
    Trial.PENDING: "waiting",
    Trial.PAUSED: "paused",
    Trial.ERROR: "failed",
    Trial.INTERRUPTED: "interrupted",
}
_EXTERNAL_STOP_REASONS = ("requested", "time_budget", "stop_all", "abandoned", "trial_timeout")
_COMPLETION_REASONS = (None, "completed", "stop_condition", "stopper")


def get_full_length(trials: Iterable[Trial]) -> int:
    """Return the most reports that any of `trials` has. A scheduler that stops a trial there has not pruned it."""
    return max((trial.position for trial in trials), default=0)


def get_status_label(trial: Trial, full_length: int) -> str:
    """Return a value of STATUS_LABELS, "stopped" (from outside), or "pruned" (by a policy, before `full_length`)."""
    if trial.status != Trial.TERMINATED:
        return STATUS_LABELS[trial.status]
    return get_termination_label(trial.stop_reason, trial.position >= full_length)


def get_termination_label(stop_reason: str | None, is_full_length: bool) -> str:
    """Return "done", "stopped" or "pruned", for a trial whose status is TERMINATED."""
    if stop_reason in _EXTERNAL_STOP_REASONS:
        return "stopped"
    return "done" if is_full_length or stop_reason in _COMPLETION_REASONS else "pruned"


def get_varied_parameters(trial: Trial) -> dict[str, Any]:
    """Return the config values that the search varies, by flat key, with labels in place of objects."""
    return {
        key: trial.labels.get(key, value)
        for key, value in trial.evaluated_params.items()
        if key != TRIAL_INDEX
    }


def get_sort_key(score: float | None, mode: str | None) -> tuple[bool, float]:
    """Return a key that sorts the best score first, and None last."""
    return score is None, 0 if score is None else -score if mode == "max" else score
