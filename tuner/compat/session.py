"""The older, flat spelling of `tune.report`, `tune.get_checkpoint` and `tune.get_context()`."""

from tuner.core.resources import PlacementGroupFactory
from tuner.worker.session import get_checkpoint, get_context, report

__all__ = [
    "get_checkpoint", "get_experiment_name", "get_trial_dir", "get_trial_id", "get_trial_name",
    "get_trial_resources", "report",
]  # fmt: skip


def get_experiment_name() -> str | None:
    """Return `tune.get_context().get_experiment_name()`."""
    return get_context().get_experiment_name()


def get_trial_id() -> str | None:
    """Return `tune.get_context().get_trial_id()`."""
    return get_context().get_trial_id()


def get_trial_name() -> str | None:
    """Return `tune.get_context().get_trial_name()`."""
    return get_context().get_trial_name()


def get_trial_dir() -> str | None:
    """Return `tune.get_context().get_trial_dir()`."""
    return get_context().get_trial_dir()


def get_trial_resources() -> PlacementGroupFactory | None:
    """Return `tune.get_context().get_trial_resources()`."""
    return get_context().get_trial_resources()
