"""The reports of one trial."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, overload

from tuner.core.metrics import Metrics, flatten_dict

_REPEATED_KEYS = ("trial_id", "date", "hostname", "node_ip")
type _Row = tuple[Any, ...]  # A tuple of keys, followed by the values.


@lru_cache(maxsize=1024)
def _intern_value(value: Any) -> Any:
    """Return an equal value that is already in memory. Every report arrives with its own copies."""
    return value


def _to_dict(row: _Row) -> Metrics:
    return dict(zip(row[0], row[1:]))  # noqa: B905 (a keyword makes the call much slower)


class ReportView(Sequence[Metrics]):
    """An immutable sequence of flattened reports, which shares its rows with a `History`."""

    __slots__ = ("_length", "_rows")

    def __init__(self, rows: list[_Row], length: int) -> None:
        self._rows = rows
        self._length = length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Metrics: ...

    @overload
    def __getitem__(self, index: slice) -> list[Metrics]: ...

    def __getitem__(self, index: int | slice) -> Metrics | list[Metrics]:
        if isinstance(index, slice):
            return [self[position] for position in range(self._length)[index]]
        return flatten_dict(_to_dict(self._rows[range(self._length)[index]]))


class History:
    """Reports by position, from 1. Rows share their keys, since a dict for each needs far more memory."""

    __slots__ = ("_rows", "_viewed_length")

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._viewed_length = 0  # Rows that a `ReportView` shares. They are copied before a change.

    def set_report(self, position: int, metrics: Metrics) -> None:
        """Append a report, or replace the one at `position`."""
        for name in _REPEATED_KEYS:
            if type(value := metrics.get(name)) is str:
                metrics[name] = _intern_value(value)
        if position <= self._viewed_length:
            self._rows, self._viewed_length = self._rows.copy(), 0
        row = (_intern_value(tuple(metrics)), *metrics.values())
        if position > len(self._rows):
            self._rows.append(row)
        else:
            self._rows[position - 1] = row

    def get_report(self, position: int) -> Metrics:
        """Return a copy of the report at `position`."""
        return _to_dict(self._rows[position - 1])

    def get_view(self, length: int) -> ReportView:
        """Return the first `length` reports as an immutable sequence, in constant time."""
        self._viewed_length = max(self._viewed_length, length)
        return ReportView(self._rows, length)

    def sample_reports(self, after: int, last: int, max_count: int) -> list[Metrics]:
        """Return at most `max_count` evenly spaced reports with `after < position <= last`."""
        rows = self._rows[after:last]
        return [_to_dict(row) for row in reversed(rows[:: -1 - (len(rows) - 1) // max_count] if rows else [])]

    def truncate(self, length: int) -> None:
        """Keep only the first `length` reports."""
        if length < len(self._rows):
            self._rows, self._viewed_length = self._rows[:length], 0

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Metrics]:
        return map(_to_dict, self._rows)
