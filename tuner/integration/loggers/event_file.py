"""TensorBoard's event files: protocol buffers in checksummed records.

They are encoded here because tensorboardX costs each trial 2.5 ms and a thread, and each nested fit's process
the import of numpy, protobuf and, if it is installed, PyTorch.
The field numbers are those of TensorBoard's event.proto, summary.proto and hparams/plugin_data.proto.
"""

import functools
import math
import os
import struct
import time
from collections.abc import Iterable
from typing import Any

import google_crc32c

from tuner.core.metrics import Metrics
from tuner.core.trial import Trial
from tuner.integration.loggers.scalars import get_parameters, get_scalars, get_step, to_float
from tuner.storage.files import write_file

TAG_PREFIX = "ray/tune/"  # As on Ray, so that runs of both share their charts.
_MAX_FLOAT32 = 3.4e38


class EventFile:
    """One trial's events. No file stays open, however many trials there are."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._start_time = time.time()
        self._path = f"{trial.path}/events.out.tfevents.{int(self._start_time)}.{os.uname().nodename}.nestune"
        self._config: dict[str, Any] | None = None

    def append_reports(self, reports: Iterable[Metrics], has_ended: bool = False) -> None:
        """Append the numbers of `reports` and, if `has_ended`, the trial's status."""
        trial, events = self._trial, []
        if self._config is None:
            events.append(_encode_event(self._start_time, 0, _encode_string(3, "brain.Event:2")))
        if self._config is not trial.config:  # Population based training replaces it.
            self._config = trial.config
            events.append(_encode_session_start(trial, self._start_time))
        events += map(_encode_scalars, reports)
        if has_ended:
            status = _encode_integer(1, 2 if trial.status == Trial.ERROR else 1)
            events.append(
                _encode_hparams_event(
                    "session_end_info", _encode_bytes(4, status + _encode_double(2, time.time()))
                )
            )
        data = b"".join(map(_encode_record, events))
        try:  # Each system call passes the GIL to the fit's event loop and back, so there are few.
            write_file(self._path, data, os.O_APPEND)
        except FileNotFoundError:
            os.makedirs(trial.path, exist_ok=True)
            write_file(self._path, data, os.O_APPEND)


def _encode_scalars(report: Metrics) -> bytes:
    values = b"".join(
        _encode_scalar_prefix(name)
        + struct.pack("<f", value * math.inf if abs(value) > _MAX_FLOAT32 else value)
        for name, value in get_scalars(report).items()
    )
    wall_time = report.get("timestamp")
    return _encode_event(
        wall_time if type(wall_time) is int and 0 < wall_time < 2**40 else time.time(),
        get_step(report),
        _encode_bytes(5, values),
    )


@functools.lru_cache(1024)
def _encode_scalar_prefix(name: str) -> bytes:
    """Return a summary value without its last four bytes, which hold the number."""
    return _encode_bytes(1, _encode_string(1, TAG_PREFIX + name) + b"\x15\0\0\0\0")[:-4]


def _encode_session_start(trial: Trial, start_time: float) -> bytes:
    parameters = get_parameters(trial.config)
    entries = b"".join(
        _encode_bytes(1, _encode_string(1, name) + _encode_bytes(2, _encode_value(v)))
        for name, v in parameters.items()
    )
    return _encode_hparams_event(
        "session_start_info",
        _encode_bytes(3, entries + _encode_string(4, trial.trial_id) + _encode_double(5, start_time)),
    )


def _encode_value(value: Any) -> bytes:
    if isinstance(value, bool):
        return _encode_integer(4, value)
    if isinstance(value, (int, float)) and math.isfinite(number := to_float(value)):
        return _encode_double(2, number)
    return _encode_string(3, str(value))


def _encode_hparams_event(tag: str, content: bytes) -> bytes:
    return _encode_event(time.time(), 0, _encode_hparams_prefix(tag, len(content)) + content)


@functools.lru_cache(1024)
def _encode_hparams_prefix(tag: str, size: int) -> bytes:
    """Return a summary without its last `size` bytes, which hold the plugin's data."""
    metadata = _encode_bytes(
        9, _encode_bytes(1, _encode_string(1, "hparams") + _encode_bytes(2, bytes(size)))
    )
    return _encode_bytes(5, _encode_bytes(1, _encode_string(1, f"_hparams_/{tag}") + metadata))[:-size]


def _encode_event(wall_time: float, step: int, payload: bytes) -> bytes:
    return _encode_double(1, wall_time) + (_encode_integer(2, step) if step else b"") + payload


def _encode_integer(field_number: int, number: int) -> bytes:
    return b"%c%b" % (field_number << 3, _encode_varint(number))


def _encode_double(field_number: int, number: float) -> bytes:
    return struct.pack("<Bd", field_number << 3 | 1, number)


def _encode_bytes(field_number: int, data: bytes) -> bytes:
    return b"%c%b%b" % (field_number << 3 | 2, _encode_varint(len(data)), data)


def _encode_string(field_number: int, string: str) -> bytes:
    return _encode_bytes(field_number, string.encode(errors="backslashreplace"))


def _encode_varint(number: int) -> bytes:
    return b"%c" % number if number < 128 else b"%c%b" % (number & 127 | 128, _encode_varint(number >> 7))


def _encode_record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _compute_checksum(length) + data + _compute_checksum(data)


def _compute_checksum(data: bytes) -> bytes:
    """Return the CRC-32C, masked as TFRecord files have it."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
