"""Selects the GPUs for a request. Pure functions of the GPUs' statuses and free fractions."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from runtime.protocol.gpu_status import AUTO_GPU_FRACTION, GpuStatus
from runtime.protocol.records import UNIT, ResourceRequest


def get_gpu_count(request: ResourceRequest) -> int:
    """Return how many GPUs a request that uses any is spread over."""
    return max(1, request.gpus // UNIT)


def get_required_fraction(gpu: GpuStatus, request: ResourceRequest) -> int:
    """Return the fraction of `gpu` that `request` takes, in fixed point."""
    if request.gpus >= UNIT or not gpu.shareable or not (gpu.total_bytes or request.gpus):
        return UNIT
    memory_fraction = request.gpu_memory * UNIT // gpu.total_bytes if gpu.total_bytes else 0
    return max(request.gpus, memory_fraction, 1)


def is_feasible(gpu: GpuStatus, request: ResourceRequest) -> bool:
    """Return whether `gpu` could serve `request` if nothing else used it."""
    if request.gpus > UNIT and not gpu.combinable:
        return False
    return not gpu.total_bytes or request.gpu_memory <= gpu.total_bytes


def is_held_externally(
    gpu: GpuStatus, request: ResourceRequest, free_fraction: int, share_gpus: bool
) -> bool:
    """Return whether another run or an external process keeps `request` off `gpu`."""
    if gpu.leased:
        return True
    if share_gpus or not (gpu.external_bytes or gpu.occupied):
        return False
    if gpu.occupied:  # CUDA would refuse a second process, and some frameworks then use the CPU.
        return True
    if request.gpu_memory:
        allocated_bytes = (UNIT - free_fraction) * gpu.total_bytes // UNIT
        return gpu.external_bytes + allocated_bytes + request.gpu_memory > gpu.total_bytes
    return gpu.external_bytes * 2 > gpu.total_bytes


def has_auto_slots(gpu: GpuStatus, request: ResourceRequest, free_fraction: int) -> bool:
    """Return whether the node's `auto_concurrency` admits `request`. The first such request always fits."""
    auto_fraction = UNIT - free_fraction - gpu.fixed_fraction
    return auto_fraction <= 0 or auto_fraction + request.gpus <= gpu.auto_concurrency * AUTO_GPU_FRACTION


def select_gpus(
    gpus: Iterable[GpuStatus], free_fractions: Mapping[str, int], request: ResourceRequest, share_gpus: bool
) -> list[GpuStatus] | None:
    """Return the GPUs to allocate to `request`, or None if too few are available."""
    available_gpus = [
        gpu
        for gpu in gpus
        if is_feasible(gpu, request)
        and get_required_fraction(gpu, request) <= free_fractions[gpu.id]
        and (not request.gpu_auto or has_auto_slots(gpu, request, free_fractions[gpu.id]))
        and not is_held_externally(gpu, request, free_fractions[gpu.id], share_gpus)
    ]
    # Fixed fractions are packed on GPUs that the run already uses, which leaves whole GPUs for other requests.
    # Automatic ones are spread, for throughput. Among equally used GPUs, the one with most free memory wins.
    direction = -1 if request.gpu_auto else 1
    available_gpus.sort(
        key=lambda gpu: (
            direction * free_fractions[gpu.id],
            gpu.external_bytes + gpu.driver_bytes - gpu.total_bytes,
        )
    )
    gpu_count = get_gpu_count(request)
    return available_gpus[:gpu_count] if len(available_gpus) >= gpu_count else None


def get_retry_request(request: ResourceRequest, gpu: GpuStatus) -> ResourceRequest:
    """Return the request with which a task runs again after it ran out of memory on the shared `gpu`.

    An automatic request takes at least half of the slots, then all. Any other takes the whole GPU at once.
    """
    all_slots = gpu.auto_concurrency * AUTO_GPU_FRACTION
    fraction = max(2 * request.gpus, (gpu.auto_concurrency + 1) // 2 * AUTO_GPU_FRACTION)
    if request.gpu_auto and fraction < all_slots:
        return replace(request, gpus=fraction)
    return replace(request, gpus=UNIT, gpu_auto=False)
