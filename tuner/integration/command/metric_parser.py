"""Parses metrics from the lines that a program prints."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

type Metrics = dict[str, float]

_MAX_INTEGER_DIGITS = 30


class CommandError(RuntimeError):
    """A command failed, did not print its metrics, or modified a file that trials share."""


class MetricParser:
    """Groups matches into reports, one for each value of `primary_metric`.

    A value is in at most one report, and the values of one line are in the same report.
    """

    def __init__(self, patterns: Mapping[str, re.Pattern[str]], primary_metric: str | None) -> None:
        self._patterns, self._primary_metric = patterns, primary_metric
        self._pending: Metrics = {}
        self._matched_names: set[str] = set()
        self._displayed_matches: list[tuple[str, str]] = []

    def get_unmatched_names(self) -> list[str]:
        """Return the metrics whose pattern has not matched any line."""
        return [name for name in self._patterns if name not in self._matched_names]

    def parse_line(self, line: str) -> Iterator[Metrics]:
        """Yield the reports that `line` completes."""
        positioned_matches = sorted(
            (match.start(), name, match[pattern.groups] or "")
            for name, pattern in self._patterns.items()
            for match in pattern.finditer(line.rstrip("\r\n"))
        )
        matches = [(name, text) for _, name, text in positioned_matches]
        is_redraw = matches == self._displayed_matches  # A progress bar repeats its values after each \r.
        self._displayed_matches = (matches or self._displayed_matches) if line.endswith("\r") else []
        for row in _split_rows([] if is_redraw else matches, line):
            self._matched_names.update(row)
            if self._primary_metric in self._pending and not self._pending.keys().isdisjoint(row):
                yield self.flush_pending()  # The missing metrics are printed less often.
            self._pending.update(row)
            if len(self._pending) == len(self._patterns):
                yield self.flush_pending()

    def flush_pending(self) -> Metrics:
        """Return the values that are in no report yet, and forget them."""
        pending, self._pending = self._pending, {}
        return pending


def compile_patterns(metrics: Mapping[str, str | re.Pattern[str]]) -> dict[str, re.Pattern[str]]:
    """Validate the `metrics` argument of `command`, and compile its patterns."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"loss": r"val_loss=(\\S+)"}}, got {metrics!r}.')
    return {name: _compile_pattern(name, pattern) for name, pattern in metrics.items()}


def _compile_pattern(name: str, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(name, str) or not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"The names and patterns of metrics must be strings, got {name!r}: {pattern!r}.")
    try:
        compiled = re.compile(pattern)
    except (re.PatternError, OverflowError, RecursionError) as error:
        raise ValueError(f"The pattern for {name!r} is not a regular expression: {error}.") from None
    if compiled.groups != 1:
        raise ValueError(
            f"The pattern for {name!r} has {compiled.groups} groups. It requires one, around the number, "
            'as in r"val_loss=(\\S+)". Write other groups as (?:...).'
        )
    return compiled


def _split_rows(matches: list[tuple[str, str]], line: str) -> list[Metrics]:
    """Return one row for the line, or several if a metric occurs in it more than once."""
    rows: list[Metrics] = []
    for name, text in matches:
        if not rows or name in rows[-1]:
            rows.append({})
        rows[-1][name] = _parse_number(name, text, line)
    return rows


def _parse_number(name: str, text: str, line: str) -> float:
    text = text.strip().rstrip(",;:.)]}%").strip("'\"")
    with suppress(ValueError):
        return int(text) if len(text) <= _MAX_INTEGER_DIGITS else float(text)
    with suppress(ValueError):
        return float(text)
    raise CommandError(
        f"The pattern for {name!r} matched {text[:100]!r}, which is not a number, in {line.strip()[:500]!r}."
    )
