"""A first-in, first-out queue that tasks and actors can share."""

from collections.abc import Iterable
from queue import Empty, Full
from typing import Any

from runtime.api.actors import kill
from runtime.api.decorator import remote
from runtime.api.options import parse_integer
from runtime.api.refs import get

__all__ = ["Empty", "Full", "Queue"]


class Queue:
    """A queue in an actor, which lives while any copy of this object does. `maxsize=0` means no limit."""

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        from runtime.util.queue_actor import QueueActor

        self.maxsize = maxsize
        # Every blocked put or get is a call in flight, and must not delay the call that unblocks it.
        actor_class = remote(QueueActor, max_concurrency=1 << 30)
        self.actor = actor_class.options(**actor_options or {}).remote(maxsize)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raises Full if there is no space at once, or with `block` after `timeout`."""
        _check_accepted(get(self.actor.put.remote([item], _resolve_timeout(block, timeout))))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove and return an item. Raises Empty if there is none at once, or with `block` after `timeout`."""
        return _check_received(get(self.actor.get.remote(1, _resolve_timeout(block, timeout))))[0]

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Like `put`, for asyncio."""
        _check_accepted(await self.actor.put.remote([item], _resolve_timeout(block, timeout)))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """Like `get`, for asyncio."""
        return _check_received(await self.actor.get.remote(1, _resolve_timeout(block, timeout)))[0]

    def put_nowait(self, item: Any) -> None:
        """Add an item, or raise Full."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """Remove and return an item, or raise Empty."""
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all the items, or none and raise Full."""
        _check_accepted(get(self.actor.put.remote(list(items), 0)))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Remove and return `num_items` items, or none and raise Empty."""
        return _check_received(
            get(self.actor.get.remote(parse_integer(num_items, "num_items", minimum=0), 0))
        )

    def qsize(self) -> int:
        """Return the number of items."""
        return int(get(self.actor.get_size.remote()))

    size = __len__ = qsize

    def empty(self) -> bool:
        """Return whether the queue has no items."""
        return not self.qsize()

    def full(self) -> bool:
        """Return whether the queue has `maxsize` items."""
        return 0 < self.maxsize <= self.qsize()

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """Kill the actor, so that blocked calls raise. It has nothing to clean up, so both options are ignored."""
        kill(self.actor)


def _check_accepted(is_accepted: bool) -> None:
    if not is_accepted:
        raise Full


def _check_received(items: list[Any] | None) -> list[Any]:
    if items is None:
        raise Empty
    return items


def _resolve_timeout(block: bool, timeout: float | None) -> float | None:
    if timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be non-negative, or None for no limit, got {timeout}.")
    return timeout if block else 0
