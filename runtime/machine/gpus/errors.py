"""Recognizes the frameworks' errors for a full GPU and for a missing one, and adds the remedy."""

import os
import re
from collections.abc import Iterator

from runtime.machine.gpus.environment import DRIVER_BYTES_VARIABLE
from runtime.units import format_size

_OUT_OF_MEMORY_PATTERN = (
    r"(CUDA|HIP)(( driver)? error( \d+)?:|\]:?)? out of memory"  # PyTorch, Triton, CatBoost, LightGBM with CUDA
    r"|Cuda failure( \d+)? 'out of memory'"  # NCCL
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU[A-Z]+_STATUS_ALLOC_FAILED"  # NVIDIA's libraries
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    # Creating a library's handle allocates memory, but a failure to do so has no status of its own.
    r"|(?i:create cu(blas|dnn) handle): CU[A-Z]+_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)"
    r"|_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR),? when calling `cu(blas|solverDn)Create"
    # Where NVML refuses to list processes (MIG, gVisor), PyTorch fails while it writes its own message.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at \S*CUDACachingAllocator"
    r"|RESOURCE_EXHAUSTED:.*[Oo]ut of memory"  # JAX
    r"|OOM when allocating.*GPU|Dst tensor is not initialized"  # TensorFlow
    r"|NCudaLib::TOutOfMemoryError|cuda_lib/.*Out of memory"  # CatBoost
    r"|Memory Object Allocation Failure"  # LightGBM with OpenCL
    r"|Memory allocation error on worker"  # XGBoost
)
_NO_GPU_PATTERN = (
    r"No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|deserialize object on a CUDA device"  # PyTorch
    r"|no (CUDA|ROCm)-capable device|CUDA_ERROR_NO_DEVICE|cudaErrorNoDevice"  # The runtimes, CuPy, CatBoost
    r"|(Unknown|Unable to initialize) backend:? '?(gpu|cuda|rocm)|Backend '(cuda|rocm)' failed"  # JAX
    r"|Could not satisfy .*device specification '\S*GPU"  # TensorFlow
    r"|No supported gpu backend found|CUDAAccelerator.? can not run"  # Lightning
    r"|doesn't support bf16/gpu"  # transformers
    r"|Must have at least one device|No OpenCL device found"  # XGBoost, LightGBM
)


def mentions_gpu_out_of_memory(text: str) -> bool:
    """Return whether an error message or the stderr of a crashed process reports a full GPU."""
    return re.search(_OUT_OF_MEMORY_PATTERN, text) is not None


def is_gpu_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an error that it wraps, reports a full GPU."""
    return any(map(_reports_out_of_memory, _walk_errors(error)))


def add_gpu_notes(error: BaseException) -> None:
    """Add a note to an error of this worker's task, if it is due to how GPUs were assigned."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        if not any(re.search(_NO_GPU_PATTERN, _get_message(wrapped)) for wrapped in _walk_errors(error)):
            return
        note = (
            "No GPU was requested, so all GPUs were hidden. Request one with "
            'with_resources(trainable, {"gpu": 1}) for a trial, or num_gpus=1 for a task or actor.'
        )
    elif (driver_bytes := int(os.environ.get(DRIVER_BYTES_VARIABLE, 0))) and is_gpu_out_of_memory(error):
        note = (
            f"The script itself holds {format_size(driver_bytes)} of this GPU's memory. Delete its models and "
            "tensors before the search, or create them on the CPU. If it uses JAX or TensorFlow, set "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false or TF_FORCE_GPU_ALLOW_GROWTH=true before importing that."
        )
    else:
        return
    if note not in _get_message(error):  # A child task's error, which its parent re-raises, has the note.
        vars(error).setdefault("__notes__", []).append(note)  # add_note fails on a frozen dataclass.


def _walk_errors(error: BaseException) -> Iterator[BaseException]:
    errors, seen_ids = [error], {id(error)}
    for current in errors:
        yield current
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        for linked in (current.__cause__, current.__context__, *members):
            if linked is not None and id(linked) not in seen_ids:
                seen_ids.add(id(linked))
                errors.append(linked)


def _reports_out_of_memory(error: BaseException) -> bool:
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__}
    if classes & {("torch", "OutOfMemoryError"), ("cupy", "OutOfMemoryError")}:
        return True
    message = _get_message(error)
    if ("tensorflow", "ResourceExhaustedError") in classes and "allocator cpu" not in message:
        return True
    return mentions_gpu_out_of_memory(message)


def _get_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A failing __str__ must not replace the user's error.
        return ""
