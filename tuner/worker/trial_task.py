"""A trial's task, from its start to its end."""

import contextlib
import os
import pickle
from collections.abc import Mapping
from types import GeneratorType
from typing import Any

import runtime
from tuner.core.metrics import DEFAULT_METRIC, to_plain_data
from tuner.core.records import Command
from tuner.storage.checkpoint_store import CHECKPOINT_GLOB
from tuner.storage.files import make_directory, write_file
from tuner.worker import session as sessions
from tuner.worker.child_channel import ADDRESS_VARIABLE, serve_children
from tuner.worker.class_loop import run_class
from tuner.worker.messages import (
    Assignment,
    AssignmentRequest,
    TrialSetup,
    TrialTaskResult,
    UsesReplica,
    decode_assignment,
    encode_message,
)
from tuner.worker.session import Channel, Session, TrialExit
from tuner.worker.trainable import BoundTrainable


class TrialExited(RuntimeError):
    """The trainable called `sys.exit` with an error code, or a library did so for it."""


def trial_task(
    trainable: BoundTrainable,
    setup: TrialSetup,
    encoded_assignment: bytes | Assignment,
    parameters: Any = None,
) -> bytes | TrialTaskResult:
    """Run one trial. This is the remote function of every trial's task."""
    assignment = decode_assignment(encoded_assignment)
    if runtime.get_runtime_context().attempt_number > 0:
        answer = runtime.ask(AssignmentRequest())
        if isinstance(answer, str):
            raise RuntimeError(answer)
        if answer is None:
            return TrialTaskResult(False)
        assignment = answer
    if parameters:
        trainable = BoundTrainable(trainable.code, parameters, None)
    if runtime.files.is_away():
        _use_local_replica(assignment)
    return encode_message(run_trial(trainable, setup, assignment, runtime))


def _use_local_replica(assignment: Assignment) -> None:
    """On a machine that does not share the experiment's directory, point `assignment` to a replica."""
    driver_directory = assignment.directory.rpartition("/")[0]
    if (replica := runtime.files.local(driver_directory)) == driver_directory:
        return
    runtime.send(UsesReplica())
    assignment.directory = replica + assignment.directory.removeprefix(driver_directory)
    if assignment.ran_before:
        runtime.files.pull(assignment.directory, skip=CHECKPOINT_GLOB)
    if assignment.checkpoint:
        assignment.checkpoint = replica + assignment.checkpoint.removeprefix(driver_directory)
        runtime.files.pull(assignment.checkpoint)


def run_trial(
    trainable: BoundTrainable, setup: TrialSetup, assignment: Assignment, channel: Channel
) -> TrialTaskResult:
    """Run the trainable in this process, with `channel` as its connection to the fit."""
    _prepare_directory(assignment)
    outer_session = sessions.current_session
    # A worker stays in the trial's directory, for the trial's atexit handlers.
    outer_directory = None if channel is runtime else os.getcwd()
    session = sessions.current_session = Session(setup, assignment, channel, trainable.is_class)
    try:
        serve_children(sessions.handle_child_request)
        if setup.chdir:
            os.chdir(assignment.directory)
        if assignment.seed is not None:
            runtime.seed_generators(assignment.seed)
        _run_to_exit(trainable, session)
        if session.command in (None, Command.STOP):
            session.finish()
        return TrialTaskResult(session.command is None, session.unsent_report)
    finally:
        sessions.current_session = outer_session
        session.log.close()
        if outer_directory:
            os.chdir(outer_directory)
            if outer_session is None:
                os.environ.pop(ADDRESS_VARIABLE, None)
        session.push_replicas()  # Before the task ends, so that a failed push is the trial's error.


def _prepare_directory(assignment: Assignment) -> None:
    directory, config = assignment.directory, assignment.config
    make_directory(directory)
    write_file(f"{directory}/params.json", assignment.config_json.encode())
    try:
        pickled = pickle.dumps(config) if assignment.is_config_json else runtime.dumps(config)
    except TypeError:
        return  # params.pkl is optional, and a config with a live handle cannot be stored.
    write_file(f"{directory}/params.pkl", pickled)


def _run_to_exit(trainable: BoundTrainable, session: Session) -> None:
    try:
        if trainable.is_class:
            run_class(trainable, session)
        else:
            _run_function(trainable, session)
    except TrialExit:
        pass
    except SystemExit as exit:
        # Subclasses are how libraries such as Lightning exit on a signal, without a code.
        if not session.command and (type(exit) is not SystemExit or exit.code not in (0, None)):
            raise TrialExited(f"The trainable raised {type(exit).__name__}({exit.code!r}).") from exit
    except Exception:
        # When one child exits on a command, its peers and the trainable that waits for them usually fail.
        if not session.has_commanded_child:
            raise


def _run_function(trainable: BoundTrainable, session: Session) -> None:
    output = trainable(session.assignment.config)
    if isinstance(output, GeneratorType):
        with contextlib.closing(output):
            for value in output:
                if value is not None:
                    session.report(to_metrics(value, trainable), None)
    elif output is not None and not session.command:
        session.report(to_metrics(output, trainable), None, is_last=True)


def to_metrics(output: Any, trainable: BoundTrainable) -> Mapping[str, Any]:
    """Return the report for a value that `trainable` returned or yielded."""
    if type(output) is dict or isinstance(output, Mapping):
        return output
    if isinstance(number := to_plain_data(output, 1), int | float):
        return {DEFAULT_METRIC: number}
    raise ValueError(
        f"{trainable.__name__} returned or yielded a {type(output).__name__}. "
        "A trainable returns or yields a dict of metrics, a number, or nothing."
    )
