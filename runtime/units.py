"""Parses and formats sizes and durations."""

import math
import re
from datetime import timedelta
from numbers import Real

_BYTES_BY_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: 1024 ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix in ("", "b", "i", "ib")
}
_SECONDS_BY_UNIT = {
    name: seconds
    for names, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    ]
    for name in names.split()
}
_MAX_TEXT_LENGTH = 100  # Longer text is rejected without being parsed.
_NUMBER_PATTERN = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"


def parse_size(value: object, name: str = "size") -> int:
    """Return bytes, from a number or text such as "32GB". A GB is 1024 MB, as in batch systems."""
    size = _to_float(value)
    if isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
        match = re.fullmatch(rf"({_NUMBER_PATTERN})\s*([a-z]*)", value.strip().lower())
        if match and match[2] in _BYTES_BY_UNIT:
            size = float(match[1]) * _BYTES_BY_UNIT[match[2]]
    if not 0 <= size < math.inf:
        raise ValueError(
            f'{name}={value!r:.{_MAX_TEXT_LENGTH}} is not a size. Give bytes, or text such as "512MB" or "32GB".'
        )
    return int(size)


def parse_duration(value: object, name: str = "duration") -> float:
    """Return seconds, from a number, a timedelta or text such as "2h" or "1h 30m"."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _to_float(value)
    if isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
        text = value.strip().lower()
        part_pattern = rf"({_NUMBER_PATTERN})\s*([a-z]+)\s*"
        parts = re.findall(part_pattern, text)
        if re.fullmatch(_NUMBER_PATTERN, text):
            seconds = float(text)
        elif (
            parts
            and not re.sub(part_pattern, "", text)
            and all(unit in _SECONDS_BY_UNIT for _, unit in parts)
        ):
            seconds = sum(float(amount) * _SECONDS_BY_UNIT[unit] for amount, unit in parts)
    if not seconds >= 0:
        raise ValueError(
            f"{name}={value!r:.{_MAX_TEXT_LENGTH}} is not a duration. "
            'Give seconds, a timedelta, or text such as "90s" or "2h".'
        )
    return seconds


def format_size(size: float) -> str:
    """Return a number of bytes as text such as "1.5 GB"."""
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if abs(size) < 1024 or unit == "TB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"


def _to_float(value: object) -> float:
    try:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan
