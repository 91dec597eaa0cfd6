"""Validates the options that users give, and converts them to the protocol's records."""

import math
import os
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from msgspec.structs import replace

from runtime.objects.serialization import dumps
from runtime.protocol.gpu_status import AUTO_GPU_FRACTION
from runtime.protocol.records import (
    CPU,
    GPU,
    MEMORY,
    STREAMING,
    UNIT,
    ActorOptions,
    OutputPaths,
    ResourceRequest,
    TaskOptions,
    to_fixed_point,
)
from runtime.units import parse_duration, parse_size

_MAX_RETURNS = 1 << 16
_MAX_INTEGER = 2**63 - 1
_MAX_AMOUNT = 1e14  # In fixed point, it still fits in 64 bits.
_COMMON_OPTIONS = {
    "num_cpus",
    "num_gpus",
    "gpu_memory",
    "memory",
    "resources",
    "priority",
    "timeout",
    "name",
    "runtime_env",
}
TASK_OPTIONS = _COMMON_OPTIONS | {
    "num_returns",
    "max_retries",
    "retry_exceptions",
    "max_calls",
    "inbox",
    "output",
}
ACTOR_OPTIONS = _COMMON_OPTIONS | {
    "max_restarts",
    "max_task_retries",
    "max_concurrency",
    "get_if_exists",
    "namespace",
}
ACTOR_OPTIONS |= {"lifetime", "evictable", "output"}
METHOD_OPTIONS = {"num_returns", "max_task_retries", "retry_exceptions", "timeout", "name"}

_REPLACEMENTS = {
    "scheduling_strategy": "Work goes wherever it fits; order it with priority=, and limit it with resources=.",
    "placement_group": "Ask for the whole group's resources in one task or actor.",
    "accelerator_type": "Choose the GPUs with CUDA_VISIBLE_DEVICES, or ask for gpu_memory=.",
    "label_selector": "Use resources=.",
    "concurrency_groups": "Use max_concurrency=.",
    "max_pending_calls": "Limit the calls in flight with wait().",
    "object_store_memory": "Set it for the whole run, in init().",
    "local_mode": "To step through a trial in this process, use tuner.debug().",
    "include_dashboard": "There is no dashboard; state() and `nestune status` show the run.",
    "_temp_dir": "Set TMPDIR.",
    "_memory": "Use memory=.",
}
# With these values an option asks for nothing that is missing here.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "scheduling_strategy": ("DEFAULT", "SPREAD"),
    "max_pending_calls": (-1,),
    "enable_task_events": (True, False),
    "local_mode": (False,),
    "include_dashboard": (False,),
}
LABEL_OPTIONS = {"name", "output"}
_IGNORED_INIT_OPTIONS = {
    "configure_logging",
    "logging_level",
    "logging_format",
    "dashboard_host",
    "dashboard_port",
}


def check_option_names(user_options: Mapping[str, Any], valid_names: Collection[str], owner: str) -> None:
    """Raise ValueError for an option that is not in `valid_names`, naming its replacement or the nearest name."""
    for name, value in user_options.items():
        if (
            name in valid_names
            or (name in _REPLACEMENTS and value is None)
            or value in _NO_OP_VALUES.get(name, ())
        ):
            continue
        if name in _REPLACEMENTS:
            raise ValueError(f"{name}={value!r} is not supported. {_REPLACEMENTS[name]}")
        from difflib import get_close_matches

        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, valid_names, n=1))
        raise ValueError(
            f"{name!r} is not an option of {owner}.{hint} The options are {', '.join(sorted(valid_names))}."
        )


def check_other_init_options(others: Mapping[str, Any]) -> None:
    """Raise for a keyword argument of `init` that is not supported."""
    init_options = {
        "num_cpus",
        "num_gpus",
        "memory",
        "resources",
        "object_store_memory",
        "share_gpus",
        "log_to_driver",
    }
    init_options |= {"namespace", "runtime_env", "ignore_reinit_error"}
    if others.get("local_mode"):
        raise RuntimeError(f"local_mode=True is not supported. {_REPLACEMENTS['local_mode']}")
    check_option_names(
        {name: others[name] for name in others.keys() - _IGNORED_INIT_OPTIONS}, init_options, "init()"
    )


def parse_task_options(user_options: Mapping[str, Any], name: str, is_generator: bool) -> TaskOptions:
    """Return the options of the remote function called `name`."""
    check_option_names(user_options, TASK_OPTIONS, "a task")
    user_options = _drop_none_values(user_options)
    resources = _parse_resource_request(user_options, default_cpus=1)
    # A reused worker would keep its GPU memory, and would charge a task for what earlier ones left behind.
    needs_fresh_process = resources.uses_gpu or bool(resources.memory)
    return replace(
        _parse_common_options(user_options, user_options.get("name") or name, is_generator),
        resources=resources,
        max_retries=parse_integer(user_options.get("max_retries", 3), "max_retries", minimum=-1),
        max_calls=parse_integer(
            user_options.get("max_calls", int(needs_fresh_process)), "max_calls", minimum=0
        ),
        has_inbox="inbox" in user_options,
    )


def replace_labels(task_options: TaskOptions, user_options: Mapping[str, Any], name: str) -> TaskOptions:
    """Update only the LABEL_OPTIONS, which is much faster than parsing all options for each trial."""
    return replace(
        task_options,
        name=parse_text(user_options.get("name") or name, "name"),
        output=_parse_output_paths(user_options),
    )


def parse_actor_options(user_options: Mapping[str, Any], name: str, is_async: bool) -> TaskOptions:
    """Return the options with which the actor class called `name` is instantiated."""
    check_option_names(user_options, ACTOR_OPTIONS, "an actor")
    user_options = _drop_none_values(user_options)
    if user_options.get("lifetime", "detached") not in ("detached", "non_detached"):
        raise ValueError(f'lifetime={user_options["lifetime"]!r} is not valid. Use "detached", or omit it.')
    if user_options.get("get_if_exists") and not user_options.get("name"):
        raise ValueError("get_if_exists=True needs a name= to look for.")
    if user_options.get("name") == "":
        raise ValueError("An actor's name can't be empty. Omit name= for an actor without one.")
    parse_integer(user_options.get("max_task_retries", 0), "max_task_retries", minimum=-1)
    actor = ActorOptions(
        name=parse_text(user_options["name"], "name") if "name" in user_options else None,
        namespace=parse_text(user_options.get("namespace", ""), "namespace"),
        detached=user_options.get("lifetime") == "detached",
        evictable=bool(user_options.get("evictable")),
        max_restarts=parse_integer(user_options.get("max_restarts", 0), "max_restarts", minimum=-1),
        max_concurrency=parse_integer(
            user_options.get("max_concurrency", 1000 if is_async else 1), "max_concurrency", minimum=1
        ),
        is_async=is_async,
    )
    requests_other_resources = any(
        user_options.get(option) for option in ("num_gpus", "gpu_memory", "resources")
    )
    resources = _parse_resource_request(user_options, default_cpus=int(requests_other_resources))
    if resources.gpu_auto:
        raise ValueError('num_gpus="auto" is for tasks and trials. Give an actor a number, such as 0.25.')
    return replace(
        _parse_common_options(user_options, name, False), resources=resources, actor=actor, timeout=None
    )


def parse_method_options(
    user_options: Mapping[str, Any], name: str, method: str, is_generator: bool
) -> TaskOptions:
    """Return the options of a call to `method`, labelled `name` by default."""
    check_option_names(user_options, METHOD_OPTIONS, "an actor's method")
    user_options = _drop_none_values(user_options)
    retries = parse_integer(user_options.get("max_task_retries", 0), "max_task_retries", minimum=-1)
    return replace(
        _parse_common_options(user_options, user_options.get("name") or name, is_generator),
        max_retries=retries,
        method=method,
    )


def parse_text(value: Any, name: str) -> str:
    """Return a plain str, even for an Enum's member: the node can't import the user's classes."""
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} is not valid. Give text.")
    return str.__str__(value)


def parse_amount(value: Any, name: str) -> float:
    """Return an amount of CPUs, GPUs or a custom resource."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= _MAX_AMOUNT:  # type: ignore[operator]
        raise ValueError(f"{name}={value!r} is not an amount. Give a number from 0 to {_MAX_AMOUNT:g}.")
    if 0 < float(value) < 1 / UNIT:
        raise ValueError(f"{name}={value!r} is too small. Amounts go down to {1 / UNIT}.")
    return float(value)


def parse_integer(value: Any, name: str, minimum: float = -math.inf) -> int:
    """Return an integer that is at least `minimum` and fits in 64 bits."""
    exact = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not exact or value < minimum:
        bound = f", {minimum} or more" if minimum > -math.inf else ""
        raise ValueError(f"{name}={value!r} is not valid. Give a whole number{bound}.")
    if abs(value) > _MAX_INTEGER:
        raise ValueError(f"{name} must be between -{_MAX_INTEGER} and {_MAX_INTEGER}, got {value!r}.")
    return int(value)


def parse_memory(value: Any, name: str) -> int:
    """Return a size in bytes, or 0 for None."""
    size = 0 if value is None else parse_size(value, name)
    if 0 < size < 1 << 20:
        raise ValueError(
            f'{name}={value!r} means {size} bytes, which is probably a mistake. Write "{size}GB" or "{size}MB".'
        )
    return size


def parse_custom_resources(resources: Mapping[str, float] | None) -> dict[str, float]:
    """Return the amounts of `resources=` by name."""
    if not isinstance(resources or {}, Mapping):
        raise ValueError(f'resources={resources!r} is not a dict such as {{"licence": 1}}.')
    for name in resources or {}:
        option = {CPU: "num_cpus", GPU: "num_gpus", MEMORY: "memory"}.get(name)
        if option or not isinstance(name, str):
            raise ValueError(
                f"resources= can't hold {name!r}. Use {f'{option}=' if option else 'text for names'}."
            )
    return {
        parse_text(name, "resources"): parse_amount(value, f"resources[{name!r}]")
        for name, value in (resources or {}).items()
    }


def parse_env_vars(runtime_env: Mapping[str, Any] | None) -> tuple[tuple[str, str], ...]:
    """Return the sorted variables of `runtime_env`."""
    if not isinstance(runtime_env or {}, Mapping):
        raise TypeError(f'runtime_env must be a dict such as {{"env_vars": {{...}}}}, got {runtime_env!r}.')
    for key in runtime_env or {}:
        if key != "env_vars":
            raise ValueError(
                f"runtime_env[{key!r}] is not supported, only 'env_vars' and, in init(), "
                "'worker_process_setup_hook'. "
                "Workers already use the driver's packages, modules and working directory."
            )
    variables = (runtime_env or {}).get("env_vars") or {}
    for name, value in variables.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"runtime_env['env_vars'] takes only strings, but has {name!r}: {value!r}.")
        if name == "CUDA_VISIBLE_DEVICES" and value not in ("", "-1"):
            raise ValueError(
                "runtime_env can't set CUDA_VISIBLE_DEVICES, since a task sees only the GPUs that it is granted. "
                "Ask for num_gpus=, and set the variable before init() to choose the run's GPUs."
            )
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(
                f"runtime_env['env_vars'] can't set {name!r} to {value!r}: the system forbids it."
            )
    return tuple(
        sorted((parse_text(name, "env_vars"), parse_text(value, name)) for name, value in variables.items())
    )


def _drop_none_values(user_options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in user_options.items() if value is not None}


def _parse_common_options(user_options: Mapping[str, Any], name: str, is_generator: bool) -> TaskOptions:
    timeout = parse_duration(user_options["timeout"], "timeout") if "timeout" in user_options else math.inf
    if not timeout:
        raise ValueError("timeout=0 would stop the task at once. Omit it for no limit.")
    num_returns = user_options.get("num_returns", "streaming" if is_generator else 1)
    return TaskOptions(
        parse_text(name, "name"),
        priority=parse_integer(user_options["priority"], "priority") if "priority" in user_options else None,
        timeout=timeout if timeout < math.inf else None,
        retry_on=_parse_retry_exceptions(user_options.get("retry_exceptions", False)),
        num_returns=_parse_num_returns(num_returns, is_generator),
        has_dynamic_returns=num_returns == "dynamic",
        env_vars=parse_env_vars(user_options.get("runtime_env")),
        output=_parse_output_paths(user_options),
    )


def _parse_output_paths(user_options: Mapping[str, Any]) -> OutputPaths | None:
    match output := user_options.get("output"):
        case None | False | []:
            return None
        case [str() | os.PathLike(), str() | os.PathLike()]:
            paths = [os.fsdecode(os.path.abspath(path)) for path in output]
            if "\0" not in "".join(paths):
                return OutputPaths(*paths)
    raise ValueError(f"output must be two file paths, for stdout and stderr, got {output!r}.")


def _parse_resource_request(user_options: Mapping[str, Any], default_cpus: int) -> ResourceRequest:
    num_gpus = user_options.get("num_gpus", 0)
    is_auto = isinstance(num_gpus, str) and num_gpus == "auto"
    if is_auto and user_options.get("gpu_memory"):
        raise ValueError('num_gpus="auto" measures GPU memory itself. Omit gpu_memory, or omit num_gpus.')
    gpus = 0.0 if is_auto else parse_amount(num_gpus, "num_gpus")
    if gpus > 1 and not gpus.is_integer():
        raise ValueError(f"num_gpus={gpus} is not valid. Ask for a fraction of one GPU, or for whole ones.")
    others = {
        name: to_fixed_point(value)
        for name, value in parse_custom_resources(user_options.get("resources")).items()
    }
    others[MEMORY] = parse_memory(user_options.get("memory"), "memory")
    return ResourceRequest(
        to_fixed_point(parse_amount(user_options.get("num_cpus", default_cpus), "num_cpus")),
        tuple(sorted(item for item in others.items() if item[1])),
        AUTO_GPU_FRACTION if is_auto else to_fixed_point(gpus),
        parse_memory(user_options.get("gpu_memory"), "gpu_memory"),
        is_auto,
    )


def _parse_num_returns(value: Any, is_generator: bool) -> int:
    if value == "streaming" and is_generator:
        return STREAMING
    if value == "dynamic":
        return 1
    if isinstance(value, str):
        raise ValueError(
            f'num_returns={value!r} is not supported. Give a number, or "streaming" or "dynamic" for a generator.'
        )
    if parse_integer(value, "num_returns", minimum=0) > _MAX_RETURNS:
        raise ValueError(f"num_returns={value} is past the limit of {_MAX_RETURNS}. Use a generator.")
    return int(value)


def _parse_retry_exceptions(value: Any) -> bytes | None:
    if isinstance(value, bool):
        return dumps((Exception,)) if value else None
    if isinstance(value, (list, tuple)) and all(
        isinstance(c, type) and issubclass(c, Exception) for c in value
    ):
        return dumps(tuple(value))
    raise TypeError(
        f"retry_exceptions={value!r} is not valid. Give True, False or a list of exception classes."
    )
