"""The list of experiments that ran inside a trial. They may be stored anywhere, so the trial directory has it."""

import contextlib
import os

from tuner.errors import TuneError
from tuner.storage.files import open_inside, write_file
from tuner.storage.journal import has_journal

_LIST_FILE = ".nested-fits"  # Paths relative to the trial directory, each terminated by a zero byte.


def record_nested_fit(trial_directory: str, experiment_directory: str) -> None:
    """Add an experiment to the trial's list. A failure is ignored, since only reports use the list."""
    entry = os.fsencode(os.path.relpath(experiment_directory, trial_directory)) + b"\0"
    with contextlib.suppress(OSError):
        write_file(f"{trial_directory}/{_LIST_FILE}", entry, os.O_APPEND)


def list_nested_fits(trial_directory: str) -> list[str]:
    """Return the directories of the trial's nested experiments that still exist."""
    if not os.path.lexists(f"{trial_directory}/{_LIST_FILE}"):
        return []  # The usual case, without the cost of resolving links.
    try:
        with open_inside(os.path.dirname(trial_directory), f"{trial_directory}/{_LIST_FILE}") as file:
            paths = dict.fromkeys(os.fsdecode(file.read()).split("\0")[:-1])
    except OSError, TuneError:
        return []
    return list(filter(has_journal, (os.path.normpath(f"{trial_directory}/{path}") for path in paths)))
