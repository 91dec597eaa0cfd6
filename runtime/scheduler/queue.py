"""Queued tasks, grouped in scheduling classes so that placement tests only the first task of each."""

from collections.abc import Hashable
from functools import lru_cache
from heapq import heapify, heappop, heappush
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from runtime.protocol.records import MEMORY, ResourceRequest
from runtime.scheduler.records import Task

_PRECISION_STEP = 2  # Bits. A split divides a class in at most four.


class QueueEntry(Struct, order=True, gc=False):
    """A heap entry, which is stale once `id` differs from `task.queue_entry_id`. It starts with `task.order`."""

    negated_priority: int
    root_number: int
    negated_depth: int
    sequence_number: int
    id: int
    task: Task


class SchedulingClass:
    """Queued instances of one function whose requests are equal, except for similar memory sizes.

    Sizes are compared by their `precision` leading bits. With exact sizes, tasks that each request their
    own would each have a class, and every placement round would take time in proportion to the queue.
    """

    def __init__(self, key: Hashable, precision: int, request: ResourceRequest) -> None:
        self.key = key
        self.precision = precision
        self.min_request = request  # A lower bound on the requests of its tasks.
        self.size = 0
        self._heap: list[QueueEntry] = []

    def get_first_entry(self) -> QueueEntry:
        """Return the entry of the task that is next in order."""
        while (entry := self._heap[0]).id != entry.task.queue_entry_id:
            heappop(self._heap)
        return entry

    def get_tasks(self, max_count: int | None = None) -> list[Task]:
        """Return all its tasks in order, or about `max_count` from near the front."""
        entries = self._heap if max_count is None else self._heap[: 2 * max_count]
        return [entry.task for entry in sorted(entries) if entry.id == entry.task.queue_entry_id][:max_count]

    def add(self, task: Task) -> None:
        """Add a task that has a new `queue_entry_id`."""
        heappush(self._heap, QueueEntry(*task.order, task.queue_entry_id, task))
        self.size += 1
        if task.request is not self.min_request and task.request != self.min_request:
            self.min_request = _get_lower_bound(task.request, self.min_request)

    def discard_stale_entry(self) -> None:
        """Account for a removed task. Its entry stays until it is first, or until most entries are stale."""
        self.size -= 1
        if len(self._heap) > 2 * self.size + 64:
            self._heap = [entry for entry in self._heap if entry.id == entry.task.queue_entry_id]
            heapify(self._heap)


class TaskQueue:
    """The tasks and actors that wait for resources."""

    def __init__(self) -> None:
        self.classes: dict[Hashable, SchedulingClass] = {}
        self._entry_ids = count(1)

    def add(self, task: Task, precision: int = 1) -> None:
        """Add `task` to its scheduling class."""
        rounded_request = _round_sizes(task.request, precision)
        key = (
            rounded_request,
            precision,
            task.program.code,
            task.depth,
            task.max_other_attempts,
            task.is_dormant,
        )
        scheduling_class = self.classes.get(key)
        if scheduling_class is None:
            scheduling_class = self.classes[key] = SchedulingClass(key, precision, task.request)
        task.scheduling_class_key, task.queue_entry_id = scheduling_class.key, next(self._entry_ids)
        scheduling_class.add(task)

    def remove(self, task: Task) -> None:
        """Remove a queued task."""
        scheduling_class = self.classes[task.scheduling_class_key]
        task.scheduling_class_key, task.queue_entry_id = None, 0
        scheduling_class.discard_stale_entry()
        if not scheduling_class.size:
            del self.classes[scheduling_class.key]

    def split(self, scheduling_class: SchedulingClass) -> None:
        """Regroup the class's tasks by more bits of their sizes, so that large ones don't hide small ones."""
        for task in scheduling_class.get_tasks():
            self.remove(task)
            self.add(task, scheduling_class.precision + _PRECISION_STEP)

    def get_first_tasks(self) -> list[Task]:
        """Return the first task of each scheduling class, in order."""
        entries = sorted(scheduling_class.get_first_entry() for scheduling_class in self.classes.values())
        return [entry.task for entry in entries]

    def check_invariants(self, queued_tasks: set[Task]) -> None:
        """Assert that the classes contain exactly `queued_tasks`, under their current order."""
        assert queued_tasks == {task for group in self.classes.values() for task in group.get_tasks()}
        for scheduling_class in self.classes.values():
            tasks, min_request = scheduling_class.get_tasks(), scheduling_class.min_request
            assert 0 < scheduling_class.size == len(tasks)
            assert tasks == sorted(tasks, key=lambda task: task.order)
            assert len({task.is_dormant for task in tasks}) == 1
            assert all(_get_lower_bound(task.request, min_request) == min_request for task in tasks)


@lru_cache(maxsize=256)
def _round_sizes(request: ResourceRequest, precision: int) -> ResourceRequest:
    def round_down(size: int) -> int:
        shift = max(0, size.bit_length() - precision)
        return size >> shift << shift

    others = tuple(
        (name, round_down(amount) if name == MEMORY else amount) for name, amount in request.others
    )
    return replace(request, others=others, gpu_memory=round_down(request.gpu_memory))


def _get_lower_bound(first: ResourceRequest, second: ResourceRequest) -> ResourceRequest:
    """Return the smaller sizes of two requests of one scheduling class."""
    others = tuple(map(min, first.others, second.others, strict=True))
    return replace(first, others=others, gpu_memory=min(first.gpu_memory, second.gpu_memory))
