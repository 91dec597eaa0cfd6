"""Stores checkpoints in a trial directory atomically, and deletes those that the journal does not list."""

import os
import re
from collections.abc import Callable

from runtime import files
from tuner.core.trial import Trial
from tuner.errors import TuneError
from tuner.storage.checkpoint import Checkpoint
from tuner.storage.files import open_inside, sync_tree, write_file
from tuner.storage.line_file import FALLBACK_PREFIX, get_log_path, is_tuner_log
from tuner.storage.trial_log import EARLIER_RESULTS_FILE, PROGRESS_FILE, RESULT_FILE, read_unrecorded_reports

CHECKPOINT_GLOB = "*checkpoint_" + "[0-9]" * 6
# A reported directory with this prefix, directly inside the trial directory, is moved instead of copied.
STAGING_PREFIX = ".saving_"

_PARTIAL_DIRECTORY = ".checkpoint.partial"
# The names of the checkpoints that the tuner has created. They tell its directories from the trainable's.
_INDEX_FILE = ".checkpoints"
_NAME_PATTERN = rf"(?:{FALLBACK_PREFIX})?checkpoint_[0-9]{{6,20}}"


class CheckpointStore:
    """Creates one trial's checkpoints. With `durable`, each is on the disk before an older one is deleted."""

    def __init__(self, trial_directory: str, next_number: int, durable: bool) -> None:
        self._directory = trial_directory
        self._next_number = next_number
        self._durable = durable
        self._own_names: set[str] | None = None
        self._prefix = ""

    def save(self, write: Callable[[str], object]) -> str:
        """Call `write` with an empty directory, and return the name that the directory is then given."""
        import shutil  # It imports three compression libraries, which would enlarge every fork server.

        partial_path = f"{self._directory}/{_PARTIAL_DIRECTORY}"
        shutil.rmtree(partial_path, ignore_errors=True)  # Left by a killed attempt.
        os.mkdir(partial_path)
        try:
            write(partial_path)
            name = self._reserve_name()
            os.rename(partial_path, f"{self._directory}/{name}")
            if self._durable:
                sync_tree(f"{self._directory}/{name}")
        except BaseException:
            shutil.rmtree(partial_path, ignore_errors=True)
            raise
        return name

    def copy(self, checkpoint: Checkpoint) -> str:
        """Store a copy of `checkpoint`, and return its directory's name."""
        with checkpoint.as_directory() as source:
            return self.save(lambda target: self._transfer_tree(os.path.realpath(source), target))

    def _transfer_tree(self, source: str, target: str) -> None:
        import shutil

        trial_directory = os.path.realpath(self._directory)
        experiment_directory = os.path.dirname(trial_directory)

        def list_ignored_names(directory: str, names: list[str]) -> set[str]:
            """A source that contains the trial directory would otherwise be copied into itself."""
            if directory == trial_directory:
                return self._list_tuner_files()
            return {name for name in names if os.path.join(directory, name) == experiment_directory}

        if os.path.dirname(source) == trial_directory and os.path.basename(source).startswith(STAGING_PREFIX):
            os.replace(source, target)
        else:
            shutil.copytree(source, target, ignore=list_ignored_names, dirs_exist_ok=True)
        os.chmod(target, os.stat(trial_directory).st_mode)  # A temporary directory is private to its owner.
        top_name = os.path.relpath(source, trial_directory).partition("/")[0]
        if re.fullmatch(_NAME_PATTERN, top_name) and top_name not in self._get_own_names():
            self._prefix = FALLBACK_PREFIX

    def _list_tuner_files(self) -> set[str]:
        log_paths = (get_log_path(self._directory, name) for name in (RESULT_FILE, PROGRESS_FILE))
        log_names = map(os.path.basename, filter(is_tuner_log, log_paths))
        fixed_names = (_PARTIAL_DIRECTORY, _INDEX_FILE, EARLIER_RESULTS_FILE, "stdout", "stderr")
        return {*fixed_names, *log_names, *self._get_own_names()}

    def _get_own_names(self) -> set[str]:
        if self._own_names is None:
            self._own_names = _read_index(self._directory)
        return self._own_names

    def _reserve_name(self) -> str:
        own_names = self._get_own_names()
        while True:
            name = f"{self._prefix}checkpoint_{self._next_number:06d}"
            if name in own_names:
                self._next_number += 1
            elif not os.path.lexists(f"{self._directory}/{name}"):
                break
            elif self._prefix:
                self._next_number += 1
            else:
                # The trainable numbers its own directories like ours, and would overwrite any higher number.
                self._prefix = FALLBACK_PREFIX
        # Listed before it exists, so that a kill at any later moment leaves a recognizable orphan.
        write_file(f"{self._directory}/{_INDEX_FILE}", f"{name}\n".encode(), os.O_APPEND)
        own_names.add(name)
        self._next_number += 1
        return name


def _read_index(trial_directory: str) -> set[str]:
    path = f"{trial_directory}/{_INDEX_FILE}"
    if not os.path.lexists(path):
        return set()
    try:
        with open_inside(os.path.dirname(trial_directory), path) as file:
            return set(re.findall(rf"(?m)^{_NAME_PATTERN}$", file.read().decode(errors="replace")))
    except OSError, TuneError:
        return set()


def delete_orphaned_checkpoints(trial: Trial) -> None:
    """Delete what a kill left of checkpoints that were never reported, or whose deletion was recorded."""
    try:
        names = os.listdir(trial.path)
    except OSError:
        return
    unlisted_names = _read_index(trial.path) - trial.checkpoints.keys() if _INDEX_FILE in names else set()
    orphan_names = [
        name
        for name in names
        if name in unlisted_names or name.startswith((_PARTIAL_DIRECTORY, STAGING_PREFIX))
    ]
    if orphan_names and not os.path.islink(trial.path):
        unrecorded_reports, _ = read_unrecorded_reports(trial)  # A resume will record their checkpoints.
        pending_names = {report.checkpoint.directory for report in unrecorded_reports if report.checkpoint}
        for name in set(orphan_names) - pending_names:
            files.remove(f"{trial.path}/{name}")
