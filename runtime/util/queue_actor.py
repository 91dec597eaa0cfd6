"""The actor behind `Queue`, in its own module so that importing the runtime doesn't import asyncio."""

import asyncio
from typing import Any


class QueueActor:
    """Several items are added or removed only with timeout=0: all of them, or none."""

    def __init__(self, maxsize: int) -> None:
        self._queue: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    async def put(self, items: list[Any], timeout: float | None) -> bool:
        """Return whether the items were added within `timeout`."""
        queue = self._queue
        if queue.maxsize <= 0 or queue.qsize() + len(items) <= queue.maxsize:
            for item in items:
                queue.put_nowait(item)
            return True
        if timeout == 0:
            return False
        try:
            await asyncio.wait_for(queue.put(items[0]), timeout)
        except TimeoutError:
            return False
        return True

    async def get(self, count: int, timeout: float | None) -> list[Any] | None:
        """Return `count` items, or None after `timeout`."""
        if count <= self._queue.qsize():
            return [self._queue.get_nowait() for _ in range(count)]
        try:
            return None if timeout == 0 else [await asyncio.wait_for(self._queue.get(), timeout)]
        except TimeoutError:
            return None

    async def get_size(self) -> int:
        """Return the number of items."""
        return self._queue.qsize()
