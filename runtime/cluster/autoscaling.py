"""Makes an adaptive Dask cluster follow a run's demand, of which Dask sees nothing.

Dask has no public hook for this, so this is the one module that relies on its internals: the scheduler's
"adaptive_target" handler and `idle_since`, and a cluster object's `_adaptive`.
"""

import time
from math import inf
from typing import Any

from distributed import SchedulerPlugin, Status
from distributed.comm import Comm

from runtime.cluster.tls_errors import isolate_tls_errors

PLUGIN_NAME = "nestune"  # Also the name of its handler.
_RUNNING_STATUSES = (Status.running, Status.paused)
_ADAPTIVE_TIMEOUT = 60.0  # A cluster counts as adaptive for this long after it has asked for its target.


class DemandPlugin(SchedulerPlugin):  # type: ignore[misc]
    """Runs in Dask's scheduler while any run is connected, and then removes itself."""

    def __init__(self) -> None:
        self._missing_counts: dict[Comm, int] = {}  # By run.
        self._retirable_addresses: dict[Comm, set[str]] = {}
        self._target_requested_at = -inf

    async def start(self, scheduler: Any) -> None:
        """Add this plugin's handler, and wrap the one that an adaptive cluster asks for its target."""
        isolate_tls_errors(scheduler.address)
        self._scheduler = scheduler
        self._get_dask_target = scheduler.handlers["adaptive_target"]
        scheduler.handlers.update({PLUGIN_NAME: self._serve_run, "adaptive_target": self._get_target})

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """Return the workers that every run can spare."""
        address_sets = self._retirable_addresses.values()
        return [
            worker for worker in workers if all(worker.address in addresses for addresses in address_sets)
        ]

    def _get_target(self, target_duration: Any = None) -> int:
        self._target_requested_at = time.monotonic()
        return int(self._get_dask_target(target_duration) + sum(self._missing_counts.values()))

    async def _serve_run(self, comm: Comm) -> None:
        """Alternately send the workers and receive the run's demand, until it disconnects."""
        scheduler = self._scheduler
        self._missing_counts[comm], self._retirable_addresses[comm] = 0, set()
        try:
            while True:
                workers = {
                    address: state.status in _RUNNING_STATUSES for address, state in scheduler.workers.items()
                }
                is_adaptive = time.monotonic() - self._target_requested_at < _ADAPTIVE_TIMEOUT
                await comm.write({"is_running_by_address": workers, "is_adaptive": is_adaptive})
                demand = await comm.read()
                self._missing_counts[comm] = demand["missing_worker_count"]
                self._retirable_addresses[comm] = set(demand["retirable_addresses"])
                scheduler.idle_since = None  # Otherwise its `idle_timeout` would close it during the run.
        except OSError:
            comm.abort()
        finally:
            del self._missing_counts[comm], self._retirable_addresses[comm]
            if not self._missing_counts:
                del scheduler.handlers[PLUGIN_NAME]
                scheduler.handlers["adaptive_target"] = self._get_dask_target
                scheduler.remove_plugin(PLUGIN_NAME)


def get_max_workers(cluster: Any) -> float:
    """Return how many workers `adapt` allows or `scale` has requested; infinite if that is unknown."""
    adaptive = getattr(cluster, "_adaptive", None)
    if adaptive and adaptive.periodic_callback:
        return float(adaptive.maximum)
    try:
        return len(cluster.plan)
    except AttributeError, RuntimeError:  # It has no plan, or Dask's thread is changing it.
        return inf
