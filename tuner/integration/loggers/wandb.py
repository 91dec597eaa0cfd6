"""Weights & Biases: a run for each trial."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.core.trial import Trial
from tuner.errors import import_extra
from tuner.integration.loggers.scalars import get_parameters, get_scalars
from tuner.integration.loggers.tracker import TrackerCallback, Update, UpdateSender
from tuner.worker.session import get_context


class WandbLoggerCallback(TrackerCallback):
    """Logs each trial's config and reports to a W&B run. An unavailable server delays no trial.

    Args:
        project: The W&B project; by default WANDB_PROJECT_NAME, or W&B's own setting.
        group: The group of the runs; by default WANDB_GROUP_NAME, or the fit's name.
        api_key_file: A file that holds the API key.
        api_key: Sets WANDB_API_KEY. It is never stored.
        excludes: Metrics and parameters that are not logged.
        log_config: Whether to update the run's config when it ends, as population based training requires.
        upload_checkpoints: Whether to upload each trial's last checkpoint as an artifact.
        **init_options: Passed to `wandb.init`, such as `mode="offline"`.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: Sequence[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        **init_options: Any,
    ) -> None:
        super().__init__()
        self.project, self.group = project, group
        self.excludes = list(excludes or ())
        self.log_config, self.upload_checkpoints = log_config, upload_checkpoints
        self.init_options = init_options
        _set_api_key(api_key, api_key_file)

    def _create_sender(self, experiment_name: str) -> UpdateSender:
        wandb = import_extra("wandb", "wandb", "WandbLoggerCallback")
        return UpdateSender("W&B", _WandbConnection(wandb, self, experiment_name), is_connected=True)

    def _get_scalars(self, result: dict[str, Any]) -> dict[str, float]:
        return _exclude_names(get_scalars(result), self.excludes)


class _WandbConnection:
    def __init__(self, wandb: Any, options: WandbLoggerCallback, experiment_name: str) -> None:
        self._wandb, self._options = wandb, options
        self._group = options.group or os.environ.get("WANDB_GROUP_NAME") or experiment_name
        self._runs: dict[Trial, Any] = {}

    def connect(self) -> None:
        pass  # Each run connects by itself.

    def send_update(self, trial: Trial, update: Update) -> None:
        options = self._options
        parameters = _exclude_names(get_parameters(trial.config), options.excludes)
        if trial not in self._runs:
            os.makedirs(trial.path, exist_ok=True)
            default_options = {
                **_get_run_options(trial.trial_id, trial.name, self._group),
                "dir": trial.path,
                "config": parameters,
                "reinit": "create_new",
                # The console and the machine statistics would be the driver's, not the trial's.
                "settings": self._wandb.Settings(silent=True, console="off", x_disable_stats=True),
            }
            project = {"project": options.project} if options.project else {}
            self._runs[trial] = self._wandb.init(**default_options | project | options.init_options)
        run = self._runs[trial]
        for point in update.points:
            run.log({**point.scalars, "training_iteration": point.step})
        update.points.clear()
        if update.has_ended:
            if options.log_config:
                run.config.update(parameters, allow_val_change=True)
            if options.upload_checkpoints and trial.checkpoint:
                run.log_artifact(trial.checkpoint.path, name=f"checkpoint_{trial.trial_id}", type="model")
            self._runs.pop(trial).finish(exit_code=int(trial.status == Trial.ERROR))


def setup_wandb(
    config: dict[str, Any] | None = None,
    api_key: str | None = None,
    api_key_file: str | None = None,
    rank_zero_only: bool = True,
    **init_options: Any,
) -> Any:
    """Inside a trial, start a W&B run with `config`, and return it. `init_options` go to `wandb.init`."""
    wandb = import_extra("wandb", "wandb", "setup_wandb")
    if rank_zero_only and os.environ.get("RANK", "0") != "0":
        return wandb.init(mode="disabled")
    _set_api_key(api_key, api_key_file)
    context = get_context()
    group = os.environ.get("WANDB_GROUP_NAME") or context.get_experiment_name()
    default_options = _get_run_options(context.get_trial_id(), context.get_trial_name(), group)
    return wandb.init(
        **default_options
        | {"config": get_parameters(config or {}), "reinit": "finish_previous"}
        | init_options
    )


def _get_run_options(trial_id: str | None, trial_name: str | None, group: str | None) -> dict[str, Any]:
    """With the trial's id as its own, a resumed trial continues its run."""
    project = os.environ.get("WANDB_PROJECT_NAME")
    return {"id": trial_id, "name": trial_name, "group": group, "project": project, "resume": "allow"}


def _set_api_key(api_key: str | None, api_key_file: str | None) -> None:
    if api_key and api_key_file:
        raise ValueError("Pass api_key or api_key_file, not both.")
    if api_key := api_key or (api_key_file and Path(api_key_file).expanduser().read_text().strip()):
        os.environ["WANDB_API_KEY"] = api_key


def _exclude_names[T](values: dict[str, T], excluded_names: Sequence[str]) -> dict[str, T]:
    prefixes = tuple(f"{name}/" for name in excluded_names)
    return {name: value for name, value in values.items() if not f"{name}/".startswith(prefixes)}
