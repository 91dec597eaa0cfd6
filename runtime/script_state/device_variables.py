"""Recognizes variables such as `DEVICE = "cuda" if torch.cuda.is_available() else "cpu"` in user modules.

Where only one of the submitter and the worker sees a GPU, such a variable keeps the worker's own value. A
search started on a login node would otherwise train on the CPUs of its GPU machines.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from runtime.script_state.libraries import get_module_file
from runtime.script_state.replay import replay


def is_gpu_visible() -> bool:
    """Return whether this process may use a CUDA device, without initializing CUDA."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return os.path.exists("/dev/nvidiactl") if visible_devices is None else visible_devices not in ("", "-1")


def has_device_detection(module_names: Iterable[str]) -> bool:
    """Return whether the source of any of these loaded modules asks whether a GPU is available."""
    paths = (get_module_file(sys.modules[name]) or "" for name in module_names)
    return any(b"cuda.is_available" in replay.snapshot.texts.get(path, b"") for path in paths)


def is_device_choice(name: str, value: Any) -> bool:
    """Return whether `value`, of the variable `name`, selects between the CPU and a GPU."""
    if type(value) is bool:
        return bool(re.search("cuda|gpu", name, re.IGNORECASE))
    is_device = type(value) is str or type(value) is getattr(sys.modules.get("torch"), "device", None)
    return is_device and bool(re.fullmatch(r"cpu|cuda(:\d+)?", str(value)))
