"""Admission, placement and retries of requests with num_gpus="auto"."""

from hypothesis import given
from hypothesis import strategies as st

from runtime.protocol.gpu_status import AUTO_GPU_FRACTION, GpuStatus
from runtime.protocol.records import UNIT, ResourceRequest
from runtime.scheduler.gpu_selection import get_retry_request, select_gpus

AUTO_REQUEST = ResourceRequest(gpus=AUTO_GPU_FRACTION, gpu_auto=True)
concurrencies = st.integers(1, 32)


@given(st.lists(concurrencies, min_size=1, max_size=4), st.integers(0, UNIT // 4))
def test_auto_requests_spread_evenly_and_fill_exactly_the_slots(slot_counts, fixed_fraction):
    gpus = [
        GpuStatus(str(index), auto_concurrency=count, fixed_fraction=fixed_fraction)
        for index, count in enumerate(slot_counts)
    ]
    free_fractions = {gpu.id: UNIT - fixed_fraction for gpu in gpus}
    selected_ids = []
    while selected := select_gpus(gpus, free_fractions, AUTO_REQUEST, False):
        free_fractions[selected[0].id] -= AUTO_GPU_FRACTION
        selected_ids.append(selected[0].id)
    assert [selected_ids.count(gpu.id) for gpu in gpus] == slot_counts
    assert len(set(selected_ids[: len(gpus)])) == len(gpus)


@given(concurrencies, concurrencies)
def test_retries_take_more_slots_and_the_third_attempt_runs_alone(concurrency, later_concurrency):
    gpu = GpuStatus("0", auto_concurrency=concurrency)
    second = get_retry_request(AUTO_REQUEST, gpu)
    assert second.gpus > AUTO_REQUEST.gpus and second.gpu_auto == (concurrency > 2)
    assert select_gpus([GpuStatus("0", auto_concurrency=later_concurrency)], {"0": UNIT}, second, False)
    assert get_retry_request(second, gpu) == ResourceRequest(gpus=UNIT)
