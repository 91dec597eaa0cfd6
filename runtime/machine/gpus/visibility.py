"""Which devices CUDA_VISIBLE_DEVICES, or else the batch system's grant, makes available to the run."""

import os
import re
from collections.abc import Mapping

from runtime.machine.batch import get_granted_gpus
from runtime.machine.gpus.nvml import PROHIBITED, Device

_NO_GPU_ENTRIES = ("", "NoDevFiles", "10000", "none")  # SLURM and HTCondor write these for "no GPU".


def select_visible_devices(
    devices: list[Device], environment: Mapping[str, str], warnings: list[str]
) -> list[Device]:
    """Return the `devices` that the run may use, in the order in which `environment` lists them."""
    mask = environment.get("CUDA_VISIBLE_DEVICES")
    selected = _select_granted(devices, environment) if mask is None else _apply_mask(devices, mask, warnings)
    is_subset_by_index = mask is not None and mask.strip()[:1].isdigit() and len(selected) < len(devices)
    has_several_models = len({device.model for device in devices}) > 1
    if is_subset_by_index and has_several_models and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warnings.append(
            f"CUDA_VISIBLE_DEVICES={mask!r} was read in nvidia-smi's order. This machine has several GPU "
            "models, which CUDA may number differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs."
        )
    return [device for device in selected if device.compute_mode != PROHIBITED]


def list_logical_ids(environment: Mapping[str, str], gpu_count: int) -> list[str]:
    """Return at most `gpu_count` ids for GPUs that NVML does not manage, such as AMD's."""
    # HIP prefers its own variable. ROCR_VISIBLE_DEVICES filters below both, and renumbers from 0.
    mask = environment.get("HIP_VISIBLE_DEVICES") or environment.get("CUDA_VISIBLE_DEVICES", "")
    return list(dict.fromkeys(_split_mask(mask) or map(str, range(gpu_count))))[:gpu_count]


def are_indices_reliable(devices: list[Device], environment: Mapping[str, str]) -> bool:
    """Return whether CUDA numbers `devices` by `gpu_index` under CUDA_DEVICE_ORDER=PCI_BUS_ID.

    Workers get indices if so, because vLLM, DeepSpeed and Jetson do not accept UUIDs. A MIG instance has
    no index, an MPS server renumbers its GPUs, and so may a GPU that does not respond.
    """
    uses_mps = os.path.exists(f"{environment.get('CUDA_MPS_PIPE_DIRECTORY', '/tmp/nvidia-mps')}/control")
    return not uses_mps and all(
        device.gpu_index == position and not device.is_mig_instance for position, device in enumerate(devices)
    )


def _split_mask(mask: str) -> list[str]:
    """A negative index, the usual way to hide every GPU, ends the list."""
    entries = []
    for entry in map(str.strip, mask.split(",")):
        if entry in _NO_GPU_ENTRIES or entry.startswith("-"):
            break
        entries.append(entry)
    return entries


def _select_granted(devices: list[Device], environment: Mapping[str, str]) -> list[Device]:
    """If a cgroup hides the other GPUs, the remaining ones are the grant, under different indices."""
    matches = [_match_entry(devices, entry) for entry in get_granted_gpus(environment)]
    granted_uuids = {device.uuid for match in matches for device in match}
    if matches and all(matches):
        return [device for device in devices if device.uuid in granted_uuids]
    return devices


def _apply_mask(devices: list[Device], mask: str, warnings: list[str]) -> list[Device]:
    """As in CUDA, an invalid entry ends the list and a duplicate empties it."""
    selected: list[Device] = []
    for entry in _split_mask(mask):
        if not (match := _match_entry(devices, entry)):
            warnings.append(
                f"{entry!r} in CUDA_VISIBLE_DEVICES does not identify one GPU of this machine, so it and "
                "the entries after it are ignored. nvidia-smi -L lists the indices and UUIDs."
            )
            break
        if any(device.uuid == earlier.uuid for device in match for earlier in selected):
            warnings.append(
                f"CUDA_VISIBLE_DEVICES={mask!r} lists a GPU twice, which hides all GPUs. List each once."
            )
            return []
        selected += match
    return selected


def _match_entry(devices: list[Device], entry: str) -> list[Device]:
    """An entry that identifies a GPU in MIG mode matches all of its instances."""
    if index := re.match(r"\+?[0-9]{1,9}", entry):
        return [device for device in devices if device.gpu_index == int(index[0])]
    if entry.startswith("GPU-"):
        match = [device for device in devices if device.gpu_uuid.startswith(entry)]
        return match if len({device.gpu_uuid for device in match}) == 1 else []
    match = [device for device in devices if entry.startswith("MIG-") and device.uuid.startswith(entry)]
    return match if len(match) == 1 else []
