"""JSON that keeps NaN and the infinities, which are valid metric values."""

import json
import math
from operator import countOf
from typing import Any

import msgspec

from tuner.core.metrics import MAX_REPORT_DEPTH, estimate_min_size

_RECORD_DEPTH = 5  # The levels that a record may add around a report.

_encode_fast = msgspec.json.Encoder().encode
_encode_exact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def from_json(data: bytes) -> Any:
    """Parse `data`. Raises ValueError, also for nesting so deep that recursive consumers would fail."""
    try:
        value = json.loads(data)
        if may_exceed_depth(data):
            estimate_min_size(value, math.inf, MAX_REPORT_DEPTH + _RECORD_DEPTH)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def may_exceed_depth(data: bytes) -> bool:
    """Return False if `data` has too few brackets to be nested more than `MAX_REPORT_DEPTH` levels."""
    # `replace` searches with memchr, and is five times as fast as `count`.
    size = len(data)
    return (
        size > 2 * MAX_REPORT_DEPTH
        and size - len(data.replace(b"{", b"").replace(b"[", b"")) > MAX_REPORT_DEPTH
    )


def to_json(value: Any, metrics: dict[str, Any] | None = None) -> bytes:
    """Encode `value`. `metrics` is a part of it in which None is common, and only serves speed."""
    # msgspec is ten times as fast as json, but writes null for NaN. Any null that is not a known None may be one.
    try:
        data = _encode_fast(value)
        if data.count(b"null") == (countOf(metrics.values(), None) if metrics else 0):
            return data
    except UnicodeEncodeError, OverflowError:
        pass
    return _encode_exact(msgspec.to_builtins(value)).encode()
