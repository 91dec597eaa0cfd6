"""Periodic work beside a fit. The event loop must not wake on a timer, since that would hide deadlocks."""

import threading
import time
from collections.abc import Callable


class PeriodicTimer:
    """Calls `callback` every `interval_s`, or less often if it would exceed `max_cpu_fraction` of a CPU."""

    def __init__(
        self, name: str, callback: Callable[[], object], interval_s: float, max_cpu_fraction: float = 1.0
    ) -> None:
        self._stop_event = threading.Event()
        # The runtime's deadlock detection ignores threads whose names have this prefix.
        self._thread = threading.Thread(
            target=self._run_timer,
            args=(callback, interval_s, max_cpu_fraction),
            name=f"nestune-{name}",
            daemon=True,
        )
        self._thread.start()

    def _run_timer(self, callback: Callable[[], object], interval_s: float, max_cpu_fraction: float) -> None:
        cpu_seconds = 0.0
        while not self._stop_event.wait(max(interval_s, cpu_seconds / max_cpu_fraction)):
            start_time = time.thread_time()
            callback()
            cpu_seconds = (cpu_seconds + time.thread_time() - start_time) / 2

    def stop(self, wait: bool = True) -> None:
        """Stop the timer. With `wait`, a call in progress finishes first."""
        self._stop_event.set()
        if wait:
            self._thread.join()
