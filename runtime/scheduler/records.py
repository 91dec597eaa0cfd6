"""The scheduler's records of tasks, attempts and actors."""

from collections import deque
from collections.abc import Hashable, Sequence
from enum import StrEnum, auto

from msgspec import Struct, field

from runtime.protocol.program import Program
from runtime.protocol.records import (
    ActorOptions,
    CallSite,
    ResourceRequest,
    TaskOptions,
    Value,
    make_failure,
)


class TaskState(StrEnum):
    """The values appear in `runtime.state()`. `tasks.TRANSITIONS` lists the allowed changes."""

    WAITING = "waiting"  # For its arguments; an actor call also waits until it is sent.
    QUEUED = "queued"  # For resources.
    RUNNING = "running"
    EVICTED = "evicted"  # An actor whose instance is pickled, with no process.
    ENDED = "ended"


class ActorPhase(StrEnum):
    """The state of an actor's process."""

    UNAVAILABLE = auto()  # There is no process, or it is in the constructor, or it is being killed.
    READY = auto()
    EVICTING = auto()  # It has been asked to pickle its instance and exit.
    EXITING = auto()  # It has been asked to exit permanently.


class CancelScope(StrEnum):
    """What a cancellation applies to."""

    TASK = auto()
    DESCENDANTS = auto()  # Also the child tasks that it submits before it ends.


class ErrorRecord(Struct, eq=False, gc=False):
    """An error that is printed if all the objects that contain it are freed unread."""

    error: Value
    object_count: int = 0
    is_handled: bool = False


class Allocation(Struct, frozen=True, gc=False):
    """The machine and GPUs that a request is assigned."""

    machine_id: int
    gpu_ids: tuple[str, ...] = ()
    gpu_fraction: int = 0  # Of each GPU.


class Task(Struct, eq=False):
    """A function call, an actor's lifetime or an actor call. `id` is the id of its first result."""

    id: int
    options: TaskOptions
    request: ResourceRequest  # Starts as `options.resources`, and grows after a GPU out-of-memory error.
    has_stream: bool  # Its submitter receives its events: it has an inbox, or is a generator.
    arguments: Value
    dependencies: tuple[int, ...]
    site: CallSite
    submitter_id: int
    sequence_number: int
    root_number: int  # The `sequence_number` of its root task.
    priority: int
    depth: int = 0
    parent: Task | None = None  # The task or actor whose process submitted it.
    parent_call: Task | None = None  # If `parent` is an actor, the call that submitted it.
    children: set[Task] | None = None  # The unfinished tasks whose `parent` or `parent_call` this is.
    state: TaskState = TaskState.WAITING
    program: Program = Program("")
    program_id: int = 0
    pinned_ids: tuple[int, ...] = ()
    missing_argument_count: int = 0
    attempt: Attempt | None = None  # Until that attempt has an outcome. Always None for an actor call.
    actor: Actor | None = None  # The actor that this task is, or calls.
    attempt_count: int = 0
    retry_count: int = 0
    lost_machine_count: int = 0
    cancel_scope: CancelScope | None = None
    is_error_observed: bool = False  # It was unfinished in a `get` that raised another task's error.
    peak_memory: int = 0  # Of the last attempt.
    peak_gpu_memory: int | None = None  # Over all attempts.
    queued_at: float = 0.0
    scheduling_class_key: Hashable = None
    queue_entry_id: int = 0  # 0 unless it is queued.
    is_active: bool = False  # It runs unblocked, or queues for a resource.
    active_child_count: int = 0  # Children that are active or have an active descendant.
    reserved_resources: frozenset[str] = frozenset()  # Those it has lacked while first in its class.
    max_other_attempts: int | None = None  # On its machine. Set once it has been preempted for memory.

    def __repr__(self) -> str:
        return f"<{self.label} {self.id:x}: {self.state}>"

    @property
    def order(self) -> tuple[int, int, int, int]:
        """The sort key of the queue: lower starts first."""
        return -self.priority, self.root_number, -self.depth, self.sequence_number

    @property
    def is_actor(self) -> bool:
        """Whether this is an actor's lifetime, not a function call or an actor call."""
        return self.options.actor is not None

    @property
    def is_dormant(self) -> bool:
        """Whether it is an evictable actor with no calls, which takes free resources but delays nothing."""
        return self.actor is not None and self.actor.options.evictable and not self.actor.calls

    @property
    def result_ids(self) -> Sequence[int]:
        """The ids of the objects that it produces."""
        result_count = self.options.num_returns
        return range(self.id, self.id + result_count) if result_count > 1 else (self.id,)

    @property
    def host_attempt(self) -> Attempt | None:
        """The attempt whose process runs it: for an actor call, the actor's."""
        return self.actor.task.attempt if self.actor else self.attempt

    @property
    def label(self) -> str:
        """Its kind and name, for messages."""
        kind = "actor" if self.is_actor else "call" if self.options.method else "task"
        return f"{kind} {self.options.name}"

    def make_cancelled_error(self) -> Value:
        """Return the result of this task when it is cancelled."""
        return make_failure("TaskCancelledError", f"The {self.label} was cancelled.")

    def consume_retry(self) -> bool:
        """Use one of `max_retries`. Return False if none is left, or if the task is cancelled."""
        if self.cancel_scope or 0 <= self.options.max_retries <= self.retry_count:
            return False
        self.retry_count += 1
        return True

    def count_unfinished_ancestors(self) -> int:
        """Return its depth without the ancestors that have ended."""
        ancestor_count, ancestor = 0, self.parent
        while ancestor:
            ancestor_count += ancestor.state is not TaskState.ENDED
            ancestor = ancestor.parent
        return ancestor_count

    def get_children(self) -> list[Task]:
        """Return its unfinished children in submission order."""
        return sorted(self.children or (), key=lambda child: child.sequence_number)

    def get_descendants(self, include_actors: bool) -> list[Task]:
        """Return its unfinished descendants in submission order, optionally without actors' subtrees."""
        descendants: set[Task] = set()
        pending = [self]
        while pending:
            for child in pending.pop().children or ():
                if child not in descendants and (include_actors or not child.is_actor):
                    descendants.add(child)
                    pending.append(child)
        return sorted(descendants, key=lambda task: task.sequence_number)


class Attempt(Struct, eq=False):
    """One execution of a task or actor. It holds its allocation until its processes have exited."""

    id: int
    task: Task
    request: ResourceRequest
    allocation: Allocation
    client_id: int | None = None  # None until it has a process.
    is_waiting: bool = False  # In `get`, `wait` or the like.
    is_blocked: bool = False  # Waiting, or resumed too recently to count as running. Its CPUs are released.
    last_wait_time: float = -1.0
    open_question_count: int = 0  # Questions to its submitter that have no answer yet.
    asked_at: float = 0.0  # Since when it has had an open question.
    paused_deadline: float | None = None  # Its timeout, which is not a timer while a question is open.
    has_outcome: bool = False  # Only `ResourcesReleased` is still to come.
    kill_reason: Value | None = None  # Set once the scheduler has asked to kill it.
    is_preempted: bool = False  # It ends through no fault of its own, and runs again without using a retry.
    has_shared_gpu: bool = False  # It is limited to a fraction of a GPU.
    pinned_ids: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"<attempt {self.id} of {self.task!r}>"

    @property
    def is_exiting(self) -> bool:
        """Whether it has an outcome, or has been asked to exit."""
        actor = self.task.actor
        return self.has_outcome or self.kill_reason is not None or (actor is not None and actor.is_exiting)

    @property
    def will_end(self) -> bool:
        """Whether it ends without anything else having to start."""
        return self.is_exiting or not (self.is_blocked or self.task.is_actor)


class Actor(Struct, eq=False):
    """An actor and its calls. It outlives `task` while a handle can still call it."""

    task: Task
    options: ActorOptions
    phase: ActorPhase = ActorPhase.UNAVAILABLE
    calls: dict[int, Task] = {}  # Every unfinished call.
    # By caller: the calls of a serial actor from the first one whose arguments are not ready.
    held_calls: dict[int, deque[Task]] = {}
    ready_calls: deque[Task] = field(default_factory=deque)  # Ended calls are skipped lazily.
    sent_calls: dict[int, Task] = {}
    restart_count: int = 0
    last_used_time: float = 0.0
    saved_state: Value | None = None  # The pickled instance, while it is evicted.
    eviction_error: str = ""  # Why it cannot be evicted.
    death_cause: Value | None = None  # Once set, every call fails with this.
    death_record: ErrorRecord | None = None  # Set if the actor died unexpectedly.

    def __repr__(self) -> str:
        return f"<{self.phase} {self.task!r}>"

    @property
    def is_ready(self) -> bool:
        """Whether calls can be sent to its process."""
        return self.phase is ActorPhase.READY

    @property
    def is_exiting(self) -> bool:
        """Whether its process has been asked to exit, permanently or for eviction."""
        return self.phase is ActorPhase.EVICTING or self.phase is ActorPhase.EXITING

    @property
    def is_serial(self) -> bool:
        """Whether it runs one call at a time, in each caller's order."""
        return self.options.max_concurrency == 1 and not self.options.is_async
