"""Renders parameters as command-line arguments, in the conventions of argparse and Hydra."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tuner.core.metrics import to_plain_data

type Parameters = Mapping[str, Any]

_UNQUOTED_HYDRA_STRING = re.compile(
    r"(?!(?:true|false|null|inf|nan)\Z)[A-Za-z/][\w./-]*", re.IGNORECASE | re.ASCII
)


def render_argparse(parameters: Parameters) -> list[str]:
    """Return `--name=value`; `--name` for True; `--name 1 2` for a list; nothing for False and None."""
    arguments = []
    for name, value in parameters.items():
        if value is True:
            arguments.append(f"--{name}")
        elif isinstance(value, list | tuple):
            arguments += [f"--{name}", *map(str, value)]
        elif value is not False and value is not None:
            arguments.append(f"--{name}={value}")
    return arguments


def render_assignments(parameters: Parameters) -> list[str]:
    """Return `--name=value` for every value, as a W&B agent does."""
    return [f"--{name}={value}" for name, value in parameters.items()]


def render_flags(parameters: Parameters) -> list[str]:
    """Return `--name=value`; `--name` for True; nothing for False."""
    return [
        f"--{name}" + f"={value}" * (value is not True)
        for name, value in parameters.items()
        if value is not False
    ]


def render_hydra(parameters: Parameters, prefix: str = "") -> list[str]:
    """Return Hydra overrides, quoted so that each value keeps its type and is not interpolated."""
    return [
        f"{prefix}{name}={_format_hydra_value(to_plain_data(value))}" for name, value in parameters.items()
    ]


def _format_hydra_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_hydra_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_hydra_value(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str) or _UNQUOTED_HYDRA_STRING.fullmatch(value):
        return str(value)
    # Backslashes are escapes only before a quote, the closing quote, or an interpolation.
    escaped = re.sub(
        r"(\\*)('|\$\{|\Z)", lambda match: match[1] * 2 + "\\" * bool(match[2]) + match[2], value
    )
    return f"'{escaped}'"


STYLES: dict[str, Callable[[Parameters], list[str]]] = {
    "argparse": render_argparse,
    "assign": render_assignments,
    "flags": render_flags,
    "hydra": render_hydra,
    "hydra+": functools.partial(render_hydra, prefix="+"),
    "hydra++": functools.partial(render_hydra, prefix="++"),
}
