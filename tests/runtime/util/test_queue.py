"""`runtime.util.queue`."""

import pytest

import runtime as ray
from runtime.exceptions import RayActorError
from runtime.util.queue import Empty, Full, Queue


def test_queue_is_bounded_and_carries_references(two_cpus):
    queue = Queue(maxsize=2)
    with pytest.raises(Empty):
        queue.get(timeout=0.01)
    queue.put_nowait_batch([None, ray.put(1)])
    with pytest.raises(Full):
        queue.put_nowait(3)
    assert (queue.full(), queue.qsize(), queue.get(), ray.get(queue.get()), queue.empty()) == (
        True,
        2,
        None,
        1,
        True,
    )


def test_shutdown_fails_later_calls(two_cpus):
    queue = Queue()
    queue.shutdown(force=True)
    with pytest.raises(RayActorError):
        queue.put(1)
