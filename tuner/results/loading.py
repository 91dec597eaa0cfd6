"""Resolves names, paths and globs to stored experiments, and loads them into one table."""

import glob
import os
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tuner.core.metrics import flatten_dict
from tuner.errors import format_suggestion
from tuner.results.gc_pause import pause_gc
from tuner.results.grid import warn_if_incomplete
from tuner.results.ranking import find_best_trial, get_fit_objective, resolve_objective
from tuner.results.tables import Row, build_table, iter_trial_rows
from tuner.storage.directories import (
    find_experiments,
    get_named_path,
    get_storage_root,
    is_exact_path,
    list_runs,
)
from tuner.storage.journal import has_journal, read_header
from tuner.storage.reading import read_experiment

if TYPE_CHECKING:
    import pandas

type PathArgument = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MAX_LISTED_NAMES = 5


@pause_gc()
def load(
    path: PathArgument,
    *,
    best: bool = False,
    metric: str | None = None,
    mode: str | None = None,
    all_runs: bool = False,
) -> pandas.DataFrame:
    """Return a row for each trial of each experiment at or below `path`. This runs none of their code.

    `path` is a directory, a name below the default storage directory, a glob, or a list of these. A name that
    was run more than once stands for its newest run, unless `all_runs` is set. `is_best` marks each
    experiment's best trial, by its own metric and mode unless others are given; `best` keeps only those rows.
    """
    root, directories = resolve_experiments(path, all_runs=True)
    names = dict(zip(directories, directories if all_runs else map(get_named_path, directories), strict=True))
    if not all_runs:
        directories = _select_newest_runs(directories)
        if older_runs := sorted(names.keys() - set(directories)):
            warnings.warn(
                f"Left out {len(older_runs)} earlier runs of names that were run again: "
                f"{_format_names(older_runs)}. Pass all_runs=True to load them too.",
                stacklevel=3,
            )
    rows: list[Row] = []
    unscored_names = []
    for directory in directories:
        state = read_experiment(directory)
        trials = [trial for trial in state.trials if not trial.is_removed]
        objective = get_fit_objective(state.fit)
        if best or metric or mode:
            try:
                objective = resolve_objective(state.fit, metric, mode)
            except ValueError as error:
                raise ValueError(f"{directory}: {error}") from None
        best_trial = find_best_trial(trials, *objective) if objective else None
        name = os.path.relpath(names[directory], root)
        source = {"experiment": name, **flatten_dict(state.fit.tags, "tags/")}
        if best and best_trial:
            warn_if_incomplete(best_trial)
        if not trials or (best and not best_trial):
            unscored_names.append(name)
            rows.append(({}, {}, {**source, "is_best": False}))
        for trial, (report, config, details) in zip(
            trials, iter_trial_rows(trials, state.fit, objective), strict=True
        ):
            if trial is best_trial or not best:
                rows.append((report, config, {**details, **source, "is_best": trial is best_trial}))
    if unscored_names:
        message = f"No trial has a score in {_format_names(unscored_names)}, so each has one empty row."
        warnings.warn(message, stacklevel=3)
    return build_table(rows).to_dataframe()


def _format_names(names: list[str]) -> str:
    remainder = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + remainder


def resolve_experiments(path: PathArgument, *, all_runs: bool = False) -> tuple[str, list[str]]:
    """Return the directory that names are relative to, and the experiments at or below `path`.

    A list keeps its order; each of its entries is sorted naturally. Unless `all_runs` is set, a name that was
    run more than once yields only its newest run.
    """
    patterns = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not patterns:
        raise ValueError("path is an empty list. Give at least one experiment.")
    storage_root = get_storage_root()
    roots, directories = [], {}
    for pattern in patterns:
        matches, experiments = _resolve_pattern(
            os.path.expanduser(pattern), storage_root, is_exact_path(pattern)
        )
        roots += [
            storage_root if f"{m}/".startswith(f"{storage_root}/") else os.path.dirname(m) for m in matches
        ]
        directories.update(dict.fromkeys(sorted(experiments, key=_get_natural_key)))
    return os.path.commonpath(roots), list(directories) if all_runs else _select_newest_runs(directories)


def resolve_experiment(path: str | os.PathLike[str]) -> str:
    """Return the directory of the one experiment that `path` names: its newest run, if it is a name."""
    _, directories = resolve_experiments(path)
    outermost = [d for d in directories if not d.startswith(f"{directories[0]}/")]
    if len(outermost) > 1:
        raise ValueError(f"{path} holds {len(outermost)} experiments. Name one, such as {directories[0]}.")
    return directories[0]


def check_single_run(path: str | os.PathLike[str]) -> None:
    """Raise ValueError if `path` is both the directory of one run and the name of a newer one."""
    newest_run = resolve_experiment(path)
    named_path = get_named_path(newest_run)
    if named_path != newest_run and named_path in resolve_experiments(path, all_runs=True)[1]:
        raise ValueError(
            f"{path} is the directory of the first run with this name, and also stands for the newest run. "
            f"Pass {named_path}/. for the first, or {newest_run} for the newest."
        )


def _resolve_pattern(pattern: str, storage_root: str, is_exact: bool) -> tuple[list[str], list[str]]:
    """Return the paths that `pattern` matches, and every run at or below them.

    Unless `is_exact`, the later runs of their names are included.
    """
    bases = list(dict.fromkeys([os.getcwd(), storage_root]))
    candidates = list(dict.fromkeys(os.path.normpath(os.path.join(base, pattern)) for base in bases))
    alternatives = [[candidate] for candidate in candidates]  # A literal name wins over a glob.
    if glob.escape(pattern) != pattern:
        for base in bases:
            matches = glob.glob(pattern, root_dir=base, recursive=True)
            alternatives.append([os.path.normpath(os.path.join(base, match)) for match in matches])
    for matches in alternatives:
        runs = {run for match in matches for run in (match, *(() if is_exact else list_runs(match)))}
        if experiments := {directory for run in runs for directory in find_experiments(run)}:
            return matches, list(experiments)
    hint = next(filter(None, map(_suggest_directory, candidates)), "")
    raise FileNotFoundError(f"There is no experiment in {' or '.join(candidates)}.{hint}")


def _select_newest_runs(directories: Iterable[str]) -> list[str]:
    runs_by_name: dict[str, list[str]] = {}
    for directory in directories:
        runs_by_name.setdefault(get_named_path(directory), []).append(directory)
    return [
        runs[0] if len(runs) == 1 else max(runs, key=_read_creation_time) for runs in runs_by_name.values()
    ]


def _read_creation_time(directory: str) -> float:
    return header.time if (header := read_header(directory)) else 0.0


def _get_natural_key(path: str) -> list[list[str | int]]:
    """Compare digits by their value, so that w2 comes before w10."""
    return [
        [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", component))]
        for component in path.split("/")
    ]


def _suggest_directory(path: str) -> str:
    """Return a sentence that offers a directory similar to the first component of `path` that is missing."""
    parent, name = os.path.split(path)
    if os.path.isdir(path) and has_journal(parent):
        return f" Did you mean {parent!r}?"
    while not os.path.isdir(parent):
        parent, name = os.path.split(parent)
    names = sorted(entry.name for entry in os.scandir(parent) if entry.is_dir() and entry.name != name)
    if dated_names := [other for other in names if other.startswith(f"{name}_")]:
        return f" Did you mean {dated_names[-1]!r}?"
    return "" if os.path.exists(path) else format_suggestion(name, names)
