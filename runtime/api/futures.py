"""Futures, for code that waits in asyncio or concurrent.futures instead of in `get`."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from runtime.api.connection import Connection
from runtime.api.reference_table import PENDING, ReferenceTable
from runtime.api.threads import AsyncWait, InternalThread
from runtime.exceptions import RaySystemError
from runtime.objects.serialization import Reference


class FutureResolver:
    """Completes futures in a thread that reads the socket while no other thread does."""

    def __init__(self, connection: Connection, references: ReferenceTable) -> None:
        self._connection = connection
        self._references = references
        self._result_getters: dict[Future[Any], Callable[[], Any]] = {}
        self._futures_by_object: dict[int, list[Future[Any]]] = {}
        self._ready_futures: deque[Future[Any]] = deque()
        references.ready_callbacks.append(self._handle_object_ready)
        self._thread = InternalThread("futures", self._complete_futures)
        self._thread.start()

    def create_future(self, get_result: Callable[[], Any]) -> Future[Any]:
        """Return a future that is completed with `get_result()` after `resolve_future`."""
        future: Future[Any] = Future()
        self._result_getters[future] = get_result
        future.add_done_callback(self._forget_future)
        return future

    def create_object_future(self, ref: Reference) -> Future[Any]:
        """Return a future of the object's value, which keeps `ref` alive."""
        references = self._references
        references.subscribe([ref.id])
        future = self.create_future(lambda: references.get_values([ref.id], None)[0])
        self._futures_by_object.setdefault(ref.id, []).append(future)
        if references.cached_values[ref.id] is PENDING:
            self.release_cpus_until(future)
        else:
            self._handle_object_ready(ref.id, None)
            self.resolve_future(future)
        return future

    def resolve_future(self, future: Future[Any]) -> None:
        """Have the thread complete `future`."""
        self._ready_futures.append(future)
        self._connection.wake_reader()

    def release_cpus_until(self, future: Future[Any]) -> None:
        """Count the pending future as a wait, since nothing signals when the user begins to wait for it."""
        self._connection.release_cpus(future)
        future.add_done_callback(self._connection.reclaim_cpus)

    def wrap_for_asyncio(self, future: Future[Any], object_id: int) -> Awaitable[Any]:
        """Return an awaitable. A loop that only awaits these is stalled, like a thread in `get`."""
        import asyncio

        async_waits = self._connection.async_waits
        async_waits[future] = AsyncWait(threading.current_thread(), asyncio.get_running_loop(), object_id)
        future.add_done_callback(async_waits.pop)
        return asyncio.wrap_future(future)

    def _handle_object_ready(self, object_id: int, _: object) -> None:
        self._ready_futures.extend(self._futures_by_object.pop(object_id, ()))

    def _forget_future(self, future: Future[Any]) -> None:
        self._result_getters.pop(future, None)

    def _complete_futures(self) -> None:
        try:
            while self._connection.wait_until(lambda: self._ready_futures):
                self._thread.runs_user_code = True  # The future's callbacks.
                self._complete_future(self._ready_futures.popleft())
                self._thread.runs_user_code = False
        except RaySystemError as error:
            for future in list(self._result_getters):
                with suppress(Exception):
                    future.set_exception(error)

    def _complete_future(self, future: Future[Any]) -> None:
        get_result = self._result_getters.pop(future, None)
        if get_result and future.set_running_or_notify_cancel():
            try:
                value = get_result()
            except Exception as error:
                # asyncio refuses a StopIteration, and the waiter would hang.
                future.set_exception(RuntimeError(str(error)) if isinstance(error, StopIteration) else error)
            else:
                future.set_result(value)
