"""Creates, locks and finds experiment directories."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator

from runtime import files
from tuner.core.metrics import format_date
from tuner.core.records import Created
from tuner.core.state import ExperimentState
from tuner.errors import TuneError
from tuner.storage.files import is_inside, make_directory, write_file
from tuner.storage.journal import (
    JOURNAL_FILE,
    JournalWriter,
    create_still_running_error,
    has_journal,
    read_header,
)
from tuner.storage.nested_fits import list_nested_fits
from tuner.storage.requests import wait_for_heartbeat

OPTIONS_FILE = "tuner.pkl"
REEVALUATION_PREFIX = ".reevaluation-"  # Of a subdirectory that holds the experiment's reevaluation.

_DATED_SUFFIX = re.compile(r"_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_[0-9a-f]{8}\Z")


class ExactRunPath(str):
    """The directory of a name's first run. As a plain string it would stand for the name's newest run."""

    __slots__ = ()


def is_exact_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` stands for its own directory, as `results/name/.` does, and not for a newer run."""
    return isinstance(path, ExactRunPath) or os.path.basename(path) == os.curdir


def get_storage_root(storage_path: str | os.PathLike[str] | None = None) -> str:
    """Return the absolute path of `storage_path`, or of the default storage directory."""
    path = os.fspath(storage_path or os.environ.get("NESTUNE_STORAGE") or "~/nestune_results")
    path = path.removeprefix("file://")
    if "://" in path:
        scheme = path.partition("://")[0]  # The rest may hold a password.
        raise ValueError(f"storage_path is a {scheme}:// URL, not a directory. Use a local or mounted one.")
    return files.local(path)


def open_journal(directory: str, *, new: bool) -> JournalWriter:
    """Lock the experiment for writing. With `new`, raises FileExistsError if `directory` already holds one."""
    try:
        make_directory(directory)
        if new:
            files.pull(directory, only=OPTIONS_FILE)
            if os.path.exists(f"{directory}/{OPTIONS_FILE}"):
                raise FileExistsError(directory)  # Ray's experiments have no journal.
            files.reserve(f"{directory}/{JOURNAL_FILE}")
        return JournalWriter(directory, new=new)
    except FileExistsError:
        raise
    except OSError as error:
        raise TuneError(
            f"Cannot store the experiment in {directory}: {error.strerror}. "
            "Choose another directory with RunConfig(storage_path=..., name=...)."
        ) from error


def is_owned_by_other_user(directory: str) -> bool:
    """Return whether another user wrote the files that a resume would unpickle."""
    paths = filter(os.path.lexists, (f"{directory}/{JOURNAL_FILE}", f"{directory}/{OPTIONS_FILE}"))
    other_uids = {os.lstat(path).st_uid for path in paths} - {0, os.geteuid()}
    if other_uids:
        import tempfile

        # Some mounts remap the owner of our own files.
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=directory) as probe:
            other_uids.discard(os.fstat(probe.fileno()).st_uid)
    return bool(other_uids)


def lock_experiment(directory: str) -> JournalWriter:
    """Become the writer of a stored experiment. Raises TuneError if a fit is running it."""
    if wait_for_heartbeat(directory):
        raise create_still_running_error(directory)
    return open_journal(directory, new=False)


def lock_for_resume(directory: str) -> JournalWriter:
    """Like `lock_experiment`, but also refuses another user's experiment."""
    if is_owned_by_other_user(directory):
        raise TuneError(
            f"{directory} is another user's experiment, and resuming would run code that is stored in it. "
            "Give this run another name or, if you trust the directory, resume your own copy of it."
        )
    return lock_experiment(directory)


def check_trial_directories(state: ExperimentState) -> None:
    """Raise TuneError if a resumed fit would write or delete through a link that leaves the experiment."""
    with os.scandir(state.path) as entries:  # One listing is much faster than a query for each trial.
        has_links = any(entry.is_symlink() for entry in entries)
    for trial in state.trials if has_links else ():
        if os.path.islink(trial.path) and not is_inside(state.path, trial.path):
            raise TuneError(
                f"Cannot resume {state.path}, because {trial.path} is a symbolic link that leads out of it. "
                "Put the trial directory itself there."
            )


def format_dated_path(directory: str, token: str, now: float) -> str:
    """Return the path of a run that cannot use `directory` itself."""
    return f"{directory}_{format_date(now)}_{token[:8]}"


def create_experiment(requested_path: str, *, exact: bool, token: str, now: float) -> JournalWriter:
    """Create an experiment at `requested_path` if `exact` is set and it is free, otherwise at its dated path."""
    if exact:
        with contextlib.suppress(FileExistsError):
            return open_journal(requested_path, new=True)
    while True:
        try:
            return open_journal(format_dated_path(requested_path, token, now), new=True)
        except FileExistsError:
            token = os.urandom(4).hex()


def create_resumable_experiment(directory: str) -> JournalWriter:
    """Create an experiment at exactly `directory`, where `resume=True` found none."""
    try:
        return open_journal(directory, new=True)
    except FileExistsError:
        cause = (
            "another run has just created an experiment there"
            if has_journal(directory)
            else f"it has a {OPTIONS_FILE} but no {JOURNAL_FILE}: the journal was deleted, or Ray wrote it"
        )
        raise TuneError(f"Cannot resume {directory}, because {cause}. Give this run another name.") from None


def _read_trusted_header(directory: str) -> Created | None:
    """Return None for a damaged experiment, so that it does not stand in the way of its neighbors."""
    try:
        return read_header(directory) if has_journal(directory) else None
    except OSError, TuneError:
        return None


def _list_siblings(path: str, dated_glob: str) -> Iterator[tuple[str, Created]]:
    """Yield the experiment at `path`, and those beside it whose names match `dated_glob`."""
    parent, name = os.path.split(path)
    for pattern in (glob.escape(name), dated_glob):
        files.pull(parent, only=f"{pattern}/{JOURNAL_FILE}")
        for sibling in glob.glob(pattern, root_dir=parent, include_hidden=True):
            if header := _read_trusted_header(f"{parent}/{sibling}"):
                yield f"{parent}/{sibling}", header


def find_earlier_attempts(requested_path: str, origin: str) -> list[str]:
    """Return the experiments that earlier attempts of this nested fit created, newest first."""
    candidates = sorted(_list_siblings(requested_path, f"*{origin[:8]}"), key=lambda pair: -pair[1].time)
    return [
        path for path, header in candidates if header.origin == origin and not is_owned_by_other_user(path)
    ]


def get_named_path(directory: str) -> str:
    """Return the path that the run's name stands for: `directory` without the suffix of a reused name."""
    stem = _DATED_SUFFIX.sub("", directory)
    header = _read_trusted_header(directory) if stem != directory else None
    # A run without a name is named after its dated directory, and so is no rerun of anything.
    is_rerun = header and os.path.basename(os.path.normpath(header.name)) == os.path.basename(stem)
    return stem if is_rerun else directory


def list_runs(named_path: str) -> list[str]:
    """Return the directories of the runs that were given the name at `named_path`, oldest first."""
    siblings = _list_siblings(named_path, f"{glob.escape(os.path.basename(named_path))}_[0-9]*-*_*-*_*")
    runs = [(header.time, path) for path, header in siblings if named_path in (path, get_named_path(path))]
    return [path for _, path in sorted(runs)]


def find_newest_run(named_path: str) -> str:
    """Return the directory of the newest run with this name, or `named_path` if there is none."""
    return [named_path, *list_runs(named_path)][-1]


def find_experiments(root: str) -> Iterator[str]:
    """Yield every experiment at or below `root`, also behind symbolic links and inside trial directories."""
    visited_inodes = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        status = os.stat(directory)
        if (status.st_dev, status.st_ino) in visited_inodes:
            subdirectories.clear()
            continue
        visited_inodes.add((status.st_dev, status.st_ino))
        if JOURNAL_FILE in names:
            if has_journal(directory) and os.path.getsize(f"{directory}/{JOURNAL_FILE}"):
                yield directory
            subdirectories[:] = [name for name in subdirectories if _may_hold_experiment(directory, name)]
        # A link to another disk is followed, but not one to an ancestor, which would add its whole tree.
        subdirectories[:] = sorted(name for name in subdirectories if not _links_upward(directory, name))


def _may_hold_experiment(experiment_directory: str, name: str) -> bool:
    path = f"{experiment_directory}/{name}"
    if os.path.exists(f"{path}/params.json"):  # Walking every trial's checkpoints would be slow.
        return any(nested.startswith(f"{path}/") for nested in list_nested_fits(path))
    return not name.startswith(REEVALUATION_PREFIX)


def _links_upward(directory: str, name: str) -> bool:
    return os.path.islink(f"{directory}/{name}") and is_inside(f"{directory}/{name}", directory)


def write_summary(state: ExperimentState) -> None:
    """Write Ray's `experiment_state-<date>.json`, for users' scripts. nestune never reads it."""
    trials = [
        {"trial_id": trial.trial_id, "status": trial.status, "folder": trial.path.rpartition("/")[2]}
        for trial in state.trials
        if not trial.is_removed
    ]
    summary = {"name": state.created.name, "end_reason": state.end_reason, "trials": trials}
    path = f"{state.path}/experiment_state-{format_date(state.created.time)}.json"
    write_file(path, json.dumps(summary).encode())
