"""The only module that calls NVIDIA's management library (NVML). Any of its calls may fail."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any, NamedTuple

PROHIBITED, EXCLUSIVE_PROCESS = 2, 3  # Values of nvmlComputeMode_t.


class DeviceMemory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    used: int


class Device(NamedTuple):
    """A GPU, or one MIG instance of a GPU."""

    uuid: str
    # The GPU's index in PCI bus order, among those that this process may open.
    gpu_index: int
    gpu_uuid: str  # Differs from `uuid` for a MIG instance.
    model: str
    compute_mode: int
    handle: Any = None
    reserved_bytes: int = 0  # The driver reserves hundreds of megabytes even on an idle GPU.
    is_numa_node: bool = False

    @property
    def is_mig_instance(self) -> bool:
        """Whether this is a partition of a GPU."""
        return self.uuid != self.gpu_uuid

    def read_memory(self) -> DeviceMemory | None:
        """Return the device's memory, or None if NVML cannot read it."""
        if (info := _try_call("nvmlDeviceGetMemoryInfo", self.handle)) is None:
            return None
        if self.is_numa_node:
            # The kernel keeps its page cache in such a GPU's memory (GH200), and evicts it on demand.
            return DeviceMemory(info.total, sum((self.list_processes() or {}).values()))
        # Whether `used` includes the driver's reservation depends on the NVML version; `free` does not.
        return DeviceMemory(info.total, max(0, info.total - info.free - self.reserved_bytes))

    def list_processes(self) -> dict[int, int] | None:
        """Return bytes by pid. In a container the pids may be the host's, the bytes 0, or the list empty."""
        if (compute := _try_call("nvmlDeviceGetComputeRunningProcesses", self.handle)) is None:
            return None
        # A desktop session uses GPU memory too. A process in both lists has the same size in each.
        graphics = _try_call("nvmlDeviceGetGraphicsRunningProcesses", self.handle) or []
        return {process.pid: process.usedGpuMemory or 0 for process in (*graphics, *compute)}

    def is_occupied(self) -> bool:
        """Return whether the device admits only one CUDA process, and has one."""
        return self.compute_mode == EXCLUSIVE_PROCESS and bool(
            _try_call("nvmlDeviceGetComputeRunningProcesses", self.handle)
        )


def find_devices(warnings: list[str]) -> list[Device] | None:
    """Return the devices that this process may open, or None without a working driver."""
    if not _prepare_import():
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        device_count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            warnings.append(
                f"NVML failed ({error}), so no GPU was found. Check nvidia-smi, or pass "
                "init(num_gpus=...) to use the GPUs without monitoring their memory."
            )
        return None
    devices, forbidden_count = [], 0
    for nvml_index in range(device_count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(nvml_index)
            devices += _describe_gpu(handle, nvml_index - forbidden_count)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                forbidden_count += 1  # Another job's GPU, which NVML counts and CUDA does not.
            else:
                warnings.append(
                    f"GPU {nvml_index} does not respond ({error}) and is excluded. Check nvidia-smi."
                )
    return devices


def _describe_gpu(handle: Any, gpu_index: int) -> list[Device]:
    import pynvml

    def make_device(handle: Any) -> Device:
        info = _try_call("nvmlDeviceGetMemoryInfo", handle, getattr(pynvml, "nvmlMemory_v2", None))
        uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))  # Bytes before pynvml 11.5.
        return Device(
            uuid, gpu_index, gpu_uuid, model, compute_mode, handle, getattr(info, "reserved", 0), is_numa_node
        )

    gpu_uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))
    model = os.fsdecode(_try_call("nvmlDeviceGetName", handle) or "")
    compute_mode = _try_call("nvmlDeviceGetComputeMode", handle) or 0
    is_numa_node = _try_call("nvmlDeviceGetNumaNodeId", handle) is not None
    is_mig_enabled, _pending_mode = _try_call("nvmlDeviceGetMigMode", handle) or (0, 0)
    if not is_mig_enabled:
        return [make_device(handle)]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    instances = [_try_call("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
    return [make_device(instance) for instance in instances if instance is not None]


def _try_call(function_name: str, *arguments: Any) -> Any:
    import pynvml

    try:
        return getattr(pynvml, function_name)(*arguments)
    except (
        pynvml.NVMLError,
        # An old `pynvml` distribution shadows nvidia-ml-py, and lacks some functions and parameters.
        AttributeError,
        TypeError,
        UnicodeDecodeError,  # Under WSL, driver 555 returns an invalid device name.
    ):
        return None


def _prepare_import() -> bool:
    """Return whether a driver may exist. Importing pynvml to find out would double the node's start time."""
    # The node ranks installed packages above PYTHONPATH, which is where a simulated driver is placed.
    directories = [directory for directory in os.environ.get("PYTHONPATH", "").split(os.pathsep) if directory]
    if (spec := PathFinder.find_spec("pynvml", directories)) and spec.loader:
        if "pynvml" not in sys.modules:
            sys.modules["pynvml"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["pynvml"])
        return True
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
