"""A command line with placeholders."""

import os
import re
import shlex
import string
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tuner.core.metrics import flatten_dict
from tuner.errors import format_suggestion
from tuner.integration.command.argument_styles import STYLES

_ALL_PARAMETERS = "args"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{[^{}\s]*\}""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>`]+|\$[\w(]+|(?<!\S)#")
_TYPOGRAPHIC_CHARACTER = re.compile(r"[\u2018\u2019\u201c\u201d\xa0]|(?<!\S)[\u2013\u2014]")
_SECOND_COMMAND = re.compile(r"\n[ \t]*[^\s'-]")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_EXCESSIVE_WIDTH = re.compile(r"\d{4}")


class _Segment(NamedTuple):
    """Literal text, and the placeholder that follows it."""

    text: str
    field: str | None
    format_spec: str


class CommandTemplate:
    """A parsed command. It is split into words before values are substituted, so no value is parsed."""

    def __init__(self, template: str | Sequence[str]) -> None:
        self.words = words = _split_words(template)
        self._parsed_words = [_parse_word(word) for word in words]
        self._fields = {segment.field for word in self._parsed_words for segment in word if segment.field}
        self._assignment_count = next(
            (index for index, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words)
        )
        program_words = words[self._assignment_count :]
        if not program_words or not program_words[0]:
            raise ValueError(f"The command {template!r} names no program.")
        self._is_python = program_words[0] in ("python", "python3")
        self._shell_code_index = _find_shell_code_index(words)
        script = next((word for word in program_words if word.endswith((".py", ".sh"))), program_words[0])
        self.name = re.sub(r"\W", "_", os.path.splitext(os.path.basename(script))[0]) or "command"

    def render(
        self, config: Mapping[str, Any], context: Mapping[str, Any]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the arguments, and the variables that `NAME=value` words before the program set.

        `context` has the values of placeholders that are not parameters, such as `trial_dir`.
        """
        parameters = flatten_dict(dict(config))
        values = {**context, **config, **parameters}
        unused = self._select_unused(parameters)
        words: list[str] = []
        for index, segments in enumerate(self._parsed_words):
            if index > self._assignment_count and index != self._shell_code_index:
                follows_option = words[-1].startswith("-") and "=" not in words[-1]
                expansion = _expand_word(segments, values, parameters, unused, follows_option)
                if expansion is not None:
                    words += expansion
                    continue
            is_shell_code = index == self._shell_code_index
            words.append(
                "".join(_render_segment(part, values, parameters, is_shell_code) for part in segments)
            )
        variables = dict(word.split("=", 1) for word in words[: self._assignment_count])
        program, *arguments = words[self._assignment_count :]
        # The Python on PATH may belong to another environment.
        return [sys.executable if self._is_python else program, *arguments], variables

    def check_parameters_used(self, config: Mapping[str, Any]) -> None:
        """Raise ValueError if `config` has a parameter that no placeholder passes to the program."""
        has_args = _ALL_PARAMETERS in self._fields and _ALL_PARAMETERS not in config
        passes_config = has_args or not self._fields.isdisjoint(["config_json", "config_file"])
        if not passes_config and (unused := self._select_unused(flatten_dict(dict(config)))):
            name = next(iter(unused))
            raise ValueError(
                f"The config has {name!r}, but the command has no {{{name}}}, so it would have no effect. "
                "Add that or {args} to the command, or begin its name with an underscore."
            )

    def _select_unused(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in parameters.items()
            if not name.startswith("_") and not any(_is_within(name, field) for field in self._fields)
        }


def _is_within(name: str, field: str) -> bool:
    return name == field or name.startswith(f"{field}/")


def _expand_word(
    segments: list[_Segment],
    values: Mapping[str, Any],
    parameters: Mapping[str, Any],
    unused: Mapping[str, Any],
    follows_option: bool,
) -> list[str] | None:
    """Return the arguments of a placeholder that stands for any number of them, or None for another word."""
    match segments:
        case [_Segment("", "args", style)] if style in ("", *STYLES) and "args" not in values:
            selected = unused
        case [_Segment("", str(field), style)] if style in STYLES:
            selected = {name: value for name, value in parameters.items() if _is_within(name, field)}
        case [_Segment("", str(field), "")] if not follows_option and _is_option_list(values.get(field)):
            return list(map(str, values[field]))
        case _:
            return None
    return STYLES[style or "argparse"]({name.replace("/", "."): value for name, value in selected.items()})


def _is_option_list(value: Any) -> bool:
    return isinstance(value, list) and (not value or (isinstance(value[0], str) and value[0].startswith("-")))


def _render_segment(
    segment: _Segment, values: Mapping[str, Any], parameters: Mapping[str, Any], is_shell_code: bool
) -> str:
    field, format_spec = segment.field, segment.format_spec
    if field is None:
        return segment.text
    if field not in values:
        raise ValueError(
            f"The command has {{{field}}}, but the config has {list(parameters)}."
            f"{format_suggestion(field, parameters)} For a parameter that only some configs have, write "
            f"{{{field}:argparse}} or {{args}} as a word of its own. For a literal brace, write two."
        )
    try:
        text = format(values[field], format_spec)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(
            f"The command has {{{field}:{format_spec}}}, which can't format {values[field]!r}: {error}."
        ) from None
    if is_shell_code and shlex.quote(text) != text:
        raise ValueError(
            f"The command puts {{{field}}} into a shell's code, where {text!r} would not stay one value. "
            f"""Pass it as an argument: sh -c 'program "$1"' sh {{{field}}}."""
        )
    return segment.text + text


def _split_words(template: str | Sequence[str]) -> list[str]:
    if isinstance(template, list | tuple):
        return list(map(str, template))
    if not isinstance(template, str):
        raise TypeError(f"A command must be a string or a list of arguments, got {template!r}.")
    joined = re.sub(r"\\[ \t]*\r?\n", "", template)
    try:
        words = shlex.split(joined)
    except ValueError as error:
        raise ValueError(f"The command {template!r} can't be split into arguments: {error}.") from None
    unquoted_text = _QUOTED.sub("'", joined)
    if match := _SHELL_SYNTAX.search(unquoted_text):
        raise ValueError(
            f"The command has {match[0]!r}, but it runs without a shell. Quote it to pass it literally, or "
            "write a script that takes the values as arguments. Its output is stored in the trial's directory."
        )
    if _SECOND_COMMAND.search(unquoted_text.strip()):
        raise ValueError(
            "The command has a line that may be a second command. If it continues the previous line, end that "
            "with a backslash. To run two programs, write a script that takes the values as arguments."
        )
    if match := _TYPOGRAPHIC_CHARACTER.search(unquoted_text):
        raise ValueError(
            f"The command has {match[0]!a}, which only looks like a quote, dash or space. Retype or quote it."
        )
    return [word if "\0" in word else _expand_user(word) for word in words]


def _expand_user(word: str) -> str:
    """Expand `~` as a shell does: at the start of a word, or of the value in `NAME=value`."""
    start = match.end() if (match := _ASSIGNMENT.match(word)) else 0
    return word[:start] + os.path.expanduser(word[start:])


def _parse_word(word: str) -> list[_Segment]:
    try:
        parts = list(string.Formatter().parse(word))
    except ValueError as error:
        raise ValueError(f"The command has {word!r}: {error}. For a literal brace, write two.") from None
    for _, field, format_spec, conversion in parts:
        if field == "" or conversion or _EXCESSIVE_WIDTH.search(format_spec or ""):
            raise ValueError(f"The command has {word!r}. A placeholder looks like {{lr}} or {{lr:.5f}}.")
    return [_Segment(text, field, format_spec or "") for text, field, format_spec, _ in parts]


def _find_shell_code_index(words: list[str]) -> int | None:
    """Return the index of CODE in `sh -c CODE`."""
    shell_index = next((i for i, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    has_code = False
    for index in range(shell_index + 1, len(words)):
        if words[index].startswith(("-", "+")):
            has_code |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[index]))
        elif not re.fullmatch(r"[-+][a-zA-Z]*[oO]", words[index - 1]):  # As in -o pipefail.
            return index if has_code else None  # Options after a script's name belong to the script.
    return None
