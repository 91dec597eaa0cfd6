"""The GPU variables of fork servers and workers. Nothing here initializes CUDA or imports a framework."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

# The UUIDs that a worker's run has leased. A script that the worker starts must not wait for their leases.
GRANTED_GPUS_VARIABLE = "NESTUNE_GRANTED_GPUS"
# The bytes that the script held on the worker's GPUs when the worker started, for error messages.
DRIVER_BYTES_VARIABLE = "NESTUNE_DRIVER_GPU_BYTES"
ROCM_DEVICE = "/dev/kfd"
# By default, TensorFlow and JAX allocate most of the GPU's memory at their first operation.
_NO_PREALLOCATION = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def get_visibility_variables(visible_ids: Sequence[str], *, pci_order: bool) -> dict[str, str]:
    """Return the variables that restrict a process to `visible_ids`."""
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible_ids)}
    if "HIP_VISIBLE_DEVICES" in os.environ or os.path.exists(ROCM_DEVICE):
        variables["HIP_VISIBLE_DEVICES"] = ",".join(visible_ids) or "-1"  # HIP treats "" as unset.
    if pci_order and visible_ids:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return variables


def get_fork_server_variables(visible_ids: Sequence[str], *, pci_order: bool) -> dict[str, str]:
    """Return the variables of a fork server whose workers use `visible_ids`, which may be empty.

    Keras asks torch at import whether a GPU exists, and never asks again. So a GPU fork server must see
    a GPU, and torch must answer through NVML, which is fork-safe. Torch would initialize CUDA to resolve
    a MIG id, so index 0 replaces those.
    """
    if any(visible_id.startswith("MIG-") for visible_id in visible_ids):
        visible_ids = ["0"]
    variables = get_visibility_variables(visible_ids, pci_order=pci_order)
    return variables | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if visible_ids else variables


def get_sharing_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that turn preallocation off, except those that the user has set."""
    return {name: value for name, value in _NO_PREALLOCATION.items() if name not in inherited}


def is_cuda_initialized() -> bool:
    """Return whether this process has initialized CUDA or ROCm, after which its forks cannot use a GPU."""
    import ctypes

    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        # Libraries call cuInit without torch's knowledge, so ask the driver: before cuInit this call fails.
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    # Every HIP call initializes ROCm, so there is none to ask. Its runtime keeps the kernel device open.
    return os.path.exists(ROCM_DEVICE) and any(
        os.path.realpath(f"/proc/self/fd/{fd}") == ROCM_DEVICE for fd in os.listdir("/proc/self/fd")
    )
