"""Makes a fork server's imports, and verifies after each one that the process can still be forked."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import NoReturn

from runtime.api.session import session
from runtime.protocol.fork_server_messages import FromForkServer, ImportStarted, ImportUnsafe
from runtime.protocol.program import ModuleImport
from runtime.script_state.libraries import is_base_module
from runtime.script_state.randomness import track_unseeded_generators
from runtime.script_state.replay import replay
from runtime.script_state.transfer import record_import_state
from runtime.workers.fork_safety import ForkSafetyCheck
from runtime.workers.inheritance import InheritedResources

# Imports create little garbage, and the default threshold makes them spend a fifth of their time looking for it.
_IMPORT_GC_THRESHOLD = 1_000_000


class _RuntimeUsed(BaseException):
    """A module has called `put`, `get` or the like at import, which only a worker can serve."""


class _UnavailableClient:
    def __getattr__(self, name: str) -> NoReturn:
        raise _RuntimeUsed


class Importer:
    """Reports its progress through `send_event`. After an unsafe import it makes no other."""

    def __init__(self, send_event: Callable[[FromForkServer], None]) -> None:
        self.is_fork_safe = True
        self.resources = InheritedResources()
        self._send_event = send_event

    def import_modules(self, imports: Iterable[ModuleImport], is_replay: bool) -> None:
        """Execute an `ImportModules` command."""
        with self._import_batch(), _discard_output() if is_replay else nullcontext():
            for module_import in imports:
                self._run_import(module_import, replay.replay_import if is_replay else replay.make_import)

    def preload_modules(self, module_names: Iterable[str], large_globals: tuple[str, ...]) -> None:
        """Execute a `PreloadModules` command."""
        with self._import_batch(large_globals):
            for name in module_names:
                package = name.partition(".")[0]
                if name not in sys.modules and (
                    package == name or package in sys.modules or is_base_module(name)
                ):
                    self._run_import(
                        ModuleImport(name), lambda module_import: import_module(module_import.name)
                    )

    @contextmanager
    def _import_batch(self, large_globals: tuple[str, ...] = ()) -> Iterator[None]:
        thresholds = gc.get_threshold()
        gc.set_threshold(_IMPORT_GC_THRESHOLD)
        with track_unseeded_generators():
            yield
        if self.is_fork_safe:
            record_import_state(large_globals)
        self._send_event(ImportStarted(None))
        self.resources.prepare_to_fork()
        replay.inherited_module_names = frozenset(sys.modules)
        gc.freeze()
        gc.set_threshold(*thresholds)

    def _run_import(self, module_import: ModuleImport, make_import: Callable[[ModuleImport], object]) -> None:
        if not self.is_fork_safe:
            return
        if module_import.name in sys.modules:
            replay.imports.append(module_import)
            return
        self._send_event(ImportStarted(module_import))
        check, earlier_names, hazard = ForkSafetyCheck(), set(sys.modules), None
        # A module that calls the runtime must not start a run of its own.
        vars(session).update(client=_UnavailableClient(), in_worker=True)
        try:
            make_import(module_import)
        except _RuntimeUsed:
            hazard = "calls the runtime"
        except (Exception, SystemExit) as error:
            # A worker repeats the import, and its task gets the error. A missing library may be an optional one.
            hazard = f"raises {error!r}" if module_import.source_digest else None
        session.client = None
        if module_import.source_digest or not all(map(is_base_module, sys.modules.keys() - earlier_names)):
            hazard = hazard or check.find_hazard()
            self.resources.add_descriptors(check.get_new_descriptors())
        if hazard:
            self.is_fork_safe = False
            self._send_event(ImportUnsafe(module_import, hazard))


@contextmanager
def _discard_output() -> Iterator[None]:
    """The script has printed the same output when it made these imports."""
    saved_fds = {fd: os.dup(fd) for fd in (1, 2)}
    with open(os.devnull, "wb") as null_file:
        for fd in saved_fds:
            os.dup2(null_file.fileno(), fd)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for fd, saved_fd in saved_fds.items():
            os.dup2(saved_fd, fd)
            os.close(saved_fd)
