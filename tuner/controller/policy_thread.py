"""Runs a policy off the event loop, so that only the reports that need a decision wait for a slow one."""

import contextvars
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

POLL_INTERVAL_S = 0.5


class PolicyThread:
    """Executes functions one at a time, in order, and passes each result back to the event loop."""

    def __init__(
        self, call_soon: Callable[[Callable[[], None]], None], poll_function: Callable[[], None] | None
    ) -> None:
        """`call_soon` runs a callback on the event loop. `poll_function` runs whenever this thread is idle."""
        self._call_soon = call_soon
        self._poll_function = poll_function
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None] = (
            queue.SimpleQueue()
        )
        self._is_closed = False
        self.pending_count = 0  # Used only on the event loop.
        # The runtime's deadlock detection ignores threads whose names have this prefix.
        self._thread = threading.Thread(
            target=self._run_jobs, name="nestune-policy", daemon=True, context=contextvars.copy_context()
        )
        self._thread.start()

    def submit[T](self, function: Callable[[], T], handle_result: Callable[[T], None]) -> None:
        """Run `function` on this thread, then `handle_result` on the event loop, which raises any exception."""
        self.pending_count += 1
        self._jobs.put((function, handle_result))

    def close(self) -> None:
        """Discard the remaining functions. A call that is in progress is not waited for."""
        self._is_closed = True
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        try:
            while (job := self._wait_for_job()) and not self._is_closed:
                function, handle_result = job
                self._call_soon(partial(self._deliver_result, handle_result, function()))
        except BaseException as error:
            self._call_soon(partial(self._raise_error, error))

    def _wait_for_job(self) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
        while self._poll_function:
            try:
                return self._jobs.get(timeout=POLL_INTERVAL_S)
            except queue.Empty:
                self._poll_function()
        return self._jobs.get()

    def _deliver_result(self, handle_result: Callable[[Any], None], result: Any) -> None:
        self.pending_count -= 1
        handle_result(result)

    def _raise_error(self, error: BaseException) -> NoReturn:
        raise error
