"""Fork safety, the frameworks' allocators, and the recognition of their errors."""

import sys
from unittest import mock

import pytest

from runtime.machine.gpus import environment, frameworks
from runtime.machine.gpus.errors import add_gpu_notes, is_gpu_out_of_memory


def test_torch_sees_a_gpu_in_fork_server_without_initializing_cuda(run_script):
    pytest.importorskip("torch")
    environments = [
        environment.get_fork_server_variables(visible_ids, pci_order=False)
        for visible_ids in (["GPU-a", "GPU-b"], ["MIG-a", "MIG-b"], ["0", "1"], [])
    ]
    source = f"""
        import os, torch
        def initialize_cuda():
            raise SystemExit("CUDA was initialized")
        torch.cuda._is_compiled = lambda: True
        torch.cuda._raw_device_count_nvml = lambda: 2
        torch.cuda._raw_device_uuid_nvml = lambda: ["GPU-a", "GPU-b"]
        torch._C._cuda_getDeviceCount = initialize_cuda
        for variables in {environments}:
            os.environ.update(variables)
            print(torch.cuda.device_count(), torch.cuda.is_available())
    """
    assert run_script(source).stdout.splitlines() == ["2 True", "1 True", "2 True", "0 False"]


def test_cuda_initialization_is_detected(run_script, stub_libcuda):
    source = """
        import ctypes
        from runtime.machine.gpus.environment import is_cuda_initialized
        print(is_cuda_initialized())
        driver = ctypes.CDLL("./libcuda.so.1")
        print(is_cuda_initialized())
        driver.cuInit(0)
        print(is_cuda_initialized())
    """
    assert run_script(source).stdout.split() == ["False", "False", "True"]


def test_rocm_initialization_is_detected(monkeypatch, tmp_path):
    (device := tmp_path / "kfd").touch()
    monkeypatch.setattr(environment, "ROCM_DEVICE", str(device))
    monkeypatch.setattr("ctypes.CDLL", mock.Mock(side_effect=OSError))
    assert not environment.is_cuda_initialized()
    with device.open():
        assert environment.is_cuda_initialized()


@pytest.mark.parametrize("is_initialized", [True, False])
def test_torch_allocator_is_used_only_if_cuda_is_initialized(monkeypatch, is_initialized):
    cuda = mock.Mock(
        is_initialized=lambda: is_initialized, device_count=lambda: 2, max_memory_reserved=[7, 9].__getitem__
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    frameworks.release_gpu_cache()
    assert (cuda.empty_cache.called, frameworks.read_peak_gpu_bytes()) == (is_initialized, 9 * is_initialized)


def make_error(module, class_name, message):
    return type(class_name, (Exception,), {"__module__": module})(message)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_error("torch", "OutOfMemoryError", ""), True),
        (make_error("cupy.cuda.memory", "OutOfMemoryError", "Out of memory allocating 8 bytes"), True),
        (make_error("tensorflow.python.framework.errors_impl", "ResourceExhaustedError", "failed"), True),
        (make_error("tensorflow.python", "ResourceExhaustedError", "OOM on CPU:0 by allocator cpu"), False),
        (make_error("jax.errors", "JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory while trying"), True),
        (make_error("lightgbm.basic", "LightGBMError", "[CUDA] out of memory cuda_tree.cpp 124"), True),
        (make_error("lightgbm.basic", "LightGBMError", "Memory Object Allocation Failure"), True),
        (make_error("_catboost", "CatBoostError", "cuda_base.h:183: CUDA error 2: out of memory"), True),
        (
            make_error(
                "_catboost", "CatBoostError", "cuda_lib/memory_pool/pool.h:303: Error: Out of memory."
            ),
            True,
        ),
        (RuntimeError("Exception encountered when calling Dense.call().\n\nCUDA out of memory. Tried"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA driver error: out of memory"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("ncclUnhandledCudaError. Last error:\nCuda failure 2 'out of memory'"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"), True),
        (RuntimeError("Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"), True),
        (
            RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../CUDACachingAllocator.cpp":1154'),
            True,
        ),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasSgemm(handle)`"), False),
        (make_error("runtime.exceptions", "OutOfMemoryError", "out of memory"), False),
        (MemoryError(), False),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
    ],
)
def test_out_of_memory_error_is_recognized_even_if_wrapped(error, expected):
    wrapper = ValueError("training failed")
    wrapper.__cause__, error.__context__ = error, wrapper
    group = ExceptionGroup("threads failed", [wrapper])
    assert (
        is_gpu_out_of_memory(error)
        is is_gpu_out_of_memory(wrapper)
        is is_gpu_out_of_memory(group)
        is expected
    )


@pytest.mark.parametrize(
    ("message", "visible_devices", "has_note"),
    [
        ("No CUDA GPUs are available", "", True),
        ("cudaErrorNoDevice: no CUDA-capable device is detected", "", True),
        (
            "Unknown backend: 'gpu' requested, but no platforms that are instances of gpu are present.",
            "",
            True,
        ),
        ("No supported gpu backend found!", "", True),
        ("Your setup doesn't support bf16/gpu.", "", True),
        ("Check failed: n_visible >= 1: Must have at least one device", "", True),
        ("No CUDA GPUs are available", "0", False),
        ("division by zero", "", False),
    ],
)
def test_missing_gpu_error_names_with_resources(monkeypatch, message, visible_devices, has_note):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    add_gpu_notes(error := RuntimeError(message))
    assert ('with_resources(trainable, {"gpu": 1})' in "".join(getattr(error, "__notes__", []))) == has_note
