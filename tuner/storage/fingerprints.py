"""Content hashes of arbitrary values, equal in every process that builds the same value."""

import functools
import hashlib
import itertools
import linecache
import marshal
import os
import re
import sys
import types
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import runtime
from tuner.core.metrics import SCALAR_TYPES

_NUMBER_TYPES = frozenset({bool, int, float, type(None)})
_MAX_DEPTH = 60
_OBJECT_REF_TIMEOUT_S = 10.0
# Objects of these packages are handles or process state. They differ in every run and decide no score.
_HANDLE_PACKAGES = frozenset({
    "_asyncio", "_io", "_queue", "_random", "_socket", "_thread", "asyncio", "concurrent", "ctypes",
    "distributed", "io", "logging", "loguru", "mlflow", "multiprocessing", "queue", "random", "rich", "runtime",
    "socket", "sqlite3", "subprocess", "tempfile", "tensorboard", "tensorboardX", "threading", "tqdm", "wandb",
    "weakref",
})  # fmt: skip
_HANDLE_MODULES = ("numpy.random", "torch.utils.tensorboard")
# Our own objects hold the state of earlier fits.
_STATEFUL_MODULES = (
    "searchers.",
    "tuner.core.schedulers",
    "tuner.core.stoppers",
    "tuner.integration.loggers",
    "tuner.results",
    "tuner.ui",
)
# Their pickled forms differ between versions of Python. Their text does not.
_TEXT_PACKAGES = frozenset({"datetime", "decimal", "fractions", "re", "typing", "uuid", "zoneinfo"})
# Arrays of other packages may be lazy or remote, and are hashed through their pickled description.
_ARRAY_PACKAGES = frozenset({"jax", "jaxlib", "numpy", "pandas", "scipy", "tensorflow", "torch"})
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "TMPDIR", "_CONDOR_SCRATCH_DIR")


class ValueUnavailableError(Exception):
    """A value holds an ObjectRef whose task failed or is still running."""


class Fingerprinter:
    """Hashes values by content. Functions and classes count by name and captured values, not by code."""

    def __init__(self) -> None:
        self.reached_code: list[Any] = []  # The functions and classes inside the values hashed so far.
        self._digests: dict[int, tuple[Any, str]] = {}  # Holds each value, so that its id is not reused.
        self._scratch_pattern = _compile_scratch_pattern()

    def compute_fingerprint(self, value: Any) -> str:
        """Return a number's own text, or else 16 hex digits. Raises ValueUnavailableError."""
        if type(value) in _NUMBER_TYPES:
            return self._encode_value(value, 0)
        return hash_text(self._encode_value(value, 0))

    def _encode_value(self, value: Any, depth: int) -> str:
        value_type = type(value)
        if value_type is int and value.bit_length() > 256:
            return hash_text(hex(value))
        if value_type in _NUMBER_TYPES:
            return repr(value)
        if value_type is str:
            return repr(self._mask_scratch_paths(value))
        if entry := self._digests.get(id(value)):
            return entry[1]
        if depth > _MAX_DEPTH:
            return value_type.__name__
        self._digests[id(value)] = (value, "(cycle)")
        try:
            digest = hash_text(self._encode_object(value, depth + 1))
        except ValueUnavailableError, MemoryError:
            del self._digests[id(value)]
            raise
        except Exception:  # Every library has lazy or symbolic values that yield no content.
            digest = value_type.__name__
        self._digests[id(value)] = (value, digest)
        return digest

    def _encode_items(self, items: Collection[Any], depth: int) -> str:
        item_types = set(map(type, items))
        if item_types <= _NUMBER_TYPES:
            return _hash_buffer(marshal.dumps(list(items), 2))  # Later versions mark shared objects.
        if item_types <= {list, tuple}:
            item_types = set(map(type, itertools.chain.from_iterable(items)))
        if item_types <= SCALAR_TYPES:
            return self._mask_scratch_paths(repr(list(items)))
        return ",".join([self._encode_value(item, depth) for item in items])

    def _encode_mapping(self, mapping: Mapping[Any, Any], depth: int) -> str:
        encode = self._encode_value
        return ",".join(sorted([f"{encode(k, depth)}:{encode(v, depth)}" for k, v in mapping.items()]))

    def _encode_object(self, value: Any, depth: int) -> str:
        value_type = type(value)
        module = value_type.__module__
        package = module.partition(".")[0]
        if value_type in (list, tuple):
            return f"[{self._encode_items(value, depth)}]"
        if isinstance(value, dict) or (isinstance(value, Mapping) and package == "builtins"):
            return f"{{{self._encode_mapping(value, depth)}}}"
        if isinstance(value, set | frozenset):
            return f"set({','.join(sorted([self._encode_value(item, depth) for item in value]))})"
        if isinstance(value, bytes | bytearray | memoryview):
            return _hash_buffer(value if memoryview(value).c_contiguous else bytes(value))
        if isinstance(value, os.PathLike) and package == "pathlib":
            return self._encode_value(os.fspath(value), depth)
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            return self._encode_definition(value, depth)
        if isinstance(value, runtime.ObjectRef):
            return self._encode_value(_fetch_object(value), depth)
        if (
            package in _TEXT_PACKAGES
            or module == "numpy.dtypes"
            or isinstance(value, range | complex | slice)
        ):
            return str(value)
        if is_array(value):
            return self._encode_array(value, package, depth)
        self.reached_code.append(value_type)
        return f"{value_type.__name__}({self._encode_items(_get_state(value, module, package), depth)})"

    def _encode_definition(self, definition: Any, depth: int) -> str:
        self.reached_code.append(definition)
        if not isinstance(definition, types.FunctionType):
            return str(definition.__name__)
        name = get_lambda_source(definition) or definition.__name__
        if name == "<lambda>":
            name = hash_code(definition.__code__)
        if "<" not in definition.__code__.co_qualname:
            return name
        return f"{name}({self._encode_mapping(get_captured_values(definition), depth)})"

    def _encode_array(self, array: Any, package: str, depth: int) -> str:
        if package == "pandas":
            columns = [(None, array)] if array.ndim == 1 else array.items()
            parts = [f"{name!r}:{self._encode_column(column, depth)}" for name, column in columns]
            return f"{parts}{self._encode_column(array.index, depth) if hasattr(array, 'index') else ''}"
        if package == "scipy":
            rows = array.tocsr()
            buffers = (rows.data, rows.indices, rows.indptr)
            return f"{rows.shape}{[self._encode_array(buffer, 'numpy', depth) for buffer in buffers]}"
        if package == "torch":
            torch, tensor = sys.modules["torch"], array.detach().cpu()
            if tensor.layout != torch.strided:
                tensor = tensor.to_sparse().coalesce()
                parts = [self._encode_array(t, "torch", depth) for t in (tensor.indices(), tensor.values())]
                return f"{tuple(array.shape)}{parts}"
            data = tensor.reshape(-1).contiguous().view(torch.uint8).numpy()  # numpy has no bfloat16.
            return f"{tuple(array.shape)}{array.dtype}{_hash_buffer(data)}"
        import numpy

        array = numpy.asarray(array)
        flat = numpy.ascontiguousarray(array).reshape(-1)
        if array.dtype.hasobject:
            return f"{array.shape}{hash_text(self._encode_items(flat.tolist(), depth))}"
        return f"{array.shape}{array.dtype}{_hash_buffer(flat.view(numpy.uint8))}"

    def _encode_column(self, column: Any, depth: int) -> str:
        import pandas

        if pandas.api.types.is_extension_array_dtype(column) and not isinstance(
            column.dtype, pandas.StringDtype
        ):
            # Converted to numpy, each timestamp, category or interval would become a Python object.
            column = pandas.util.hash_pandas_object(pandas.Series(column), index=False)
        return self._encode_array(column.to_numpy(), "numpy", depth)

    def _mask_scratch_paths(self, text: str) -> str:
        return self._scratch_pattern.sub("<job>", text) if self._scratch_pattern and "/" in text else text


def _get_state(value: Any, module: str, package: str) -> list[Any]:
    """Return the parts of an instance that make up its content."""
    value_type = type(value)
    if hasattr(value_type, "describe_inputs"):
        return [value.describe_inputs()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    if package in _HANDLE_PACKAGES or module.startswith(_HANDLE_MODULES) or module == "torch._C":
        return []
    if module.startswith(_STATEFUL_MODULES):
        return []
    base_packages = {base.__module__.partition(".")[0] for base in value_type.__mro__}
    if "keras" in base_packages and hasattr(value, "get_config"):  # Its pickle is an archive with a date.
        weights = value.get_weights() if hasattr(value, "get_weights") else []
        return [_drop_keras_names(value.get_config()), weights]
    if "datasets" in base_packages and "_fingerprint" in attributes:  # Its tables may not fit in memory.
        return [attributes["_fingerprint"]]
    if "torch" in base_packages and hasattr(value, "state_dict") and hasattr(value, "named_modules"):
        # Private attributes hold hook ids and differ between versions of torch.
        public_attributes = {k: v for k, v in attributes.items() if k[0] != "_" and k != "training"}
        return [public_attributes, *map(attributes.get, ("_parameters", "_buffers", "_modules"))]
    try:
        reduction = value.__reduce_ex__(4)
    except Exception:
        return [attributes]
    if isinstance(reduction, str):
        return [reduction]
    arguments, state, list_items, dict_items = (list(reduction) + [None] * 3)[1:5]
    if isinstance(state, dict):
        state = {key: item for key, item in state.items() if key != "_sklearn_version"}
    return [arguments, state, list(list_items or ()), list(dict_items or ())]


def _drop_keras_names(config: Any) -> Any:
    """Keras numbers its layers and optimizers in order of creation, so their names differ in each call."""
    if isinstance(config, dict):
        ignored_keys = ("name", "keras_history", "shared_object_id", "input_layers", "output_layers")
        return {key: _drop_keras_names(item) for key, item in config.items() if key not in ignored_keys}
    return list(map(_drop_keras_names, config)) if isinstance(config, list | tuple) else config


def _fetch_object(reference: runtime.ObjectRef[Any]) -> Any:
    try:
        return runtime.get(reference, timeout=_OBJECT_REF_TIMEOUT_S)
    except runtime.exceptions.RayError as error:
        raise ValueUnavailableError from error


def _compile_scratch_pattern() -> re.Pattern[str] | None:
    """Match the parts of a path that a batch system changes for each job."""
    job_ids = list(filter(None, map(os.environ.get, _JOB_ID_VARIABLES)))
    if not job_ids and "_CONDOR_SCRATCH_DIR" not in os.environ:
        return None
    directories = [os.environ.get(name, "").rstrip("/") for name in _SCRATCH_VARIABLES]
    alternatives = "|".join(map(re.escape, filter(None, [*directories, *job_ids])))
    return re.compile(rf"(?<![0-9A-Za-z])(?:{alternatives})(?![0-9A-Za-z])")


def _hash_buffer(buffer: Any) -> str:
    return f"{len(buffer)}:{zlib.crc32(buffer):08x}"  # CRC-32 is several times faster than any digest.


def hash_text(text: str) -> str:
    """Return 16 hex digits."""
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def hash_code(code: types.CodeType) -> str:
    """Hash bytecode without its file name and line numbers. Versions of Python give different hashes."""
    constants = [
        hash_code(constant)
        if isinstance(constant, types.CodeType)
        else repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
        for constant in code.co_consts
    ]
    return hash_text(f"{code.co_code.hex()}{constants}{code.co_names}")


def is_array(value: Any) -> bool:
    """Return whether `value` is an in-memory array, tensor, sparse matrix or table."""
    value_type = type(value)
    return value_type.__module__.partition(".")[0] in _ARRAY_PACKAGES and (
        hasattr(value_type, "shape")
        and hasattr(value_type, "ndim")
        and value_type.__module__ != "numpy.dtypes"
    )


def get_captured_values(function: types.FunctionType) -> dict[str, Any]:
    """Return the default arguments and the closure variables of `function`, by name."""
    code = function.__code__
    parameter_names = reversed(code.co_varnames[: code.co_argcount])
    values = dict(zip(parameter_names, reversed(function.__defaults__ or ()), strict=False))
    values.update(function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue
    return values


def get_lambda_source(function: Any) -> str | None:
    """Return the text of a lambda's body. Returns None for other functions, and if there is no source."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_name != "<lambda>":
        return None
    spans = [
        ((line, column or 0), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and end_column
    ]
    if not spans:
        return None
    (line, column), (end_line, end_column) = min(span[0] for span in spans), max(span[1] for span in spans)
    lines = [text.encode() for text in linecache.getlines(code.co_filename)[line - 1 : end_line]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end_column]  # Columns count UTF-8 bytes.
    lines[0] = lines[0][column:]
    return " ".join(b"".join(lines).decode(errors="replace").split())
