"""The barrier's decisions, against a model of a GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.machine.gpus.barrier import (
    BARRIER_TIMEOUT,
    LONG_SETTLE_SECONDS,
    Barrier,
    BarrierResult,
    MemorySample,
)

GB = 1 << 30
TOTAL_BYTES = 64 * GB
EXTERNAL_PID = 1000


def make_sample(used_bytes, bytes_by_pid=None, live_pids=None):
    """A worker's pid is its id."""
    bytes_by_pid = bytes_by_pid or {}
    live_pids = frozenset(bytes_by_pid if live_pids is None else live_pids)
    worker_ids_by_pid = {pid: pid for pid in live_pids - {EXTERNAL_PID}}
    return MemorySample(TOTAL_BYTES, used_bytes, bytes_by_pid, live_pids, worker_ids_by_pid)


@given(
    workers=st.lists(st.tuples(st.integers(5, 100), st.integers(0, 300)), min_size=1, max_size=4),
    worker_gb=st.integers(1, 8),
    external_gb=st.integers(0, 20),
    listing=st.sampled_from(["live", "exited too", "host pids", "nothing"]),
)
def test_workers_pass_promptly_but_never_before_their_memory_is_free(
    workers, worker_gb, external_gb, listing
):
    """Each worker is (tick of its exit, ticks until its memory is free). A tick is 10 ms."""

    def read_sample(tick):
        holders = {
            pid: worker_gb * GB for pid, (exit, delay) in enumerate(workers) if 0 < tick < exit + delay
        }
        live = {pid: worker_gb * GB for pid in holders if tick < workers[pid][0]}
        listed = {"nothing": {}, "exited too": holders}.get(listing, live)
        listed = listed | ({} if listing == "nothing" else {EXTERNAL_PID: external_gb * GB})
        live_pids = () if listing in ("host pids", "nothing") else {*live, EXTERNAL_PID}
        return make_sample(external_gb * GB + sum(holders.values()), listed, live_pids)

    barrier = Barrier(read_sample(0))
    for worker_id in range(len(workers)):
        barrier.add_allocation(worker_id, worker_gb * GB / TOTAL_BYTES, read_sample(0))
    passed = []
    for tick in range(1, max(map(sum, workers)) + 10):
        for worker_id, (exit, _) in enumerate(workers):
            if tick == exit:
                barrier.mark_exited(worker_id, tick / 100)
        passed += barrier.pop_passed(read_sample(tick), tick / 100)
        assert len(passed) <= sum(exit + delay <= tick for exit, delay in workers)
    assert sorted(passed) == [BarrierResult(worker_id) for worker_id in range(len(workers))]


def make_exited_barrier(idle_sample, busy_sample):
    barrier = Barrier(idle_sample)
    barrier.add_allocation(1, 1.0, idle_sample)
    barrier.add_sample(busy_sample, 0.0)
    barrier.mark_exited(1, 0.0)
    return barrier


def test_partial_drop_does_not_free_a_whole_gpu():
    barrier = make_exited_barrier(make_sample(0), make_sample(8 * GB))
    assert barrier.pop_passed(make_sample(3 * GB), 0.1) == barrier.pop_passed(make_sample(3 * GB), 1.0) == []
    assert barrier.pop_passed(make_sample(0), 1.01) == [BarrierResult(1)]


def test_listed_external_processes_do_not_affect_the_barrier():
    barrier = make_exited_barrier(
        make_sample(9 * GB, {7: 9 * GB}), make_sample(11 * GB, {7: 9 * GB, 1: 2 * GB})
    )
    assert barrier.pop_passed(make_sample(2 * GB), 0.1) == []
    assert barrier.pop_passed(make_sample(20 * GB, {8: 20 * GB}), 0.2) == [BarrierResult(1)]


@pytest.mark.parametrize("listed", [{}, {1: 5 * GB}])
def test_new_unlisted_external_process_delays_by_the_settle_time(listed):
    barrier = make_exited_barrier(make_sample(0), make_sample(8 * GB, listed))
    assert barrier.pop_passed(make_sample(3 * GB), 0.1) == []
    assert barrier.pop_passed(make_sample(3 * GB), 0.2 + LONG_SETTLE_SECONDS) == [BarrierResult(1)]


def test_barrier_times_out():
    barrier = make_exited_barrier(make_sample(GB), make_sample(8 * GB))
    assert barrier.pop_passed(make_sample(8 * GB), BARRIER_TIMEOUT - 0.1) == []
    assert barrier.pop_passed(make_sample(8 * GB), BARRIER_TIMEOUT) == [BarrierResult(1, True, 7 * GB)]


def test_failed_reading_does_not_pass_the_barrier():
    barrier = make_exited_barrier(make_sample(0), make_sample(8 * GB))
    assert barrier.pop_passed(None, 5.0) == []
    assert barrier.pop_passed(None, BARRIER_TIMEOUT) == [BarrierResult(1, True, None)]


def test_gpu_that_was_never_readable_passes_at_exit():
    assert make_exited_barrier(None, None).pop_passed(None, 0.0) == [BarrierResult(1)]


def test_worker_without_memory_passes_at_once_beside_an_unlisted_worker():
    barrier = Barrier(make_sample(0))
    barrier.add_allocation(1, 0.5, make_sample(0))
    barrier.add_allocation(2, 0.5, make_sample(8 * GB))
    barrier.mark_exited(2, 0.0)
    assert barrier.pop_passed(make_sample(8 * GB), 0.0) == [BarrierResult(2)]


def test_unlisted_overhead_of_many_neighbours_does_not_delay_the_barrier():
    barrier = Barrier(make_sample(0))
    for worker_id in range(32):
        barrier.add_allocation(worker_id, 1 / 32, make_sample(0))
    neighbours = dict.fromkeys(range(1, 32), GB)
    neighbour_bytes = 31 * (GB + (9 << 20))
    barrier.mark_exited(0, 0.0)
    assert barrier.pop_passed(make_sample(neighbour_bytes + GB, neighbours), 0.0) == []
    assert barrier.pop_passed(make_sample(neighbour_bytes, neighbours), 0.01) == [BarrierResult(0)]
