"""Selects, starts and stops the fork servers of one machine.

Fork servers with one `ForkServerKey` form a tree. The root is a new interpreter. One that needs further imports
is forked from the fork server that has made the longest prefix of them, so no module is imported twice.
"""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from runtime.machine.threads import get_thread_environment
from runtime.node.child_channels import ChildChannels
from runtime.node.gpu_gate import GpuGate
from runtime.node.orphans import Child, Orphans
from runtime.node.output import Console
from runtime.node.server import NodeServer
from runtime.node.working_directories import WorkingDirectories
from runtime.protocol.fork_server_messages import (
    EVENT_DECODER,
    AddSources,
    ChildEvent,
    ChildForked,
    ChildLost,
    Configure,
    ForgetSources,
    Fork,
    ForkFailed,
    FromForkServer,
    ImportModules,
    ImportStarted,
    ImportUnsafe,
    PreloadModules,
)
from runtime.protocol.program import ModuleImport, Program, ScriptContext
from runtime.protocol.records import UNIT, Value
from runtime.scheduler.instructions import StartAttempt
from runtime.script_state.libraries import build_python_command
from runtime.system import CAN_FORK
from runtime.workers import signaling

_SERVER_MODULE = "runtime.workers.fork_server" if CAN_FORK else "runtime.workers.spawner"
_MAX_UNUSED_SERVERS = 6
_UNUSED_TIMEOUT_SECONDS = 300.0
_MAX_DEPTH = 4  # A fork server lives as long as its descendants, and a notebook adds imports without end.

type Imports = tuple[ModuleImport, ...]


class ForkServerKey(NamedTuple):
    """Everything but the modules themselves that the outcome of an import can depend on."""

    context: ScriptContext  # Its environment includes the task's `env_vars`.
    variables: frozenset[tuple[str, str]]  # What the node adds to that: thread counts and visible GPUs.


@dataclass(eq=False)
class ForkServerHandle:
    """The node's record of one fork server."""

    id: int
    key: ForkServerKey
    parent: ForkServerHandle | None
    imports: Imports = ()
    depth: int = 0
    pid: int | None = None
    process: Child | None = None  # Only a root is a child of the node.
    channels: ChildChannels = field(init=False)
    is_usable: bool = True  # Whether it may be asked to fork.
    last_used_time: float = 0.0
    current_import: ModuleImport | None = None
    child_pids: dict[int, int | None] = field(default_factory=dict)  # By id; None until the child is forked.
    preloaded_names: set[str] = field(default_factory=set)
    source_paths: dict[int, set[str]] = field(default_factory=dict)  # By the id of each snapshot that it has.
    program_ids: set[int] = field(default_factory=set)  # Those for which it has been prepared.


class Selection(Struct, frozen=True, cache_hash=True):
    """The fork server for an attempt, and the script's imports that are left to the worker."""

    server: ForkServerHandle
    deferred_imports: Imports


class ForkServerPool:
    """Passes the events of workers to `on_worker_event`."""

    def __init__(
        self,
        node_server: NodeServer,
        console: Console,
        orphans: Orphans,
        gpus: GpuGate,
        on_worker_event: Callable[[ChildEvent], None],
    ) -> None:
        self.servers: dict[int, ForkServerHandle] = {}
        self.directories = WorkingDirectories()
        self._node_server, self._loop = node_server, node_server.loop
        self._console, self._orphans, self._gpus = console, orphans, gpus
        self._on_worker_event = on_worker_event
        self._hazards: dict[
            ForkServerKey, dict[ModuleImport, str]
        ] = {}  # Of the imports found unsafe to fork.
        self._selections: dict[int, dict[object, Selection]] = {}  # By program id, then by resources.
        self._prestarted_server: ForkServerHandle | None = None  # Until the first attempt.

    def prestart_server(self, program: Program, sources: Value) -> None:
        """Start the fork server of tasks with one CPU, so that it imports while the driver is still running."""
        # Work on a machine with GPUs nearly always needs another `ForkServerKey`.
        if CAN_FORK and not self.servers and not self._gpus.ids:
            key = self._build_key(program.context, {}, UNIT, uses_gpu=False)
            with suppress(OSError, RuntimeError):  # The first attempt tries again.
                self._prestarted_server = self._start_server(
                    key, program.script_imports, program, sources, True
                )

    def select_server(self, start: StartAttempt) -> Selection:
        """Return a fork server for `start`, starting it if necessary. Raises OSError if that fails."""
        selections = self._selections.setdefault(start.program_id, {})
        resources = start.options.env_vars, start.options.resources.cpus, bool(start.gpu_ids)
        selection = selections.get(resources)
        if not (selection and selection.server.is_usable):
            selection = selections[resources] = self._plan_imports(start)
        selection.server.last_used_time = self._loop.now
        return selection

    def fork_worker(self, server: ForkServerHandle, start: StartAttempt, command: Fork) -> None:
        """Send `command` to `server`, after what the attempt's program needs."""
        if start.program_id not in server.program_ids:
            server.program_ids.add(start.program_id)
            self._add_sources(server, start.program, start.sources)
            self.preload_modules(server, start.program.preloads, start.program.large_globals)
        server.child_pids[command.child_id] = None
        server.channels.connection.send(command)

    def preload_modules(
        self, server: ForkServerHandle, module_names: Iterable[str], large_globals: tuple[str, ...] = ()
    ) -> None:
        """Have `server` load modules for its later workers. No task may be able to observe that."""
        hazards = self._hazards.get(server.key, {})
        new_names = [name for name in module_names if name not in server.preloaded_names]
        new_names = [name for name in new_names if ModuleImport(name) not in hazards]
        if CAN_FORK and server.is_usable and (new_names or large_globals):
            server.preloaded_names.update(new_names)
            server.channels.connection.send(PreloadModules(tuple(new_names), large_globals))

    def get_hazard(self, server: ForkServerHandle, module_import: ModuleImport) -> str | None:
        """Return why `module_import` cannot precede a fork, if it has been found unsafe."""
        return self._hazards.get(server.key, {}).get(module_import)

    def forget_object(self, object_id: int) -> None:
        """Drop what was derived from a freed program or source snapshot."""
        self._selections.pop(object_id, None)
        for server in self.servers.values():
            server.program_ids.discard(object_id)
            if server.source_paths.pop(object_id, None) is not None:
                server.channels.connection.send(ForgetSources(object_id))

    def stop_unused_servers(self, keep_count: int = _MAX_UNUSED_SERVERS) -> None:
        """Stop the fork servers that have no children, except for the `keep_count` most recently used."""
        unused_servers = [server for server in self.servers.values() if not server.child_pids]
        unused_servers.sort(key=lambda server: -server.last_used_time)
        expiry_time = self._loop.now - _UNUSED_TIMEOUT_SECONDS
        for rank, server in enumerate(unused_servers):
            if rank >= keep_count or not server.is_usable or (rank and server.last_used_time < expiry_time):
                self._stop_server(server)

    def cancel_pending_forks(self) -> None:
        """Fail every fork that has not happened yet, so that shutdown does not wait for imports."""
        for server in list(self.servers.values()):
            if server.id in self.servers and not any(server.child_pids.values()):
                self._discard_server(server)

    def close(self, timeout_seconds: float) -> None:
        """Stop all fork servers: children first, so that each can run its exit handlers."""

        def stop_leaves() -> bool:
            self.stop_unused_servers(keep_count=0)
            return not self.servers

        self._loop.run_until(stop_leaves, timeout_seconds)
        for server in list(self.servers.values()):
            self._stop_server(server)

    def _plan_imports(self, start: StartAttempt) -> Selection:
        program, sources, options = start.program, start.sources, start.options
        key = self._build_key(
            program.context, dict(options.env_vars), options.resources.cpus, bool(start.gpu_ids)
        )
        if (prestarted := self._prestarted_server) and prestarted.key != key and not prestarted.child_pids:
            self._stop_server(prestarted)
        self._prestarted_server = None
        hazards = self._hazards.get(key, {})
        imports = program.script_imports + program.leading_imports if CAN_FORK else ()
        safe_count = next((index for index, entry in enumerate(imports) if entry in hazards), len(imports))
        script_count = min(safe_count, len(program.script_imports))
        self.stop_unused_servers()
        # The script's imports get a fork server of their own, which functions with other leading imports share.
        server = self._find_server(key, imports[:safe_count])
        if not server:
            server = self._find_server(key, imports[:script_count])
            server = server or self._start_server(
                key, imports[:script_count], program, sources, is_replay=True
            )
            if safe_count > script_count:
                server = self._start_server(key, imports[:safe_count], program, sources, is_replay=False)
        return Selection(server, program.script_imports[script_count:])

    def _build_key(
        self, context: ScriptContext, env_vars: dict[str, str], cpus: int, uses_gpu: bool
    ) -> ForkServerKey:
        environment = dict(context.environment)
        variables = get_thread_environment(environment, max(1, cpus // UNIT))
        if "JAX_COMPILATION_CACHE_DIR" not in environment:
            # Fresh processes would each compile the same programs. Only the user can enter the run's directory.
            variables["JAX_COMPILATION_CACHE_DIR"] = os.path.join(self._node_server.directory, "jax-cache")
            variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        variables |= {name: value for name, value in env_vars.items() if name in variables}
        variables |= self._gpus.get_fork_server_environment(uses_gpu)
        if env_vars:
            context = replace(context, environment=tuple(sorted((environment | env_vars).items())))
        return ForkServerKey(context, frozenset(variables.items()))

    def _list_usable_servers(self, key: ForkServerKey) -> list[ForkServerHandle]:
        return [server for server in self.servers.values() if server.is_usable and server.key == key]

    def _find_server(self, key: ForkServerKey, imports: Imports) -> ForkServerHandle | None:
        return next((server for server in self._list_usable_servers(key) if server.imports == imports), None)

    def _start_server(
        self, key: ForkServerKey, imports: Imports, program: Program, sources: Value, is_replay: bool
    ) -> ForkServerHandle:
        candidates = [
            server
            for server in self._list_usable_servers(key)
            if server.imports == imports[: len(server.imports)]
            and (server.depth < _MAX_DEPTH or not is_replay)
        ]
        parent = max(candidates, key=lambda server: len(server.imports), default=None)
        server = ForkServerHandle(next(self._node_server.client_ids), key, parent, imports)
        server.last_used_time = self._loop.now
        server.channels = ChildChannels(
            self._loop,
            self._console,
            EVENT_DECODER,
            partial(self._handle_event, server),
            partial(self._handle_disconnect, server),
        )
        if parent:
            self._fork_server(server, parent)
        else:
            self._spawn_server(server)
        self.servers[server.id] = server
        if new_imports := imports[len(parent.imports) if parent else 0 :]:
            self._add_sources(server, program, sources)
            server.channels.connection.send(ImportModules(program.sources, new_imports, is_replay))
        return server

    def _fork_server(self, server: ForkServerHandle, parent: ForkServerHandle) -> None:
        server.depth = parent.depth + 1
        server.preloaded_names = parent.preloaded_names.copy()
        server.source_paths = {sources_id: paths.copy() for sources_id, paths in parent.source_paths.items()}
        parent.child_pids[server.id], parent.last_used_time = None, self._loop.now
        parent.channels.connection.send(Fork(server.id, None, *server.channels.take_child_ends()))

    def _spawn_server(self, server: ForkServerHandle) -> None:
        context = server.key.context
        child_socket, stdout, stderr = server.channels.take_child_ends()
        files = [
            (os.POSIX_SPAWN_DUP2, file.fd, fd) for fd, file in enumerate([stdout, stderr, child_socket], 1)
        ]
        command = build_python_command(_SERVER_MODULE, str(os.getpid()), flags=context.flags)
        try:
            server.process = Child(
                self._orphans, command, dict([*context.environment, *server.key.variables]), files
            )
        except BaseException:
            server.channels.close()
            raise
        self._register_process(server, server.process.pid)
        directory = self.directories.resolve_path(context.import_directory)
        server.channels.connection.send(Configure(self._node_server.run, context, directory))

    def _register_process(self, server: ForkServerHandle, pid: int) -> None:
        server.pid = pid
        server.channels.listen()

    def _add_sources(self, server: ForkServerHandle, program: Program, sources: Value) -> None:
        cached_paths = server.source_paths.get(program.sources)
        if cached_paths is None or not cached_paths.issuperset(program.source_paths):
            snapshot = sources if cached_paths is None else None
            server.source_paths.setdefault(program.sources, set()).update(program.source_paths)
            server.channels.connection.send(AddSources(program.sources, snapshot, program.source_paths))

    def _handle_event(self, server: ForkServerHandle, event: FromForkServer) -> None:
        if isinstance(event, ChildEvent):
            self._handle_child_event(server, event)
        elif isinstance(event, ImportStarted):
            server.current_import = event.module_import
        elif isinstance(event, ImportUnsafe):
            self._hazards.setdefault(server.key, {})[event.module_import] = event.hazard
            self._discard_server(server)

    def _handle_child_event(self, server: ForkServerHandle, event: ChildEvent) -> None:
        child_id = event.child_id
        if child_id not in server.child_pids:
            return
        if isinstance(event, ChildForked):
            server.child_pids[child_id] = event.pid
        else:
            del server.child_pids[child_id]
        if not (child_server := self.servers.get(child_id)):
            self._on_worker_event(event)
        elif isinstance(event, ChildForked):
            self._register_process(child_server, event.pid)
        elif isinstance(event, ForkFailed):
            self._discard_server(child_server, event.reason)
        elif isinstance(event, ChildLost) and not child_server.pid:
            self._fail_server(child_server, event.cause)
        # A derived fork server that has started reports its own end, by closing its socket.

    def _handle_disconnect(self, server: ForkServerHandle) -> None:
        cause = "died with its fork server"
        if server.process:
            server.process.wait(1.0)
            cause += f", which exited with code {server.process.exit_code}"
        if server.current_import:
            self._hazards.setdefault(server.key, {})[server.current_import] = "ends the process"
            self._fail_pending_forks(server, None)
        server.channels.stderr.drain()
        self._fail_server(server, f"{cause}. {server.channels.stderr.get_tail()}".strip(". "))

    def _fail_server(self, server: ForkServerHandle, cause: str) -> None:
        self._stop_server(server)
        for child_id in list(server.child_pids):
            self._handle_child_event(server, ChildLost(child_id, cause))

    def _discard_server(self, server: ForkServerHandle, reason: str | None = None) -> None:
        """Start no more processes from `server`. It is stopped once those that it has started have exited."""
        self._fail_pending_forks(server, reason)
        if not server.child_pids:
            self._stop_server(server)

    def _fail_pending_forks(self, server: ForkServerHandle, reason: str | None) -> None:
        server.is_usable = False
        for child_id in [child_id for child_id, pid in server.child_pids.items() if pid is None]:
            self._handle_child_event(server, ForkFailed(child_id, reason))

    def _stop_server(self, server: ForkServerHandle) -> None:
        server.is_usable = False
        if not self.servers.pop(server.id, None):
            return
        server.channels.close()
        parent_pid = server.parent.pid if server.parent else os.getpid()
        if server.pid and parent_pid:
            signaling.signal_child(
                server.pid, parent_pid, signal.SIGHUP
            )  # It reads no commands while it imports.
