"""MLflow: a run for each trial."""

import contextlib
import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tuner.core.trial import Trial
from tuner.errors import import_extra
from tuner.integration.loggers.scalars import get_parameters
from tuner.integration.loggers.tracker import TrackerCallback, Update, UpdateSender
from tuner.worker.session import get_context

_RUN_ID_FILE = ".mlflow-run"  # In the trial's directory, so that a resumed trial continues its run.
_MAX_NAME_LENGTH, _MAX_PARAMETER_LENGTH = 250, 6000  # From mlflow.utils.validation.
_RUN_STATUSES = {Trial.TERMINATED: "FINISHED", Trial.ERROR: "FAILED"}


class MLflowLoggerCallback(TrackerCallback):
    """Logs each trial's config and reports to an MLflow run. An unavailable server delays no trial.

    Args:
        tracking_uri: The tracking server or store; by default MLflow's own setting.
        registry_uri: The model registry.
        experiment_name: The MLflow experiment; by default the fit's name.
        tracking_token: Sets MLFLOW_TRACKING_TOKEN. It is never stored.
        tags: Tags for every run.
        save_artifact: Whether to upload the trial's directory when it ends.
        log_params_on_trial_end: Whether to log the final config, as population based training requires.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tracking_token: str | None = None,
        tags: Mapping[str, Any] | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        super().__init__()
        self.tracking_uri, self.registry_uri = tracking_uri, registry_uri
        self.experiment_name = experiment_name
        self.tags = {name: str(value) for name, value in (tags or {}).items()}  # create_run requires strings.
        self.save_artifact = save_artifact
        self.log_params_on_trial_end = log_params_on_trial_end
        if tracking_token:
            os.environ["MLFLOW_TRACKING_TOKEN"] = tracking_token

    def _create_sender(self, experiment_name: str) -> UpdateSender:
        mlflow = import_extra("mlflow", "mlflow", "MLflowLoggerCallback")
        for handler in logging.getLogger("mlflow").handlers:
            handler.addFilter(_is_outside_tracker)
        connection = _MLflowConnection(self, experiment_name)
        # A local store can't be unreachable, so its errors are the user's to fix before any trial runs.
        is_local = re.match(r"sqlite:|file:|[/.]", self.tracking_uri or mlflow.get_tracking_uri()) is not None
        if is_local:
            with _suppress_info_logs():
                connection.connect()
        return UpdateSender("MLflow", connection, is_connected=is_local)


def _is_outside_tracker(record: logging.LogRecord) -> bool:
    return threading.current_thread().name != "nestune-tracker"


@contextlib.contextmanager
def _suppress_info_logs() -> Iterator[None]:
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


class _MLflowConnection:
    def __init__(self, options: MLflowLoggerCallback, default_experiment_name: str) -> None:
        self._options = options
        name = options.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = name or default_experiment_name
        self._client: Any = None
        self._run_ids: dict[Trial, str] = {}
        self._trials_with_parameters: set[Trial] = set()
        self._metric_names = _NameTable()

    def connect(self) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient(self._options.tracking_uri, self._options.registry_uri)
        self._experiment_id = self._experiment_id or _get_or_create_experiment(
            self._client, self._experiment_name
        )

    def send_update(self, trial: Trial, update: Update) -> None:
        from mlflow.entities import Metric, Param, RunStatus

        if trial not in self._run_ids:
            self._run_ids[trial] = self._reopen_run(trial) or self._create_run(trial)
        run_id = self._run_ids[trial]
        is_config_final = not self._options.log_params_on_trial_end or (
            update.has_ended and trial.is_finished()
        )
        if is_config_final and trial not in self._trials_with_parameters:  # MLflow lets no parameter change.
            self._client.log_batch(
                run_id, params=[Param(*item) for item in _format_parameters(trial.config).items()]
            )
            self._trials_with_parameters.add(trial)
        metrics = [
            Metric(name, value, int(point.time * 1000), point.step)
            for point in update.points
            for name, value in zip(
                self._metric_names.translate(point.scalars), point.scalars.values(), strict=True
            )
        ]
        if metrics:
            self._client.log_batch(run_id, metrics=metrics)
            update.points.clear()  # A retry of the steps below must not send them again.
        if update.has_ended:
            if self._options.save_artifact:
                self._client.log_artifacts(run_id, trial.path)
            # MlflowClient.set_terminated would also print two links for each run.
            status = RunStatus.from_string(_RUN_STATUSES.get(trial.status, "KILLED"))
            self._client._tracking_client.store.update_run_info(run_id, status, int(time.time() * 1000), None)
            del self._run_ids[trial]

    def _create_run(self, trial: Trial) -> str:
        tags = {**self._options.tags, "trial_name": trial.name, "trial_id": trial.trial_id}
        run_id = str(self._client.create_run(self._experiment_id, tags=tags, run_name=trial.name).info.run_id)
        os.makedirs(trial.path, exist_ok=True)
        Path(trial.path, _RUN_ID_FILE).write_text(f"{self._experiment_id} {run_id}")
        return run_id

    def _reopen_run(self, trial: Trial) -> str | None:
        """Return the id of the run that an earlier fit created for `trial`, if it still exists."""
        from mlflow.exceptions import MlflowException

        try:
            experiment_id, _, run_id = Path(trial.path, _RUN_ID_FILE).read_text().partition(" ")
            if experiment_id != self._experiment_id:
                return None
            self._client.update_run(run_id, "RUNNING")
        except FileNotFoundError:
            return None
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            return None
        if self._client.get_run(run_id).data.params:
            self._trials_with_parameters.add(trial)
        return run_id


class _NameTable:
    """Maps names to those that MLflow accepts, distinct names to distinct ones."""

    def __init__(self) -> None:
        self._translations: dict[str, str] = {}

    def translate(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        new_names = [name for name in names if name not in self._translations]
        # A name that is valid as it is has the first claim.
        for name in sorted(new_names, key=lambda name: _sanitize_name(name) != name):
            translation = _sanitize_name(name)
            if translation in self._translations.values():
                checksum = zlib.crc32(name.encode(errors="backslashreplace"))
                translation = f"{translation[: _MAX_NAME_LENGTH - 9]}_{checksum:08x}"
            self._translations[name] = translation
        return [self._translations[name] for name in names]


def _sanitize_name(name: str) -> str:
    """Replace the characters, and the path components, that MLflow rejects."""
    parts = re.sub(r"[^\w ./-]", "_", name).split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else "_" for part in parts)[
        :_MAX_NAME_LENGTH
    ]


def _format_parameters(config: dict[str, Any]) -> dict[str, str]:
    parameters = get_parameters(config)
    values = (str(value).encode(errors="backslashreplace").decode() for value in parameters.values())
    names = _NameTable().translate(parameters)
    return {name: value[:_MAX_PARAMETER_LENGTH] for name, value in zip(names, values, strict=True)}


def _get_or_create_experiment(client: Any, name: str, artifact_location: str | None = None) -> str:
    from mlflow.exceptions import MlflowException

    if (experiment := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name, artifact_location))
        except MlflowException:
            if (
                experiment := client.get_experiment_by_name(name)
            ) is None:  # Else another process created it.
                raise
    if experiment.lifecycle_stage == "deleted":
        raise ValueError(
            f"The MLflow experiment {name!r} is deleted. Restore it, or pass another experiment_name."
        )
    return str(experiment.experiment_id)


def setup_mlflow(
    config: dict[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: dict[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """Inside a trial, start an MLflow run with `config` as its parameters, and return the `mlflow` module."""
    mlflow = import_extra("mlflow", "mlflow", "setup_mlflow")
    if rank_zero_only and os.environ.get("RANK", "0") != "0":
        from unittest.mock import MagicMock

        return MagicMock()
    context = get_context()
    if tracking_token:
        os.environ["MLFLOW_TRACKING_TOKEN"] = tracking_token
    # A relative URI, which MLflow's default is, must not give each trial's directory a store of its own.
    with contextlib.chdir(context.get_launch_dir() or os.curdir):
        uri = tracking_uri or mlflow.get_tracking_uri()
        if match := re.fullmatch(r"(sqlite:///|file:|)([^/:][^:]*)", uri):
            is_service = not match[1] and uri.startswith("databricks")
            uri = uri if is_service else match[1] + os.path.abspath(match[2])
        mlflow.set_tracking_uri(uri)
        if registry_uri:
            mlflow.set_registry_uri(registry_uri)
        client = mlflow.MlflowClient()
    name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or context.get_experiment_name()
    if experiment_id is None and name:
        if (
            experiment_name
            and not create_experiment_if_not_exists
            and client.get_experiment_by_name(name) is None
        ):
            raise ValueError(
                f"MLflow has no experiment {name!r}. Create it, or pass create_experiment_if_not_exists=True."
            )
        experiment_id = _get_or_create_experiment(client, name, artifact_location)
    mlflow.end_run()  # That of the previous trial, under reuse_actors.
    mlflow.start_run(experiment_id=experiment_id, run_name=run_name or context.get_trial_name(), tags=tags)
    mlflow.log_params(_format_parameters(config or {}))
    return mlflow
