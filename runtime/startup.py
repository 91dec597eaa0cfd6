"""Starting and ending a run."""

import atexit
import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from runtime import debug_log
from runtime.api import options
from runtime.api.client import Client
from runtime.api.function_export import describe_script, prestart_fork_server
from runtime.api.interrupts import install_interrupt_redelivery
from runtime.api.session import session
from runtime.protocol.records import RunSettings
from runtime.script_state.replay import replay

if TYPE_CHECKING:
    from runtime.node_process import NodeProcess

# Only the client that started a node waits for it; that of a forked child does not.
_node_by_client: WeakKeyDictionary[Client, NodeProcess] = WeakKeyDictionary()


class RunContext:
    """What `init` returns, for `with runtime.init(): ...`."""

    dashboard_url = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        """End the run."""
        shutdown()


def init(
    address: Any = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    memory: int | str | None = None,
    resources: Mapping[str, float] | None = None,
    object_store_memory: int | str | None = None,
    share_gpus: bool = False,
    log_to_driver: bool | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    ignore_reinit_error: bool = False,
    **others: Any,
) -> RunContext:
    """Start a run. With no arguments it uses the resource limits of this machine or batch job.

    Args:
        address: A Dask scheduler's address, or a Dask client or cluster. Tasks then run on its workers.
        num_cpus: Overrides the detected number of CPUs.
        num_gpus: Uses only this many GPUs.
        memory: Overrides the detected memory limit: bytes, or text such as "32GB".
        resources: Custom resources, such as `{"licence": 2}`.
        object_store_memory: Large objects beyond this spill to TMPDIR. The default is 30% of the run's memory.
        share_gpus: Whether to use GPUs that external processes have more than half filled.
        log_to_driver: Whether the driver prints the workers' output, which it does by default.
        namespace: The default namespace of named actors.
        runtime_env: A dict with "env_vars", and a "worker_process_setup_hook" that each worker calls once.
        ignore_reinit_error: Whether a second call is ignored instead of raising.
    """
    options.check_other_init_options(others)
    settings = RunSettings(
        driver_pid=os.getpid(),
        driver_argv=tuple(map(str, sys.argv)),
        cpus=None if num_cpus is None else options.parse_amount(num_cpus, "num_cpus"),
        gpus=None if num_gpus is None else options.parse_integer(num_gpus, "num_gpus", minimum=0),
        memory=options.parse_memory(memory, "memory") or None,
        store_memory=options.parse_memory(object_store_memory, "object_store_memory") or None,
        resources=tuple(options.parse_custom_resources(resources).items()),
        share_gpus=bool(share_gpus),
        log_to_driver=log_to_driver is not False,
        namespace=options.parse_text(namespace or "", "namespace"),
    )
    runtime_env, setup_hook = _split_setup_hook(runtime_env)
    env_vars = dict(options.parse_env_vars(runtime_env))
    with session.lock:
        # A module that calls `init` at import is imported again in workers.
        if session.client and not (ignore_reinit_error or replay.is_importing):
            raise RuntimeError(
                "init() was called, but the runtime is already running (it starts by itself at first use). "
                "Call shutdown() first, or pass ignore_reinit_error=True."
            )
        if not session.client:
            _start_run(address, settings, env_vars, setup_hook)
    return RunContext()


def shutdown() -> None:
    """End the run, with all its tasks, actors and objects. In a task this does nothing."""
    with session.lock:
        if session.in_worker or not session.client:
            return
        client, session.client = session.client, None
        atexit.unregister(shutdown)
        client.references.flush()  # So that the errors of dropped references are printed.
        client.connection.close("The runtime has been shut down, and this belongs to the run before that.")
        if node := _node_by_client.pop(client, None):
            node.wait()


def _split_setup_hook(runtime_env: Any) -> tuple[Any, Any]:
    """Return `runtime_env` without its `worker_process_setup_hook`, and that hook."""
    if not isinstance(runtime_env, Mapping):
        return runtime_env, None
    others = dict(runtime_env)
    setup_hook = others.pop("worker_process_setup_hook", None)
    if not (setup_hook is None or callable(setup_hook) or isinstance(setup_hook, str)):
        raise TypeError(
            "runtime_env['worker_process_setup_hook'] must be a function or its name, such as "
            f"'module.function', got {setup_hook!r}."
        )
    return others, setup_hook


def _start_run(address: Any, settings: RunSettings, env_vars: dict[str, str], setup_hook: Any) -> None:
    from runtime.node_process import NodeProcess

    script = None

    def read_script() -> None:
        nonlocal script
        script = describe_script(env_vars)

    if debug_log.is_logging_enabled():
        debug_log.get_logger("driver").info("Starting a run with %s", debug_log.format_for_log(settings))
    is_local = address is None or (isinstance(address, str) and address == "local")
    node = NodeProcess(settings, read_script) if is_local else _join_cluster(address, settings, env_vars)
    _node_by_client[node.client] = node
    session.client, session.env_vars, session.setup_hook = node.client, env_vars, setup_hook
    atexit.register(shutdown)
    install_interrupt_redelivery()
    if script:
        prestart_fork_server(*script)


def _join_cluster(address: Any, settings: RunSettings, env_vars: dict[str, str]) -> NodeProcess:
    from runtime.node_process import NodeProcess

    if (settings.cpus, settings.gpus, settings.memory, settings.resources) != (None, None, None, ()):
        raise ValueError(
            "With address=, each Dask worker reports its own resources. Omit num_cpus, num_gpus, memory and "
            "resources, and start the workers with --nthreads, --memory-limit and --resources."
        )
    from runtime.cluster.address import ClusterAddress

    cluster = ClusterAddress(address)
    node = NodeProcess(replace(settings, gpus=0, cluster=cluster.pickle_settings(env_vars)))
    cluster.watch_max_workers(node.client.connection)
    return node


session.start_default_run = partial(init, ignore_reinit_error=True)
