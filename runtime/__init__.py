"""Tasks, actors and objects on one machine or a Dask cluster, under Ray's names: `import runtime as ray`."""

from runtime import actor, cloudpickle, exceptions, files, util
from runtime.api.actors import ActorClass, ActorHandle, get_actor, kill, method
from runtime.api.channel import Event, Inbox, Start, Usage, ask, send, tell_driver
from runtime.api.context import RuntimeContext, get_gpu_ids, get_runtime_context, peak_memory
from runtime.api.decorator import remote
from runtime.api.functions import RemoteFunction
from runtime.api.generators import DynamicObjectRefGenerator, ObjectRefGenerator
from runtime.api.queries import available_resources, cluster_resources, explain, nodes, state
from runtime.api.refs import ObjectRef, cancel, get, put, set_priority
from runtime.api.session import get_active_time, in_worker, is_initialized
from runtime.api.waiting import wait
from runtime.debug_log import get_logger
from runtime.inspection import allowance, live_runs
from runtime.objects import errors as _errors  # noqa: F401 (registers the reducer of RayTaskError)
from runtime.objects.pickler import Pickler
from runtime.objects.serialization import dumps
from runtime.script_state.randomness import seed_generators
from runtime.startup import init, shutdown
from runtime.units import format_size, parse_duration, parse_size

__all__ = [
    "ActorClass", "ActorHandle", "DynamicObjectRefGenerator", "Event", "Inbox", "ObjectRef", "ObjectRefGenerator",
    "Pickler", "RemoteFunction", "RuntimeContext", "Start", "Usage", "actor", "allowance", "ask",
    "available_resources", "cancel", "cloudpickle", "cluster_resources", "dumps", "exceptions", "explain",
    "files", "format_size", "get",
    "get_active_time", "get_actor", "get_gpu_ids", "get_logger", "get_runtime_context", "in_worker", "init",
    "is_initialized", "kill", "live_runs", "method", "nodes", "parse_duration", "parse_size", "peak_memory", "put",
    "remote", "seed_generators", "send", "set_priority", "shutdown", "state", "tell_driver", "util", "wait",
]  # fmt: skip

# Under PYTHON_LAZY_IMPORTS=all the statements above load nothing, and the first task could not start a run.
__import__("runtime.startup")


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    from importlib.metadata import version

    return version("nestune")
