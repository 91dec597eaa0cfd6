"""The GPU allocators of the frameworks that this process has loaded. Nothing here initializes CUDA."""

import sys
from contextlib import suppress
from typing import Any


def release_gpu_cache() -> None:
    """Return PyTorch's cached, unused GPU memory to the driver, so that other processes can allocate it."""
    if cuda := _get_initialized_torch_cuda():
        with suppress(RuntimeError):  # After a device-side assert, every CUDA call fails.
            cuda.empty_cache()


def read_peak_gpu_bytes() -> int:
    """Return the peak of PyTorch's allocator since the last call, on the GPU where it was highest.

    NVML's samples miss short peaks, and in a container cannot tell concurrent workers apart.
    """
    peak_bytes = 0
    if cuda := _get_initialized_torch_cuda():
        with suppress(RuntimeError):
            for index in range(cuda.device_count()):
                peak_bytes = max(peak_bytes, cuda.max_memory_reserved(index))
                cuda.reset_peak_memory_stats(index)
    return peak_bytes


def _get_initialized_torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)  # Absent while another thread imports torch.
    return cuda if is_initialized and is_initialized() else None
