"""The states of a worker, from the command to fork it until its resources are released. No side effects."""

from enum import StrEnum, auto


class WorkerState(StrEnum):
    """A worker is created for an attempt, so it has one in the first two states."""

    FORKING = auto()
    FORKING_CANCELLED = auto()  # To be killed as soon as it has a pid.
    RUNNING = auto()
    IDLE = auto()
    EXITING = auto()  # Takes no more tasks, but one that it has may still finish.
    FINISHED = auto()  # Its last result is withheld until the process has exited and flushed its files.
    KILLED = auto()
    CLEANING_UP = auto()  # The process is dead; its orphans are being killed and its files synchronized.
    RELEASING = auto()  # The outcome has been reported; its GPUs are at the barrier.
    RELEASED = auto()


class WorkerEvent(StrEnum):
    """What can happen to a worker."""

    FORKED = auto()
    TASK_ASSIGNED = auto()
    TASK_FINISHED = auto()
    LAST_TASK_FINISHED = auto()  # After this task the worker must not be reused.
    EXIT_REQUESTED = auto()
    KILL_REQUESTED = auto()
    DISCONNECTED = auto()
    EXIT_TIMED_OUT = auto()
    PROCESS_ENDED = auto()  # It has exited, has died with its fork server, or was never created.
    CLEANED_UP = auto()
    GPUS_RELEASED = auto()


class WorkerAction(StrEnum):
    """What the worker pool must do in a transition."""

    REGISTER_PROCESS = auto()
    REPORT_START = auto()
    REPORT_RESULT = auto()
    WITHHOLD_RESULT = auto()
    ADD_TO_IDLE = auto()
    REMOVE_FROM_IDLE = auto()
    SEND_EXIT = auto()
    START_EXIT_TIMER = auto()
    START_DISCONNECT_TIMER = auto()
    WARN_OF_BLOCKED_EXIT = auto()
    KILL = auto()
    CLEAN_UP = auto()
    REPORT_OUTCOME = auto()
    RELEASE_RESOURCES = auto()


type Transition = tuple[WorkerState, tuple[WorkerAction, ...]]


def _build_transitions() -> dict[WorkerState, dict[WorkerEvent, Transition]]:
    S, E, A = WorkerState, WorkerEvent, WorkerAction
    kill: Transition = S.KILLED, (A.KILL,)
    clean_up: Transition = S.CLEANING_UP, (A.CLEAN_UP,)
    finish: Transition = S.FINISHED, (A.WITHHOLD_RESULT, A.SEND_EXIT, A.START_EXIT_TIMER)

    def ignore(state: WorkerState, *events: WorkerEvent) -> dict[WorkerEvent, Transition]:
        return dict.fromkeys(events, (state, ()))

    requests = E.EXIT_REQUESTED, E.KILL_REQUESTED
    return {
        S.FORKING: {
            E.FORKED: (S.RUNNING, (A.REGISTER_PROCESS, A.REPORT_START)),
            E.EXIT_REQUESTED: (S.FORKING_CANCELLED, ()),
            E.KILL_REQUESTED: (S.FORKING_CANCELLED, ()),
            E.PROCESS_ENDED: clean_up,
        },
        S.FORKING_CANCELLED: {
            E.FORKED: (S.KILLED, (A.REGISTER_PROCESS, A.REPORT_START, A.KILL)),
            E.PROCESS_ENDED: clean_up,
            **ignore(S.FORKING_CANCELLED, *requests),
        },
        S.RUNNING: {
            E.TASK_FINISHED: (S.IDLE, (A.REPORT_RESULT, A.ADD_TO_IDLE)),
            E.LAST_TASK_FINISHED: finish,
            E.EXIT_REQUESTED: (S.EXITING, (A.SEND_EXIT, A.START_EXIT_TIMER)),
            E.KILL_REQUESTED: kill,
            # Nearly always it is exiting. If it has only closed its socket, it can never answer.
            E.DISCONNECTED: (S.EXITING, (A.START_DISCONNECT_TIMER,)),
            E.PROCESS_ENDED: clean_up,
        },
        S.IDLE: {
            E.TASK_ASSIGNED: (S.RUNNING, (A.REMOVE_FROM_IDLE, A.REPORT_START)),
            E.EXIT_REQUESTED: (S.EXITING, (A.REMOVE_FROM_IDLE, A.SEND_EXIT, A.START_EXIT_TIMER)),
            E.KILL_REQUESTED: (S.KILLED, (A.REMOVE_FROM_IDLE, A.KILL)),
            E.DISCONNECTED: (S.EXITING, (A.REMOVE_FROM_IDLE, A.START_DISCONNECT_TIMER)),
            E.PROCESS_ENDED: (S.CLEANING_UP, (A.REMOVE_FROM_IDLE, A.CLEAN_UP)),
        },
        S.EXITING: {
            E.TASK_FINISHED: finish,
            E.LAST_TASK_FINISHED: finish,
            E.EXIT_REQUESTED: (S.EXITING, (A.START_EXIT_TIMER,)),
            E.KILL_REQUESTED: kill,
            E.DISCONNECTED: (S.EXITING, (A.START_DISCONNECT_TIMER,)),
            E.EXIT_TIMED_OUT: kill,
            E.PROCESS_ENDED: clean_up,
        },
        S.FINISHED: {
            E.EXIT_REQUESTED: (S.FINISHED, (A.START_EXIT_TIMER,)),
            E.KILL_REQUESTED: kill,
            E.EXIT_TIMED_OUT: (S.KILLED, (A.WARN_OF_BLOCKED_EXIT, A.KILL)),
            E.PROCESS_ENDED: clean_up,
            **ignore(S.FINISHED, E.DISCONNECTED),
        },
        S.KILLED: {
            E.PROCESS_ENDED: clean_up,
            # A result that arrives after the kill is dropped, because the task's files may be incomplete.
            **ignore(
                S.KILLED, *requests, E.TASK_FINISHED, E.LAST_TASK_FINISHED, E.DISCONNECTED, E.EXIT_TIMED_OUT
            ),
        },
        S.CLEANING_UP: {
            E.CLEANED_UP: (S.RELEASING, (A.REPORT_OUTCOME,)),
            **ignore(S.CLEANING_UP, *requests),
        },
        S.RELEASING: {
            E.GPUS_RELEASED: (S.RELEASED, (A.RELEASE_RESOURCES,)),
            **ignore(S.RELEASING, *requests),
        },
        S.RELEASED: {},
    }


TRANSITIONS = _build_transitions()
# The states in which the worker's pid belongs to a process that has not been reaped.
LIVE_STATES = frozenset(
    [WorkerState.RUNNING, WorkerState.IDLE, WorkerState.EXITING, WorkerState.FINISHED, WorkerState.KILLED]
)


class WorkerLifecycle:
    """The state machine of one worker."""

    __slots__ = ("state",)

    def __init__(self) -> None:
        self.state = WorkerState.FORKING

    def handle_event(self, event: WorkerEvent) -> tuple[WorkerAction, ...]:
        """Change the state, and return the actions to execute in order. Raises ValueError if `event` is invalid."""
        try:
            self.state, actions = TRANSITIONS[self.state][event]
        except KeyError:
            raise ValueError(f"A worker in the state {self.state} cannot handle the event {event}.") from None
        return actions
