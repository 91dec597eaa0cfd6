"""The table of process-wide settings and registries that a task takes from its submitter.

To support another library, add a row to `_TABLE`. Thread counts and seeds are not settings: they follow the
task's resources and its own seed.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from runtime.script_state import library_attributes, logging_settings, warning_filters
from runtime.script_state.import_hooks import call_after_import
from runtime.script_state.libraries import get_module_file, is_library_path
from runtime.script_state.placeholders import Placeholder

type Values = dict[str, Any]

_ATTRIBUTES_ROW = "library attributes"
_LOGGING_PREFIX = "logging:"
_TORCH_FLAGS = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_TORCH_ATTENTION_KERNELS = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
_KERAS_OPTIONS = ("floatx", "epsilon", "image_data_format", "max_epochs", "max_steps_per_epoch")
_KERAS_GLOBAL_STATE = ("interactive_logging", "traceback_filtering", "flash_attention", "safe_mode_saving")
# The fork server sets these, so that trials share compiled programs.
_JAX_CACHE_OPTIONS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")

_unreadable_rows: set[str] = set()


class Setting(NamedTuple):
    """The settings of one module. `read(module)` returns them, and `write(module, name, value)` applies one."""

    module_name: str
    read: Callable[[Any], Values]
    write: Callable[[Any, str, Any], object]


def read_settings() -> dict[str, Values]:
    """Return the current values of each row whose module is loaded."""
    rows = {_LOGGING_PREFIX + package: values for package, values in logging_settings.read_loggers().items()}
    for name, setting in _TABLE.items():
        module = sys.modules.get(setting.module_name)
        if module and name not in _unreadable_rows and not getattr(module.__spec__, "_initializing", False):
            try:
                rows[name] = setting.read(module)
            except Exception as error:  # Another version of the library, or a module of the same name.
                _unreadable_rows.add(name)
                if is_library_path(get_module_file(module) or ""):
                    print(
                        f"nestune: tasks don't get the script's settings for {name}, because reading them raised "
                        f"{error!r}. Upgrade {setting.module_name}, or make those settings inside the function.",
                        file=sys.stderr,
                    )
    return rows


def get_setting_module(row_name: str) -> str:
    """Return the name of the module that must be loaded before the row can be applied."""
    return _TABLE[row_name].module_name if row_name in _TABLE else row_name.removeprefix(_LOGGING_PREFIX)


def apply_setting(row_name: str, values: Values) -> Values:
    """Apply those of `values` that differ from this process's. Return the values that they replace."""
    write: Callable[[str, Any], object]
    if row_name == _ATTRIBUTES_ROW:
        library_attributes.add_keys(values)
    if setting := _TABLE.get(row_name):
        module = sys.modules[setting.module_name]
        current_values, write = setting.read(module), partial(setting.write, module)
    else:
        current_values = {name: logging_settings.read_logger(name) for name in values}
        write = logging_settings.write_logger
    replaced_values = {}
    for name, value in values.items():
        if name not in current_values:
            write(name, value)
        elif not _is_equal(value, current_values[name]):
            if type(value) is Placeholder:
                value.raise_error()
            write(name, value)
            replaced_values[name] = current_values[name]
    return replaced_values


def _is_equal(value: Any, current_value: Any) -> bool:
    if type(value) is Placeholder:
        return value.matches_type(current_value)
    with suppress(Exception):  # An array has no truth value.
        return bool(value == current_value)
    return False


def _make_accessor_row(module_name: str, **accessors: tuple[str, str]) -> Setting:
    """Return a row for options that each have a getter and a setter function, given by their names."""
    return Setting(
        module_name,
        lambda module: {name: getattr(module, getter)() for name, (getter, _) in accessors.items()},
        lambda module, name, value: getattr(module, accessors[name][1])(value),
    )


def _make_registry_row(module_name: str, attribute: str) -> Setting:
    """Return a row for a dict, to which the script may have added entries."""
    get_registry = attrgetter(attribute)
    return Setting(
        module_name,
        lambda module: dict(get_registry(module)),
        lambda module, key, value: get_registry(module).__setitem__(key, value),
    )


def _read_torch(torch: Any) -> Values:
    # `get_default_device` would initialize CUDA to find the index.
    device_context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return {
        "dtype": torch.get_default_dtype(),
        "device": device_context and str(device_context.device),
        "grad": torch.is_grad_enabled(),
        "anomaly": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "deterministic": torch.get_deterministic_debug_mode(),
        "printing": vars(torch._tensor_str.PRINT_OPTS).copy(),
        "sharing": torch.multiprocessing.get_sharing_strategy(),
        **{name: attrgetter(name)(torch) for name in _TORCH_FLAGS},
        **{name: getattr(torch.backends.cuda, f"{name}_enabled")() for name in _TORCH_ATTENTION_KERNELS},
    }


def _write_torch(torch: Any, name: str, value: Any) -> None:
    match name:
        case "dtype":
            torch.set_default_dtype(value)
        case "device":
            torch.set_default_device(value)
        case "grad":
            torch.set_grad_enabled(value)
        case "anomaly":
            torch.set_anomaly_enabled(*value)
        case "deterministic":
            # `use_deterministic_algorithms` would import the compiler for one option, which takes seconds.
            torch.set_deterministic_debug_mode(value)
            call_after_import("torch._inductor.config", lambda config: setattr(config, name, bool(value)))
        case "printing":
            options = vars(torch._tensor_str.PRINT_OPTS)
            options.clear()
            options.update(value)
        case "sharing":
            torch.multiprocessing.set_sharing_strategy(value)
        case _ if name in _TORCH_ATTENTION_KERNELS:
            getattr(torch.backends.cuda, f"enable_{name}")(value)
        case _:
            owner, _, attribute = name.rpartition(".")
            setattr(attrgetter(owner)(torch), attribute, value)


def _read_keras(keras: Any) -> Values:
    get_state = keras.src.backend.common.global_state.get_global_attribute
    policy = get_state("dtype_policy")
    return {
        **{name: getattr(keras.config, name)() for name in _KERAS_OPTIONS},
        **{name: get_state(name) for name in _KERAS_GLOBAL_STATE},
        "dtype_policy": policy and policy.name,
    }


def _write_keras(keras: Any, name: str, value: Any) -> None:
    if name in _KERAS_OPTIONS:
        getattr(keras.config, f"set_{name}")(value)
    elif name == "dtype_policy" and value:
        keras.config.set_dtype_policy(value)
    else:
        keras.src.backend.common.global_state.set_global_attribute(name, value)


def _write_keras_object(registration: Any, name: str, value: Any) -> None:
    registration.GLOBAL_CUSTOM_OBJECTS[name] = value
    registration.GLOBAL_CUSTOM_NAMES[value] = name


def _read_jax(jax: Any) -> Values:
    values, defaults = jax.config.values, dict(zip(_JAX_CACHE_OPTIONS, (None, 1.0), strict=True))
    return {
        name: value
        for name, value in values.items()
        if name not in ("jax_default_device", "jax_platforms") and (name, value) not in defaults.items()
    }


def _write_jax(jax: Any, name: str, value: Any) -> None:
    with suppress(AttributeError):  # The option is defined by a submodule that this process has not imported.
        jax.config.update(name, value)


def _read_pandas(config: Any) -> Values:
    values = {}
    for name in config._registered_options.keys() - config._deprecated_options.keys():
        group, key = config._get_root(name)
        values[name] = group[key]
    return dict(sorted(values.items()))


def _read_flags(flags: Any) -> Values:
    values = {name: (flags.FLAGS[name].value, flags.FLAGS[name].present) for name in sorted(flags.FLAGS)}
    return values | {"": flags.FLAGS.is_parsed()}


def _write_flag(flags: Any, name: str, value: Any) -> None:
    if not name:
        vars(flags.FLAGS)["__flags_parsed"] = value
        return
    if name not in flags.FLAGS:  # The script defined it. Flags can't be pickled.
        flags.DEFINE_flag(flags.Flag(flags.ArgumentParser(), None, name, None, ""))
    flags.FLAGS[name].value, flags.FLAGS[name].present = value


def _read_hydra(singleton: Any) -> Values:
    instances = singleton.Singleton._instances
    return {cls: value for cls, value in instances.items() if cls.__name__ in ("HydraConfig", "JobRuntime")}


_TABLE = {
    "interpreter": _make_accessor_row(
        "sys",
        recursion_limit=("getrecursionlimit", "setrecursionlimit"),
        int_max_str_digits=("get_int_max_str_digits", "set_int_max_str_digits"),
    ),
    "warnings": Setting(
        "warnings",
        lambda _: {"filters": warning_filters.read_filters()},
        lambda _, name, filters: warning_filters.write_filters(filters),
    ),
    "csv": _make_accessor_row("csv", field_size_limit=("field_size_limit", "field_size_limit")),
    "decimal": Setting(
        "decimal",
        lambda decimal: {name: getattr(decimal.getcontext(), name) for name in ("prec", "rounding")},
        lambda decimal, name, value: setattr(decimal.getcontext(), name, value),
    ),
    "multiprocessing": Setting(
        "multiprocessing",
        lambda module: {"start_method": module.get_start_method(allow_none=True)},
        lambda module, name, value: module.set_start_method(value, force=True),
    ),
    "numpy errors": Setting(
        "numpy", lambda numpy: numpy.geterr(), lambda numpy, name, value: numpy.seterr(**{name: value})
    ),
    "numpy printing": Setting(
        "numpy",
        lambda numpy: numpy.get_printoptions(),
        lambda numpy, name, value: numpy.set_printoptions(**numpy.get_printoptions() | {name: value}),
    ),
    "scikit-learn": Setting(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
    ),
    "pandas": Setting(
        "pandas",
        lambda pandas: _read_pandas(pandas._config.config),
        lambda pandas, name, value: pandas.set_option(name, value),
    ),
    "matplotlib": Setting(
        "matplotlib",
        # A notebook's backend needs its kernel.
        lambda module: {name: value for name, value in dict.items(module.rcParams) if name != "backend"},
        lambda module, name, value: module.rcParams._set(name, value),
    ),
    "torch": Setting("torch", _read_torch, _write_torch),
    # Covers set_float32_matmul_precision, allow_tf32 and fp32_precision, whose getters raise if they are mixed.
    "torch precision": _make_accessor_row(
        "torch.backends", state=("_get_fp32_precision_state", "_set_fp32_precision_state")
    ),
    "keras": Setting("keras", _read_keras, _write_keras),
    "keras custom objects": Setting(
        "keras.src.saving.object_registration",
        lambda registration: dict(registration.GLOBAL_CUSTOM_OBJECTS),
        _write_keras_object,
    ),
    "jax": Setting("jax", _read_jax, _write_jax),
    "absl flags": Setting("absl.flags", _read_flags, _write_flag),
    "omegaconf resolvers": _make_registry_row("omegaconf", "basecontainer.BaseContainer._resolvers"),
    "hydra": Setting(
        "hydra.core.singleton",
        _read_hydra,
        lambda singleton, cls, value: singleton.Singleton._instances.__setitem__(cls, value),
    ),
    _ATTRIBUTES_ROW: Setting(
        "sys",
        lambda _: library_attributes.read_attributes(),
        lambda _, key, value: library_attributes.write_attribute(key, value),
    ),
    "gymnasium environments": _make_registry_row("gymnasium", "envs.registry"),
}
