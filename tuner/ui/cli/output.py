"""Prints the commands' output. Unlike a fit's display, it lets a broken pipe end the command."""

import json
import sys
from typing import Any

from tuner.core.metrics import to_strict_json
from tuner.ui import text


def print_text(content: str) -> None:
    """Print `content` with control characters escaped."""
    print(text.escape_unencodable(text.escape_controls(content), sys.stdout), flush=True)


def print_json(value: Any, on_one_line: bool = False) -> None:
    """Print `value` as JSON, with null for NaN and the infinities."""
    print(json.dumps(to_strict_json(value), indent=None if on_one_line else 2, default=str), flush=True)


def format_rows(header: list[str], rows: list[list[Any]], max_width: int = 200) -> str:
    """Return a table of any values. None is an empty cell."""
    cells = [[text.format_cell("" if value is None else value, max_width) for value in row] for row in rows]
    return text.format_table([header, *cells])
