"""What a fit inherits from the task or trial in which it runs."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import runtime
from tuner.core.naming import derive_seed
from tuner.core.records import Parent
from tuner.worker import session as sessions


class FitContext(NamedTuple):
    """Where a fit runs. Only `launch_directory` is set for a fit in the driver."""

    launch_directory: str
    parent: Parent | None = None
    seed: int | None = None  # Used if TuneConfig has none.
    origin: str | None = None  # Identifies this fit across the attempts of its task or trial.
    is_retry: bool = False


class _FitCounter:
    """Counts the fits that the current attempt of a task has started, by description."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._attempt: object = None
        self._counts: Counter[str] = Counter()

    def count_fit(self, attempt: object, description: str) -> int:
        with self._lock:
            if attempt != self._attempt:
                self._attempt = attempt
                self._counts.clear()
            self._counts[description] += 1
            return self._counts[description]


_fit_counter = _FitCounter()


def get_fit_context(describe_fit: Callable[[], str], experiment_name: str | None) -> FitContext:
    """Return the context of a fit that starts now. `describe_fit()` identifies it among the task's fits."""
    launch_directory, session = os.getcwd(), sessions.current_session
    if not runtime.in_worker():
        return FitContext(launch_directory)
    context, description = runtime.get_runtime_context(), describe_fit()
    parent = Parent(context.get_task_id())
    owner: tuple[object, ...] = (context.get_job_id(), parent.task_id)
    if session:
        assignment = session.assignment
        parent.experiment_path = runtime.files.home(os.path.dirname(assignment.directory))
        parent.trial_id = assignment.trial_id
        owner = (assignment.trial_id, os.path.basename(assignment.directory), assignment.config_json)
        description += f" after step {0 if session.starts_over else session.position}"
        if launch_directory == os.path.realpath(assignment.directory):
            launch_directory = session.setup.launch_dir
    launch_directory = runtime.files.home(launch_directory)
    attempt = (parent.task_id, context.attempt_number)
    seed = None
    if session and session.assignment.seed is not None:
        seed = derive_seed(session.assignment.seed, description, _fit_counter.count_fit(attempt, description))
    # Threads start their fits in any order, so only a name identifies those.
    if experiment_name is None and threading.current_thread() is not threading.main_thread():
        return FitContext(launch_directory, parent, seed)
    ordinal = _fit_counter.count_fit(attempt, f"{experiment_name}: {description}")
    origin = "".join(
        f"{derive_seed(owner, experiment_name, description, ordinal, half):08x}" for half in range(2)
    )
    is_retry = context.attempt_number > 0 or bool(session and session.assignment.ran_before)
    return FitContext(launch_directory, parent, seed, origin, is_retry)
