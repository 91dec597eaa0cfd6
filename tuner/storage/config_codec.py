"""Configs in the journal: a JSON form for readers, and a pickle that restores the real objects."""

import base64
import contextlib
import datetime
import io
import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import runtime
from searchers import Domain
from tuner.core.configs import MAX_CONFIG_DEPTH, MAX_CONFIG_ITEMS, describe_config, is_json
from tuner.core.metrics import SCALAR_TYPES, to_plain_data
from tuner.errors import TuneError
from tuner.storage.fingerprints import Fingerprinter, ValueUnavailableError, hash_text
from tuner.storage.labels import make_labels, make_standalone_label
from tuner.storage.pickles import PYTHON_VERSION, VERSION_TRAILER, RebindingUnpickler, get_writer_version

type ConfigPath = list[str | int]


class SpaceObject(NamedTuple):
    """A value in a search space that JSON cannot hold."""

    value: Any
    location: str  # Its path in the space, with the indexes of grids and choices.
    key: str  # The flat key of its parameter.
    is_option: bool  # Whether it belongs to one value of a grid or choice, rather than to every config.


class RemovedOptionError(TuneError):
    """A stored config refers to a grid or choice value that the space no longer has."""


class ConfigCodec:
    """Pickles the space's own objects as references.

    A restored config then holds today's classes and ObjectRefs, and a data set is not stored for each trial.
    A reference is `<fingerprint>-<ordinal>@<location>`, so it stays valid when grid values are inserted.
    """

    def __init__(self, space: Any) -> None:
        self.space_objects = list(iter_space_objects(space))
        self.format1_python_version = PYTHON_VERSION  # The writer of pickles that have no trailer.
        self.replaced_keys: Collection[str] = ()  # Parameters whose changed options count as the old ones.
        self.fingerprinter = Fingerprinter()
        self._objects_by_location = {entry.location: entry for entry in self.space_objects}

    @cached_property
    def objects_by_identity(self) -> dict[str, SpaceObject]:
        """The space's distinct objects. The ordinal tells apart those that have equal content."""
        objects: dict[str, SpaceObject] = {}
        counts: Counter[str] = Counter()
        for entry in {id(entry.value): entry for entry in self.space_objects}.values():
            fingerprint = self._get_fingerprint(entry.value, self.fingerprinter)
            objects[f"{fingerprint}-{counts[fingerprint]}"] = entry
            counts[fingerprint] += 1
        return objects

    @cached_property
    def _references(self) -> dict[int, str]:
        return {id(entry.value): f"{key}@{entry.location}" for key, entry in self.objects_by_identity.items()}

    @cached_property
    def _labels(self) -> dict[tuple[str, int], str]:
        options: dict[str, dict[int, Any]] = defaultdict(dict)
        for entry in self.space_objects:
            options[entry.key][id(entry.value)] = entry.value
        labels = {}
        for key, values in options.items():
            texts = make_labels(list(values.values()), self._hash_identity)
            labels.update({(key, value_id): text for value_id, text in zip(values, texts, strict=True)})
        return labels

    def _hash_identity(self, value: Any) -> str:
        return hash_text(self._references[id(value)].partition("@")[0])

    @staticmethod
    def _get_fingerprint(value: Any, fingerprinter: Fingerprinter | None = None) -> str:
        try:
            return (fingerprinter or Fingerprinter()).compute_fingerprint(value)
        except ValueUnavailableError:
            return "unavailable"

    def encode_fields(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the values of a record's `config`, `pickled`, `labels` and `timestamps`."""
        described = describe_config(config)
        if is_json(config):
            return {"config": described, "pickled": None, "labels": {}, "timestamps": []}
        labels: dict[str, str] = {}
        timestamps: list[tuple[ConfigPath, str]] = []
        for path, value in _iter_leaves(config, [], Mapping):
            key = "/".join(map(str, path))
            if (label := self._format_label(key, value, 0)) is not None:
                labels[key] = label
        for path, value in _iter_leaves(config, [], Mapping | list | tuple):
            if kind := _get_timestamp_kind(value):
                timestamps.append((path, kind))
        pickled = base64.b64encode(self._dump_config(config, described)).decode()
        return {"config": described, "pickled": pickled, "labels": labels, "timestamps": timestamps}

    def _format_label(self, key: str, value: Any, depth: int) -> str | None:
        """Return None for a value that a table can show as it is."""
        if type(value) in SCALAR_TYPES or _get_timestamp_kind(value) or depth > MAX_CONFIG_DEPTH:
            return None
        if isinstance(value, list | tuple) and len(value) <= MAX_CONFIG_ITEMS:
            labels = [self._format_label(key, item, depth + 1) for item in value]
            if not any(labels):
                return None
            return f"[{', '.join(label or str(item) for label, item in zip(labels, value, strict=True))}]"
        if isinstance(value, str) or not isinstance(to_plain_data(value, MAX_CONFIG_ITEMS), str):
            return None
        return self._labels.get((key, id(value))) or make_standalone_label(value, self._get_fingerprint)

    def _dump_config(self, config: dict[str, Any], described: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        try:
            _ConfigPickler(buffer, self._references).dump(config)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The config {described} cannot be sent to a trial: {error}. "
                "Put a name in the config, and create the object inside the trainable."
            ) from error
        return buffer.getvalue() + VERSION_TRAILER

    def decode(self, described: dict[str, Any], pickled: str | None) -> dict[str, Any]:
        """Return the config with today's objects. Raises RemovedOptionError if the space lacks one of them."""
        if pickled is None:
            return described
        writer_version = PYTHON_VERSION
        try:
            data = base64.b64decode(pickled)
            writer_version = get_writer_version(data) or self.format1_python_version
            return dict(_ConfigUnpickler(data, writer_version, self).load())
        except RemovedOptionError:
            raise
        except Exception as error:
            remedy = "Its classes must have the modules and names that they had"
            if writer_version != PYTHON_VERSION:
                remedy = (
                    f"Python {writer_version} stored it and this is Python {PYTHON_VERSION}, so run the "
                    "script that defines its classes with RunConfig(resume=True)"
                )
            raise TuneError(
                f"Cannot restore the config {described}: {error}. {remedy}. "
                "To only read the results, use ResultGrid.from_path()."
            ) from error

    def resolve_reference(self, reference: str) -> Any:
        """Return the object of today's space that a stored reference stands for."""
        # Format 1 stored the location alone, which starts with a slash.
        identity, location = ("", reference) if reference.startswith("/") else reference.split("@", 1)
        entry = self._objects_by_location.get(location)
        if entry and not (identity and entry.is_option):
            return entry.value
        if same_object := self.objects_by_identity.get(identity):
            return same_object.value
        if entry and entry.key in self.replaced_keys:
            return entry.value
        raise RemovedOptionError(f"A stored config holds the value at {location}, which param_space lacks.")


class _ConfigPickler(runtime.Pickler):
    def __init__(self, file: io.BytesIO, references_by_id: dict[int, str]) -> None:
        super().__init__(file)
        self._references_by_id = references_by_id

    def persistent_id(self, value: Any) -> str | None:
        return self._references_by_id.get(id(value))


class _ConfigUnpickler(RebindingUnpickler):
    def __init__(self, data: bytes, writer_version: str, codec: ConfigCodec) -> None:
        super().__init__(data, writer_version)
        self._codec = codec

    def persistent_load(self, reference: str) -> Any:
        return self._codec.resolve_reference(reference)


def iter_space_objects(
    value: Any, location: str = "", key: str = "", is_option: bool = False, in_list: bool = False
) -> Iterator[SpaceObject]:
    """Yield the values in a search space that JSON cannot hold."""
    if type(value) in SCALAR_TYPES or location.count("/") > MAX_CONFIG_DEPTH:
        return
    if isinstance(value, Domain):
        yield from _iter_options(getattr(value, "categories", ()), location, key, in_list)
    elif isinstance(value, Mapping) and "grid_search" in value:
        yield from _iter_options(value["grid_search"], f"{location}/'grid_search'", key, in_list)
    elif not _is_plain_container(value) or (len(value) > MAX_CONFIG_ITEMS and not _has_variable(value)):
        yield SpaceObject(value, location, key, is_option)
    else:
        in_list = in_list or not isinstance(value, Mapping)
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(item) not in SCALAR_TYPES:
                item_key = key if in_list else f"{key}/{name}" if location else str(name)
                item_location = f"{location}/{to_plain_data(name)!r}"
                yield from iter_space_objects(item, item_location, item_key, is_option, in_list)


def _iter_options(options: Any, location: str, key: str, in_list: bool) -> Iterator[SpaceObject]:
    if isinstance(options, list | tuple):
        for index, option in enumerate(options):
            yield from iter_space_objects(option, f"{location}/{index}", key, True, in_list)


def _is_plain_container(value: Any) -> bool:
    return type(value).__module__ == "builtins" and isinstance(value, Mapping | list | tuple)


def _has_variable(container: Any) -> bool:
    items = container.values() if isinstance(container, Mapping) else container
    return any(isinstance(item, Domain) or (type(item) is dict and "grid_search" in item) for item in items)


def _iter_leaves(value: Any, path: ConfigPath, container_type: Any) -> Iterator[tuple[ConfigPath, Any]]:
    if isinstance(value, container_type) and len(value) <= MAX_CONFIG_ITEMS and len(path) <= MAX_CONFIG_DEPTH:
        items = ((str(k), v) for k, v in value.items()) if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            if type(item) not in SCALAR_TYPES:
                yield from _iter_leaves(item, [*path, name], container_type)
    elif path:
        yield path, value


def _get_timestamp_kind(value: Any) -> str | None:
    if type(value).__name__ in ("Timestamp", "datetime64"):
        return "pandas"
    if isinstance(value, datetime.date):
        return "datetime" if isinstance(value, datetime.datetime) else "date"
    return None


def restore_timestamps(described: dict[str, Any], timestamps: list[tuple[ConfigPath, str]]) -> None:
    """Convert the text of each timestamp in a config's JSON form back, in place. This unpickles nothing."""
    for path, kind in timestamps:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # An edited value stays as it is.
            container: Any = described
            for name in path[:-1]:
                container = container[name]
            container[path[-1]] = _parse_timestamp(container[path[-1]], kind)


def _parse_timestamp(value: Any, kind: str) -> Any:
    if kind == "pandas":
        import pandas

        return pandas.Timestamp(value)
    return (datetime.date if kind == "date" else datetime.datetime).fromisoformat(value)
