"""Loads a sweep file into mappings that know their line numbers, so that every error can name its line."""

import io
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from tuner.errors import TuneError, format_suggestion, import_extra

yaml = import_extra("yaml", "sweep", "A sweep file")

MAX_FILE_BYTES = 2**20
_REQUIRED = object()
_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
    bool: "true or false",
}


class SweepError(TuneError):
    """A sweep file is invalid."""


class Section(dict[Any, Any]):
    """A YAML mapping, with the position of each key."""

    path: str
    line: int
    key_lines: dict[Any, int]

    def raise_error(self, key: Any, message: str) -> NoReturn:
        """Raise SweepError at the line of `key`, or of this mapping."""
        raise SweepError(f"{self.path}, line {self.key_lines.get(key, self.line)}: {message}")

    def normalize_keys(self, valid_keys: Collection[str]) -> Section:
        """Return a copy with keys in lower case. Raise SweepError for a key outside `valid_keys`."""
        normalized = Section()
        normalized.path, normalized.line, normalized.key_lines = self.path, self.line, {}
        for key, value in self.items():
            keyword = _normalize_keyword(key)
            if keyword not in valid_keys:
                hint = (
                    format_suggestion(keyword, valid_keys) or f" The keys here are {', '.join(valid_keys)}."
                )
                self.raise_error(key, f"Unknown key {key!r}.{hint}")
            if keyword in normalized:
                self.raise_error(key, f"{keyword} occurs twice. Delete one.")
            normalized[keyword], normalized.key_lines[keyword] = value, self.key_lines.get(key, self.line)
        return normalized

    def get_value(self, key: str, expected_type: type, default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, checked against `expected_type`. Without `default`, it is required."""
        value = self.get(key)
        if value is None:
            if default is _REQUIRED:
                self.raise_error(key, f"{key} is missing.")
            return default
        if expected_type is int and type(value) is float and value.is_integer():
            return int(value)
        if expected_type is str and type(value) in (int, float):
            return str(value)
        valid_types = {float: (int, float), dict: (Section,)}.get(expected_type, (expected_type,))
        if type(value) not in valid_types:
            self.raise_error(key, f"{key} must be {_TYPE_NAMES[expected_type]}, got {value!r}.")
        return value

    def get_keyword(self, key: str, keywords: Collection[str], default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, which must be one of `keywords` in any letter case."""
        if self.get(key) is None:
            return self.get_value(key, str, default)
        if (keyword := _normalize_keyword(self[key])) not in keywords:
            hint = format_suggestion(keyword, keywords) or f" Use one of {', '.join(keywords)}."
            self.raise_error(key, f"{key} can't be {self[key]!r}.{hint}")
        return keyword


def to_builtin(value: Any) -> Any:
    """Return `value` with plain dicts in place of sections."""
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    return list(map(to_builtin, value)) if isinstance(value, list) else value


def _normalize_keyword(word: Any) -> str:
    return str(word).strip().lower().replace("-", "_")


class _SweepLoader(yaml.SafeLoader):  # type: ignore[name-defined,misc]
    def construct_document(self, node: Any) -> Any:
        if _measure_expanded_size(node, {}) > MAX_FILE_BYTES:
            raise SweepError(f"The aliases in {self.name} expand to more than 1 MB, or refer to themselves.")
        return super().construct_document(node)

    def construct_section(self, node: Any) -> Iterator[Section]:
        section = Section()
        section.path, section.line, section.key_lines = self.name, node.start_mark.line + 1, {}
        yield section
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.value != "<<":
                key = self.construct_object(key_node)
                is_duplicate = key in section.key_lines
                section.key_lines[key] = key_node.start_mark.line + 1
                if is_duplicate:
                    section.raise_error(key, f"{key} occurs twice. Delete one.")
        section.update(self.construct_mapping(node))


_SweepLoader.add_constructor("tag:yaml.org,2002:map", _SweepLoader.construct_section)
# YAML 1.1 reads 1e-3 as text, and a date as an object that no program can receive.
_SweepLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+\Z"), list("-+.0123456789")
)
_SweepLoader.add_constructor("tag:yaml.org,2002:timestamp", _SweepLoader.construct_yaml_str)


def _measure_expanded_size(node: Any, sizes: dict[int, int]) -> int:
    """Return the characters that `node` has with its aliases expanded, in time linear in the file's size."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if id(node) not in sizes:
        sizes[id(node)] = MAX_FILE_BYTES + 1  # What a cycle finds.
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        sizes[id(node)] = 1 + sum(_measure_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def load_document(path: str) -> Section:
    """Return the top-level mapping of the YAML file `path`."""
    with open(path, "rb") as file:
        content = io.BytesIO(file.read(MAX_FILE_BYTES + 1))
    if len(content.getbuffer()) > MAX_FILE_BYTES:
        raise SweepError(f"{path} is larger than 1 MB, the limit for a sweep file.")
    content.name = path
    try:
        document = yaml.load(content, _SweepLoader)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise SweepError(
            f"{path}, line {error.problem_mark.line + 1}: Invalid YAML: {problem}.{hint}"
        ) from None
    except yaml.YAMLError as error:
        raise SweepError(
            f"{path} is not UTF-8 text. Save it as UTF-8. {' '.join(str(error).split())}"
        ) from None
    except RecursionError:
        raise SweepError(f"{path} is nested too deeply.") from None
    if not isinstance(document, Section):
        raise SweepError(f"{path} must be a mapping with the keys program, method and parameters.")
    return document
