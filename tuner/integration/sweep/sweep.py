"""Converts a sweep file to the arguments of a `Tuner`."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import searchers
from tuner.core.callback import Callback
from tuner.core.config import FailureConfig, RunConfig, TuneConfig
from tuner.core.metrics import to_score
from tuner.core.schedulers import ASHAScheduler
from tuner.core.stoppers import Stopper
from tuner.core.trial import Trial
from tuner.errors import TuneError, format_suggestion
from tuner.integration.command.trainable import Command
from tuner.integration.sweep.document import Section, load_document, to_builtin
from tuner.integration.sweep.parameters import build_space
from tuner.worker.trainable import with_resources

_WANDB_KEYS = ("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap", "name")
_INERT_KEYS = ("project", "entity", "description", "controller")  # They describe a sweep on W&B's server.
_OWN_KEYS = (
    "resources", "storage_path", "metric_patterns", "shared_paths", "max_concurrent_trials", "max_failures",
    "time_budget_s", "trial_timeout_s", "seed",
)  # fmt: skip
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_MACROS = {
    "interpreter": "python",
    "args": "{args:assign}",
    "args_no_boolean_flags": "{args:flags}",
    "args_no_hyphens": "{args:hydra}",
    "args_append_hydra": "{args:hydra+}",
    "args_override_hydra": "{args:hydra++}",
    "args_json": "{config_json}",
    "args_json_file": "{config_file}",
}
_PRINTED_NUMBER = r"""['"]?\s*[=:]\s*['"]?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf)\b)"""
_UNLIMITED_ITERATIONS = 10**9
_MAX_INITIAL_FAILURES = 10


@dataclass(frozen=True)
class Sweep:
    """A search over `command`, to be run in `working_directory`."""

    working_directory: str
    command: Command
    trainable: Any
    param_space: dict[str, Any]
    tune_config: TuneConfig
    run_config: RunConfig


class TargetStopper(Stopper):
    """Stops the fit when any trial's `metric` reaches `target`."""

    def __init__(self, metric: str, mode: str, target: float) -> None:
        self.metric, self.mode, self.target = metric, mode, target
        self._is_reached = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        score = to_score(result.get(self.metric))
        self._is_reached |= score >= self.target if self.mode == "max" else score <= self.target
        return False

    def stop_all(self) -> bool:
        """Return whether the target was reached."""
        return self._is_reached


class InitialFailureGuard(Callback):
    """Aborts a sweep without `run_cap` whose program always fails, which would otherwise never end."""

    can_request_checkpoint = False

    def __init__(self) -> None:
        self._failure_count = 0

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Raise TuneError after `_MAX_INITIAL_FAILURES` failures in this fit, unless a trial has succeeded."""
        self._failure_count += 1
        if self._failure_count == _MAX_INITIAL_FAILURES and all(t.status != Trial.TERMINATED for t in trials):
            raise TuneError(
                f"{self._failure_count} trials have failed and none has succeeded, so the sweep has stopped. The last "
                f"error is in {trial.path}/error.txt. Fix it, and run the sweep again with --retry-failed."
            )


def load_sweep(path: str, run_cap: int | None = None, retry_failed: bool = False) -> Sweep:
    """Read the sweep file `path`. `run_cap` overrides the file's."""
    document = load_document(path).normalize_keys((*_WANDB_KEYS, *_OWN_KEYS, *_INERT_KEYS))
    method = document.get_keyword("method", ("grid", "random", "bayes"))
    metric, mode, target = _parse_metric(document)
    if metric is None and (method == "bayes" or document.get("early_terminate")):
        document.raise_error("method", "metric is missing, which method: bayes and early_terminate require.")
    program = document.get_value("program", str, None)
    # A W&B agent resolves the program against its own directory, which is usually the file's.
    is_beside_file = program and not os.path.exists(program) and Path(path).parent.joinpath(program).exists()
    working_directory = os.path.abspath(Path(path).parent if is_beside_file else os.curdir)
    command = _build_command(document, program, working_directory, metric)
    space = build_space(document.get_value("parameters", dict), is_grid=method == "grid")
    run_cap = document.get_value("run_cap", int, None) if run_cap is None else run_cap
    if run_cap is not None and run_cap < 1:
        document.raise_error("run_cap", f"run_cap must be at least 1, got {run_cap}.")
    search_options: dict[str, Any] = {"num_samples": run_cap or -1} | _parse_early_termination(
        document, method
    )
    if method == "grid":
        space, grid_options = _limit_grid(space, run_cap)
        search_options |= grid_options
    tune_config = TuneConfig(metric=metric, mode=mode, **search_options)
    run_config = RunConfig(
        document.get_value("name", str, None) or f"{Path(working_directory).name}-{Path(path).stem}",
        document.get_value("storage_path", str, None),
        stop=TargetStopper(metric, mode, target) if metric and mode and target is not None else None,
        callbacks=[InitialFailureGuard()] if tune_config.num_samples == -1 else None,
        resume=True,
        resume_errored=retry_failed,
    )
    trainable: Any = command
    for key in document.keys() & _OWN_KEYS:
        try:
            if key == "resources":
                trainable = with_resources(command, to_builtin(document.get_value(key, dict)))
            elif key == "max_failures":
                run_config.failure_config = FailureConfig(document.get_value(key, int))
            elif hasattr(tune_config, key):
                setattr(tune_config, key, document[key])
                tune_config.check()
        except (TypeError, ValueError) as error:
            document.raise_error(key, str(error))
    return Sweep(working_directory, command, trainable, space, tune_config, run_config)


def _parse_metric(document: Section) -> tuple[str | None, str | None, float | None]:
    """Return the metric's name, the mode and the target."""
    if document.get("metric") is None:
        return None, None, None
    metric = document.get_value("metric", dict).normalize_keys(("name", "goal", "target"))
    goal = metric.get_keyword("goal", ("minimize", "maximize", "minimise", "maximise", "min", "max"), "min")
    return metric.get_value("name", str), goal[:3], metric.get_value("target", float, None)


def _build_command(
    document: Section, program: str | None, working_directory: str, metric: str | None
) -> Command:
    def expand_part(index: int, part: str) -> str:
        if index % 2 and part in _MACROS:
            return _MACROS[part]
        if index % 2 and part == "program":
            part = document.get_value("program", str)
        elif index % 2 and part.startswith("envvar:"):
            if (variable := part.removeprefix("envvar:")) not in os.environ:
                document.raise_error("command", f"The environment variable {variable} is not set.")
            part = os.environ[variable]
        elif index % 2:
            if hint := format_suggestion(part, [*_MACROS, "program", "env"]):
                document.raise_error("command", f"There is no macro ${{{part}}}.{hint}")
            part = f"${{{part}}}"  # Such as a Hydra interpolation.
        return part.replace("{", "{{").replace("}", "}}")

    entries = [
        str(entry) for entry in document.get_value("command", list, _DEFAULT_COMMAND) if entry != "${env}"
    ]
    words = [
        "".join(map(expand_part, itertools.count(), re.split(r"\$\{([^{}]*)\}", entry))) for entry in entries
    ]
    program_path = Path(working_directory, program or "")
    if program and program.endswith(".py") and not program_path.exists():
        document.raise_error("program", f"{program} does not exist in {working_directory}.")
    calls_report = program_path.is_file() and re.search(
        rb"(?m)^\s*(import\s.*\b|from\s+)tuner\b", program_path.read_bytes()
    )
    fallback = (
        {metric: rf"(?<![\w/]){re.escape(metric)}{_PRINTED_NUMBER}"} if metric and not calls_report else None
    )
    patterns = to_builtin(document.get_value("metric_patterns", dict, None))
    shared_paths = list(map(str, document.get_value("shared_paths", list, [])))
    try:
        return Command(words, patterns, shared_paths, captures_wandb=True, fallback_metrics=fallback)
    except (TypeError, ValueError) as error:
        document.raise_error("command" if "command" in str(error) else "metric_patterns", str(error))


def _parse_early_termination(document: Section, method: str) -> dict[str, Any]:
    """Return the `scheduler` or `search_alg` option of TuneConfig."""
    if document.get("early_terminate") is None:
        return {"search_alg": searchers.CurveSearch()} if method == "bayes" else {}
    options = document.get_value("early_terminate", dict)
    options = options.normalize_keys(("type", "min_iter", "max_iter", "s", "eta", "strict"))
    options.get_keyword("type", ("hyperband",))
    reduction_factor = options.get_value("eta", float, 3)
    min_iteration, max_iteration = (
        options.get_value("min_iter", int, None),
        options.get_value("max_iter", int, None),
    )
    try:
        if min_iteration is None and max_iteration is not None and options.get("s") is not None:
            min_iteration = max(int(max_iteration / reduction_factor ** options.get_value("s", int)), 1)
        if method == "bayes":
            return {"search_alg": searchers.CurveSearch(max_iteration, grace_period=min_iteration or 0)}
        if min_iteration is None:
            options.raise_error("type", "hyperband requires min_iter, or max_iter and s.")
        scheduler = ASHAScheduler(
            max_t=max_iteration or _UNLIMITED_ITERATIONS,
            grace_period=min_iteration,
            reduction_factor=reduction_factor,
            stop_last_trials=False,
        )
    except (ValueError, ZeroDivisionError) as error:
        document.raise_error("early_terminate", str(error))
    return {"scheduler": scheduler}


def _limit_grid(space: dict[str, Any], run_cap: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the space and the TuneConfig options that run the grid's first `run_cap` points."""
    points = list(itertools.islice(generate_configs(space, TuneConfig()), run_cap + 1)) if run_cap else []
    if run_cap is None or len(points) <= run_cap:
        return space, {"num_samples": 1}
    return _replace_grids(space), {"search_alg": searchers.BasicVariantGenerator(points[:run_cap])}


def _replace_grids(space: Any) -> Any:
    if not isinstance(space, dict):
        return space
    if "grid_search" in space:
        return searchers.choice(space["grid_search"])
    return {name: _replace_grids(value) for name, value in space.items()}


def generate_configs(space: dict[str, Any], tune_config: TuneConfig) -> Iterator[dict[str, Any]]:
    """Yield the configs of a grid or random search, without running them."""
    search_alg = (
        tune_config.search_alg
        if isinstance(tune_config.search_alg, searchers.BasicVariantGenerator)
        else None
    )
    search = searchers.Search(space, search_alg, num_samples=tune_config.num_samples, seed=tune_config.seed)
    for index in itertools.count():
        suggestion = search.suggest(str(index))
        if not isinstance(suggestion, searchers.Suggestion):
            return
        yield suggestion.config
