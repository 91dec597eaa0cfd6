"""Classifies a task's exception, and converts it to the text that is stored."""

import contextlib
import errno
import os
import re
import signal

import runtime
from runtime.exceptions import RayTaskError, WorkerCrashedError
from tuner.core.records import Failure
from tuner.core.trial import Trial
from tuner.storage.files import make_directory, write_file
from tuner.worker.trial_task import TrialExited

_MIN_FREE_BYTES = 2**16
_EXHAUSTION_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
_MAX_TEXT_LENGTH = 20_000
_PACKAGE_PATTERN = re.escape(os.path.dirname(os.path.dirname(__file__)))
_TUNER_FRAME_PATTERN = re.compile(
    rf'^  File "{_PACKAGE_PATTERN}/worker/\w+\.py".*\n(?:    .*\n)*', re.MULTILINE
)


def describe_failure(error: BaseException, trial: Trial, launch_dir: str) -> Failure:
    """Return `error` as text. This also removes the tuner's frames from its traceback, and adds any hint."""
    if isinstance(error, RayTaskError):
        cause, message = error.cause, _format_error(error.cause)
        traceback = _TUNER_FRAME_PATTERN.sub("", error.traceback_str).rstrip()
        if hint := _get_path_hint(cause, trial.path, launch_dir):
            message, traceback = f"{message}\n{hint}", f"{traceback}\n{hint}"
        error.traceback_str = traceback
    else:
        cause, message = error, str(error)
        traceback = f"{type(error).__name__}: {message}"
    return Failure(type(cause).__name__, message[:_MAX_TEXT_LENGTH], traceback[-_MAX_TEXT_LENGTH:])


def _format_error(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"


def _get_path_hint(cause: BaseException, trial_dir: str, launch_dir: str) -> str | None:
    """Return a hint for a relative path. Libraries report missing files in many ways, so this parses the text."""
    text = _format_error(cause)[:1000]
    if not isinstance(cause, OSError) and not re.search(
        r"not found|no such|not exist|to open|n.t find", text, re.I
    ):
        return None
    filename = getattr(cause, "filename", None)
    quoted_paths = [single or double for single, double in re.findall(r"'([^']+)'|\"([^\"]+)\"", text)]
    words = [word.rstrip(".") for word in re.findall(r"[\w./-]+", text)]
    for path in [str(filename)] if filename else quoted_paths + words:
        path = path.removeprefix(f"{trial_dir}/")
        # A file that is to be written exists in neither directory, but its directory does.
        for relative_path in filter(None, (path, os.path.dirname(path))):
            launch_path = os.path.join(launch_dir, relative_path)
            if os.path.exists(launch_path) and not os.path.exists(os.path.join(trial_dir, relative_path)):
                return (
                    f"Hint: {relative_path!r} is in {launch_dir}, but each trial runs in its own directory. "
                    f"Use the absolute path {os.path.normpath(launch_path)!r}, or RunConfig(chdir=False)."
                )
    return None


def is_disk_full(failure: Failure, experiment_directory: str) -> bool:
    """Return whether a lack of disk space or quota caused `failure`, and so would fail other trials too."""
    # By text, since `shutil.Error` and many libraries drop the errno.
    if any(os.strerror(code) in failure.traceback for code in (errno.ENOSPC, errno.EDQUOT)):
        return True
    try:  # `torch.save` reports only that a write failed.
        status = os.statvfs(experiment_directory)
    except OSError:
        return False
    return status.f_blocks > 0 and status.f_bavail * status.f_frsize < _MIN_FREE_BYTES


def is_external_failure(error: BaseException) -> bool:
    """Return whether the task's process died, or ran out of descriptors or process slots."""
    if isinstance(error, RayTaskError):
        return isinstance(error.cause, OSError) and error.cause.errno in _EXHAUSTION_ERRNOS
    return isinstance(error, WorkerCrashedError)


def is_sigterm_error(error: BaseException) -> bool:
    """Return whether the task appears to have been ended by SIGTERM."""
    if isinstance(error, RayTaskError):
        return isinstance(error.cause, TrialExited) and bool(
            re.search(r"SIGTERM|\((143|15)\)", str(error.cause))
        )
    return isinstance(error, WorkerCrashedError) and error.signal == signal.SIGTERM


def write_error_files(trial: Trial, failure: Failure, error: BaseException) -> None:
    """Write error.txt and error.pkl if possible. The journal has the text too."""
    with contextlib.suppress(OSError, TypeError):
        make_directory(trial.path)
        text = f"Failure {trial.num_failures}\n{failure.traceback}\n\n"
        write_file(f"{trial.path}/error.txt", text.encode(errors="backslashreplace"), os.O_APPEND)
        write_file(f"{trial.path}/error.pkl", runtime.dumps(error))
