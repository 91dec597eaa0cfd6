"""Stores a function or class with all that a worker needs to run it as this process would."""

import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from runtime.api.client import Client, get_call_site
from runtime.api.refs import ObjectRef, store_object
from runtime.api.session import get_client, session
from runtime.api.task_context import worker_state
from runtime.objects.serialization import Packed, dumps
from runtime.protocol.messages import PrestartForkServer
from runtime.protocol.program import Program
from runtime.protocol.records import CallSite, Value, ValueKind
from runtime.script_state.capture import describe_program, record_imports
from runtime.script_state.import_record import import_record, is_called_by_script
from runtime.script_state.libraries import get_raw_environment
from runtime.script_state.replay import replay
from runtime.script_state.sources import SourceSnapshot, get_file_version
from runtime.script_state.transfer import CapturedState, LoadedFunction, capture_script_state


class _StoredSources:
    """The driver's latest snapshot. It stays one object while no file changes, so that workers can be reused."""

    def __init__(self) -> None:
        self._entry: tuple[Client, SourceSnapshot, ObjectRef[Any]] | None = None

    def get_reference(self, client: Client, snapshot: SourceSnapshot, site: CallSite) -> ObjectRef[Any]:
        if self._entry:
            stored_client, stored_snapshot, reference = self._entry
            if stored_client is client and stored_snapshot.has_same_contents(snapshot):
                return reference
        self._entry = client, snapshot, store_object(_pack_sources(snapshot), site, "sources")
        return self._entry[2]


_stored_sources = _StoredSources()


def _pack_sources(snapshot: SourceSnapshot) -> Packed:
    """Inline at any size. In the store they would be spilled first, and losing that file would fail every task."""
    return Packed(Value(ValueKind.RETURNED, dumps(snapshot, "The sources")), [], [])


def describe_script(env_vars: dict[str, str]) -> tuple[Program, SourceSnapshot] | None:
    """Return the arguments for `prestart_fork_server`, or None unless the caller is the script itself."""
    if not is_called_by_script():
        return None
    record_imports(in_worker=False)
    return describe_program(None, [], False, env_vars.items())


def prestart_fork_server(program: Program, snapshot: SourceSnapshot) -> None:
    """Have the node repeat the driver's imports so far, while the driver goes on to load its data."""
    client = get_client()
    sources = _stored_sources.get_reference(client, snapshot, get_call_site(1))
    client.connection.send(
        PrestartForkServer(replace(program, sources=sources.id), _pack_sources(snapshot).value)
    )


class _Export:
    """One stored version of a function, with what it was derived from."""

    def __init__(
        self, client: Client, reference: ObjectRef[Any], state: CapturedState, snapshot: SourceSnapshot
    ) -> None:
        self.client = client
        self.reference = reference
        self.state = state
        self._settings = get_raw_environment().copy(), sys.path[:], os.getcwd()
        self._file_versions = (
            {} if session.in_worker else {path: get_file_version(path) for path in snapshot.texts}
        )
        self._next_check_time = 0.0

    def is_current(self) -> bool:
        if self._settings != (get_raw_environment(), sys.path, os.getcwd()):
            return False
        # Any file may matter, because the task's arguments bring modules too.
        if self._file_versions and (start_time := perf_counter()) >= self._next_check_time:
            if any(get_file_version(path) != version for path, version in self._file_versions.items()):
                return False
            # Checking for edits takes at most a twentieth of the time, however fast tasks are submitted.
            self._next_check_time = start_time + min(0.1, 20 * (perf_counter() - start_time))
        return True


def _find_running_program(function: Callable[..., Any]) -> int:
    """Return the stored id of `function` if it is this worker's task, in an unchanged environment; else 0."""
    task, loaded = worker_state.task, LoadedFunction.current
    if (
        session.in_worker
        and task
        and not task.options.env_vars
        and loaded
        and loaded.function is function
        and replay.get_context_for_children() == replay.context
        and os.getcwd() == worker_state.directory
    ):
        return loaded.program_id
    return 0


class ExportedFunction:
    """A remote function or actor class. It is pickled once, at its first use in a run, as on Ray."""

    def __init__(self, target: Callable[..., Any], name: str) -> None:
        self.callable = target
        self.name = name
        self._pinned_reference: ObjectRef[Any] | None = None
        self._export: _Export | None = None
        self._is_in_own_pickle = False  # True in the copy through which the function calls itself.

    def get_reference(self, client: Client, site: CallSite) -> ObjectRef[Any]:
        """Return the stored function, with the environment and the source files as they are now."""
        if self._pinned_reference:
            return self._pinned_reference
        if self._is_in_own_pickle and (program_id := _find_running_program(self.callable)):
            return ObjectRef(program_id)
        export = self._export
        if not (export and export.client is client):
            export = self._export = self._store_function(client, site)
        elif not export.is_current():
            export = self._export = self._store_function(client, site, export.state)
        return export.reference

    def pin(self, site: CallSite) -> ExportedFunction:
        """Return a copy that always uses the present state, environment and source files."""
        pinned = ExportedFunction(self.callable, self.name)
        pinned._pinned_reference = self._store_function(get_client(), site, is_pinned=True).reference
        return pinned

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_export": None}

    def _capture_state(self, is_pinned: bool) -> CapturedState:
        previous_value, self._is_in_own_pickle = self._is_in_own_pickle, True
        try:
            return capture_script_state(
                self.callable, self.name, is_pinned=is_pinned, setup_hook=session.setup_hook
            )
        finally:
            self._is_in_own_pickle = previous_value

    def _store_function(
        self, client: Client, site: CallSite, state: CapturedState | None = None, is_pinned: bool = False
    ) -> _Export:
        with session.lock:  # Threads share the record of imports.
            record_imports(session.in_worker)
        state = state or self._capture_state(is_pinned)
        packed = state.packed
        with session.lock:
            # Under pytest, the record has only the current test's modules, and `state` may be another test's.
            import_record.add_modules(state.module_names)
            program, snapshot = describe_program(
                self.callable, packed.definitions, session.in_worker, session.env_vars.items()
            )
        sources: ObjectRef[Any]
        if session.in_worker:
            sources = ObjectRef(replay.sources_id)
        else:
            sources = _stored_sources.get_reference(client, snapshot, site)
        program = replace(
            program, directory=os.getcwd(), sources=sources.id, large_globals=state.large_globals
        )
        value = replace(packed.value, references=(*packed.value.references, sources.id))
        return _Export(
            client, store_object(Packed(value, [], []), site, "function", program), state, snapshot
        )
