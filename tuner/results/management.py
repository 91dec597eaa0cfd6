"""Lists stored experiments, and deletes checkpoints, trials and experiments."""

import contextlib
import datetime
import fnmatch
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tuner.core import records as r
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.errors import TuneError, format_suggestion
from tuner.results.gc_pause import pause_gc
from tuner.results.loading import PathArgument, check_single_run, resolve_experiment, resolve_experiments
from tuner.results.ranking import (
    find_best_trial,
    get_fit_objective,
    get_trial_score,
    rank_configs,
    resolve_objective,
)
from tuner.results.tables import create_dataframe
from tuner.storage import directories
from tuner.storage.files import is_inside
from tuner.storage.journal import JOURNAL_FILE, JournalReader, create_still_running_error, read_last_fit
from tuner.storage.reading import apply_new_records, read_experiment
from tuner.storage.requests import REQUESTS_DIRECTORY, is_fit_running

if TYPE_CHECKING:
    import pandas

# What an experiment directory holds beside its trials and its journal. Anything else there is the user's.
_OWN_FILE_GLOBS = (
    f"{directories.OPTIONS_FILE}*",
    f"{directories.REEVALUATION_PREFIX}*",
    REQUESTS_DIRECTORY,
    "experiment_state-*.json",
    "searcher-[01].pkl",
    "callbacks.pkl*",
    "pbt_global.txt",
    "pbt_policy_*.txt",
)
_MAX_LISTED_PATHS = 40


class ExperimentSummary(NamedTuple):
    """One stored run. `state` is "running", "killed", "damaged", or the reason why its last fit ended."""

    name: str
    path: str
    state: str
    start_time: float
    trial_count: int
    metric: str | None
    best_score: float | None
    size_bytes: int


def summarize_experiments(path: PathArgument | None = None) -> list[ExperimentSummary]:
    """Summarize every run at or below `path`, or in the default storage directory, newest first."""
    if path is None:
        root = directories.get_storage_root()
        paths = list(directories.find_experiments(root))
    else:
        root, paths = resolve_experiments(path, all_runs=True)
    summaries = [_summarize_experiment(directory, os.path.relpath(directory, root)) for directory in paths]
    return sorted(summaries, key=lambda summary: -summary.start_time)


@pause_gc()
def _summarize_experiment(directory: str, name: str) -> ExperimentSummary:
    size_bytes = _measure_size(directory)
    try:
        state = read_experiment(directory)
    except TuneError, OSError:
        return ExperimentSummary(
            name, directory, "damaged", os.path.getmtime(directory), 0, None, None, size_bytes
        )
    status = state.end_reason or ("running" if is_fit_running(directory, state.fit.host) else "killed")
    objective = get_fit_objective(state.fit)
    best_trial = find_best_trial(state.trials, *objective) if objective else None
    best_score = get_trial_score(best_trial, *objective) if best_trial and objective else None
    trial_count = sum(not trial.is_removed for trial in state.trials)
    return ExperimentSummary(
        name, directory, status, state.created.time, trial_count, state.fit.metric, best_score, size_bytes
    )


def list_experiments(path: PathArgument | None = None) -> pandas.DataFrame:
    """Return a row for each run at or below `path`, newest first, with its state, best score and size."""
    summaries = summarize_experiments(path)
    columns = {name: [getattr(summary, name) for summary in summaries] for name in ExperimentSummary._fields}
    columns["start_time"] = list(map(datetime.datetime.fromtimestamp, columns["start_time"]))
    return create_dataframe(columns)


def format_size(size_bytes: int) -> str:
    """Return a size such as "1.5 GB"."""
    exponent = min((len(str(size_bytes)) - 1) // 3, 4)
    return f"{size_bytes / 1000**exponent:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[exponent]}"


def _measure_size(path: str) -> int:
    """Return the bytes at or below `path`, without following links. Files may vanish meanwhile."""
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.lstat(path).st_size
        return sum(_measure_size(f"{path}/{name}") for name in os.listdir(path))
    return 0


@dataclass
class DeletionPlan:
    """What a prune or a removal would delete. Nothing is deleted until `execute`."""

    directory: str
    subject: str
    paths: list[str]
    records: list[r.Record]
    journal_size: int

    @cached_property
    def size_bytes(self) -> int:
        """The size of `paths`."""
        return sum(map(_measure_size, self.paths))

    def describe(self) -> str:
        """Return a heading and the paths, one on each line."""
        if not self.paths and not self.records:
            return f"There is nothing to delete in {self.directory}."
        lines = [f"This deletes {self.subject} ({format_size(self.size_bytes)}) from {self.directory}:"]
        lines += [f"  {os.path.relpath(path, self.directory)}" for path in self.paths[:_MAX_LISTED_PATHS]]
        if len(self.paths) > _MAX_LISTED_PATHS:
            lines.append(f"  and {len(self.paths) - _MAX_LISTED_PATHS} more")
        return "\n".join(lines)

    def execute(self) -> None:
        """Record the change in the journal, then delete. Raises TuneError if the experiment runs or has changed."""
        journal_path = f"{self.directory}/{JOURNAL_FILE}"
        if not os.path.isfile(journal_path):
            raise TuneError(f"{self.directory} has no journal any more, so nothing was deleted.")
        with contextlib.closing(directories.lock_experiment(self.directory)) as journal:
            if os.path.getsize(journal_path) != self.journal_size:
                raise TuneError(f"{self.directory} has changed since this deletion was planned. Try again.")
            _check_paths(self.directory, self.paths)
            if self.records:
                journal.append_after_recovery(self.records)
            for path in self.paths:
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                elif os.path.lexists(path):
                    os.unlink(path)
        if journal_path in self.paths:
            with contextlib.suppress(OSError):  # The user's own files, or other experiments, stay.
                os.rmdir(self.directory)


def _check_paths(directory: str, paths: Iterable[str]) -> None:
    for path in paths:
        parent = os.path.dirname(path)
        if parent != directory and not is_inside(directory, parent):
            raise TuneError(
                f"{parent} is a symbolic link that leads out of {directory}, so nothing was deleted."
            )
        if parent == directory and not os.path.islink(path):
            for nested in directories.find_experiments(path):
                if (fit := read_last_fit(nested)) and is_fit_running(nested, fit.host):
                    raise create_still_running_error(nested)


@pause_gc()
def _read_idle_experiment(experiment: str | os.PathLike[str], exact: bool) -> tuple[ExperimentState, int]:
    """Return the state that the journal alone describes, since new records may refer only to that."""
    directory = os.path.abspath(experiment) if exact else resolve_experiment(experiment)
    journal_size = os.path.getsize(f"{directory}/{JOURNAL_FILE}")
    state = apply_new_records(JournalReader(directory))
    if not state.end_reason and is_fit_running(directory, state.fit.host):
        raise create_still_running_error(directory)
    return state, journal_size


def _get_needed_checkpoint_paths(trials: Iterable[Trial]) -> set[str]:
    """Return the checkpoints that `trials` would continue from. A clone's belongs to another trial."""
    checkpoints = (c for t in trials for c in (t.checkpoint, t.pending_clone and t.pending_clone.checkpoint))
    return {checkpoint.path for checkpoint in checkpoints if checkpoint}


def plan_prune(
    experiment: str | os.PathLike[str],
    keep: int = 1,
    metric: str | None = None,
    mode: str | None = None,
    *,
    exact: bool = False,
) -> DeletionPlan:
    """Plan to delete the checkpoints of all finished trials but the best `keep`. Repeats of a config count as one.

    With `exact`, `experiment` is a run's own directory, and not a name that stands for its newest run.
    """
    if not isinstance(keep, int) or isinstance(keep, bool) or keep < 0:
        raise ValueError(f"keep must be a number of trials, 0 or more, got {keep!r}.")
    state, journal_size = _read_idle_experiment(experiment, exact)
    kept_trials = {trial for trial in state.trials if not trial.is_finished()}
    if keep:
        objective = resolve_objective(state.fit, metric, mode)
        if not (ranked_configs := rank_configs(state.trials, objective)):
            raise ValueError(
                f"No trial of {state.path} has a score for {objective.metric!r}, so there are no best trials "
                "to keep. Check the metric's name, or pass keep=0 to delete all checkpoints."
            )
        kept_trials.update(trial for repeats in ranked_configs[:keep] for trial in repeats)
    needed_paths = _get_needed_checkpoint_paths(kept_trials)
    checkpoints = [
        checkpoint
        for trial in state.trials
        if trial not in kept_trials
        for checkpoint in trial.checkpoints.values()
        if checkpoint.path not in needed_paths
    ]
    records: list[r.Record] = [r.Deleted(time.time(), saved.trial_id, saved.name) for saved in checkpoints]
    paths = [checkpoint.path for checkpoint in checkpoints if os.path.lexists(checkpoint.path)]
    return DeletionPlan(state.path, f"{len(paths)} checkpoints", paths, records, journal_size)


def plan_removal(
    experiment: str | os.PathLike[str],
    trials: str | int | Sequence[str | int] | None = None,
    *,
    exact: bool = False,
) -> DeletionPlan:
    """Plan to delete `trials`, given by id, name, directory or number, or else the whole experiment."""
    state, journal_size = _read_idle_experiment(experiment, exact)
    if trials is None:
        names = os.listdir(state.path)
        own_names = {name for pattern in _OWN_FILE_GLOBS for name in fnmatch.filter(names, pattern)}
        paths = [trial.path for trial in state.trials if os.path.lexists(trial.path)]
        # The journal goes last, so that an interrupted removal can be repeated.
        paths += [f"{state.path}/{name}" for name in (*sorted(own_names), JOURNAL_FILE)]
        return DeletionPlan(state.path, "the whole experiment", paths, [], journal_size)
    selected = _find_trials(state, [trials] if isinstance(trials, str | int) else trials)
    others = (trial for trial in state.trials if not trial.is_finished() and trial not in selected)
    needed_paths = _get_needed_checkpoint_paths(others)
    for trial in selected:
        if needed_paths.intersection(checkpoint.path for checkpoint in trial.checkpoints.values()):
            raise TuneError(
                f"An unfinished trial continues from a checkpoint of trial {trial.trial_id}. "
                "Finish the experiment first, or remove that trial too."
            )
    records: list[r.Record] = [r.Removed(time.time(), trial.trial_id) for trial in selected]
    paths = [trial.path for trial in selected if os.path.lexists(trial.path)]
    return DeletionPlan(state.path, f"{len(selected)} trials", paths, records, journal_size)


def _find_trials(state: ExperimentState, keys: Sequence[str | int]) -> dict[Trial, None]:
    trials_by_key: dict[str, list[Trial]] = {}
    for trial in state.trials:
        if not trial.is_removed:
            for alias in {trial.trial_id, trial.name, os.path.basename(trial.path), str(trial.index)}:
                trials_by_key.setdefault(alias, []).append(trial)
    selected: dict[Trial, None] = {}
    for key in map(str, keys):
        matches = trials_by_key.get(key) or trials_by_key.get(os.path.basename(key.rstrip("/")), [])
        if not matches:
            raise ValueError(
                f"{state.path} has no trial {key!r}.{format_suggestion(key, state.trials_by_id)}"
            )
        if len(matches) > 1:
            raise ValueError(
                f"{len(matches)} trials match {key!r}. Give an id, such as {matches[0].trial_id}."
            )
        selected[matches[0]] = None
    return selected


def confirm_and_execute(
    plans: Sequence[DeletionPlan], yes: bool, print_text: Callable[[str], object] = print
) -> list[str]:
    """Print `plans`, ask unless `yes` is set, and execute them. Returns the deleted paths."""
    print_text("\n".join(plan.describe() for plan in plans))
    if not (plans := [plan for plan in plans if plan.paths or plan.records]):
        return []
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()) and "ipykernel" not in sys.modules:
            raise TuneError(
                "Nothing was deleted, because there is no terminal to confirm on. Pass yes=True or --yes."
            )
        if input("Delete? [y/N] ").strip().lower() not in ("y", "yes"):
            return []
    for plan in plans:
        plan.execute()
    return [path for plan in plans for path in plan.paths]


def prune_checkpoints(
    experiment: str | os.PathLike[str],
    keep: int = 1,
    *,
    metric: str | None = None,
    mode: str | None = None,
    yes: bool = False,
) -> list[str]:
    """Delete the checkpoints of all finished trials but the best `keep`, after confirmation. Returns their paths."""
    return confirm_and_execute([plan_prune(experiment, keep, metric, mode)], yes)


def remove_trials(
    experiment: str | os.PathLike[str], trials: str | int | Sequence[str | int], *, yes: bool = False
) -> list[str]:
    """Delete trials, given by id, name, directory or number, after confirmation. Returns their directories."""
    if trials is None:
        raise TypeError("trials must name the trials to remove. For all of them, use remove_experiment().")
    return confirm_and_execute([plan_removal(experiment, trials)], yes)


def remove_experiment(experiment: str | os.PathLike[str], *, yes: bool = False) -> list[str]:
    """Delete an experiment's trials and records after confirmation, and return the deleted paths."""
    check_single_run(experiment)
    return confirm_and_execute([plan_removal(experiment)], yes)
