"""The checksums in a format 1 `created` record. The algorithm is frozen: it must reproduce stored values."""

import marshal
import os
import zlib
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

_NUMBER_TYPES = frozenset({bool, int, float, type(None)})
_ARRAY_PACKAGES = ("numpy", "pandas", "torch", "jax", "jaxlib", "tensorflow", "scipy")


def find_changed_checksums(
    stored: Mapping[str, int], parameters: Mapping[str, Any], objects_by_location: Mapping[str, Any]
) -> list[str]:
    """Return the names of the `with_parameters` values that differ from `stored`, and "param_space" if it does."""
    inputs = {f"with_parameters({name}=...)": (name, value) for name, value in parameters.items()}
    if arrays := {
        key: value for key, value in objects_by_location.items() if _get_contents(value) is not None
    }:
        inputs["an array, tensor or table in param_space"] = ("param_space", arrays)
    return [
        name
        for key, (name, value) in inputs.items()
        if key in stored and stored[key] != _compute_checksum(value)
    ]


def _compute_checksum(value: Any, ancestor_ids: tuple[int, ...] = (), in_list: bool = False) -> int:
    value_type = type(value)
    if value_type is str and value.startswith("/"):
        return _hash_plain(os.path.basename(value)) if in_list else 0
    if value_type in _NUMBER_TYPES or value_type is str:
        return _hash_plain(value)
    if isinstance(value, date | time | timedelta | Decimal | range | complex):
        return _hash_plain(str(value))
    if value_type in (bytes, bytearray, memoryview):
        return zlib.crc32(value) if value_type is not memoryview or value.c_contiguous else 0
    if id(value) in ancestor_ids:
        return 0
    ancestor_ids = (*ancestor_ids, id(value))
    if isinstance(value, list | tuple):
        if _NUMBER_TYPES.issuperset(map(type, value)):
            return _hash_plain(list(value))
        return _hash_plain([_compute_checksum(item, ancestor_ids, True) for item in value])
    if isinstance(value, set | frozenset):
        return sum(_compute_checksum(item, ancestor_ids, True) for item in value) % 2**32
    if isinstance(value, dict):
        pairs = (
            [_compute_checksum(key, ancestor_ids, True), _compute_checksum(item, ancestor_ids)]
            for key, item in value.items()
        )
        return sum(map(_hash_plain, pairs)) % 2**32
    try:
        contents = list(_get_contents(value) or ())
    except MemoryError:
        raise
    except Exception:
        return 0
    return _compute_checksum(contents, ancestor_ids) if contents else 0


def _hash_plain(value: Any) -> int:
    return zlib.crc32(marshal.dumps(value, 2))


def _get_contents(value: Any) -> Any:
    value_type = type(value)
    package = value_type.__module__.partition(".")[0]
    if package not in _ARRAY_PACKAGES:
        return None
    if value_type.__name__ in ("TensorDataset", "Subset"):
        return vars(value).values()
    return _iter_array_contents(value, package) if hasattr(value_type, "shape") else None


def _iter_array_contents(array: Any, package: str) -> Iterator[Any]:
    if package == "pandas":
        yield _get_cells(array) if array.ndim == 1 else [[name, _get_cells(c)] for name, c in array.items()]
        yield getattr(array, "index", None)
    elif package == "scipy":
        rows = array.tocsr()
        yield from (rows.shape, rows.data, rows.indices, rows.indptr)
    elif package == "torch":
        import torch

        yield tuple(array.shape)
        yield memoryview(array.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    else:
        import numpy

        array = numpy.asarray(array)
        yield array.shape
        flat = numpy.ascontiguousarray(array).reshape(-1)
        yield flat.tolist() if array.dtype.hasobject else flat.view(numpy.uint8).data


def _get_cells(column: Any) -> Any:
    import pandas

    if isinstance(column.dtype, pandas.StringDtype) or not pandas.api.types.is_extension_array_dtype(column):
        return column.to_numpy()
    return pandas.util.hash_pandas_object(pandas.Series(column), index=False).to_numpy()
