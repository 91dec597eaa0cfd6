"""Repeats the script's imports in a fork server or worker, under the settings of the script's interpreter."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from msgspec.structs import replace

from runtime.protocol.program import ModuleImport, ScriptContext
from runtime.script_state.libraries import get_raw_environment
from runtime.script_state.sources import SourceSnapshot, install_snapshot


class ScriptReplay:
    """What this process has received from a submitter, and passes on to the work that it submits itself."""

    def __init__(self) -> None:
        self.context = ScriptContext()
        self.imports: list[ModuleImport] = []  # Those that have been replayed, in order.
        self.inherited_module_names: frozenset[str] = frozenset()  # All that the fork server has loaded.
        self.sources_id = 0
        self.snapshot = SourceSnapshot({}, {})
        self.is_importing = False
        # `os.environ` without the changes that the user's code has made in this process.
        self.baseline_environment: dict[bytes, bytes] = {}

    def apply_context(self, context: ScriptContext) -> None:
        """Adopt the submitter's settings. The environment and the flags are given to the process at its start."""
        self.context = context
        sys.path[:], sys.argv[:] = context.path, context.argv
        if sys.version_info >= (3, 15):
            sys.set_lazy_imports(context.lazy_import_mode)

    def use_sources(self, sources_id: int, snapshot: SourceSnapshot) -> None:
        """Import user modules from `snapshot`, which is stored as the object `sources_id`."""
        if snapshot is not self.snapshot:
            self.sources_id, self.snapshot = sources_id, snapshot
            install_snapshot(snapshot)

    def replay_import(self, module_import: ModuleImport) -> None:
        """Make an import that the script has made. Raises whatever the module raises."""
        with self._preserve_settings():
            self.make_import(module_import)

    def make_import(self, module_import: ModuleImport) -> None:
        """Make an import, and keep its changes to `os.environ` and `sys.path`."""
        self.imports.append(module_import)
        module_name, _, member = module_import.name.partition(":")
        self.is_importing = True
        try:
            if member:
                __import__(module_name, fromlist=[member])
            else:
                import_module(module_name)
        finally:
            self.is_importing = False

    def replay_deferred_import(self, module_import: ModuleImport) -> None:
        """Make one of the script's imports in a worker. Raises ImportError if a user module fails."""
        try:
            with suppress(OSError):
                os.chdir(self.context.import_directory)
            self.replay_import(module_import)
        except (Exception, SystemExit) as error:
            # A library that this machine lacks matters only to a task that uses it, which then fails itself.
            if module_import.source_digest:
                raise ImportError(
                    f"The script has imported {module_import.name}, but importing it in a worker raised {error!r}. "
                    "Workers repeat the script's imports. Make this one work in another process, or, if only the "
                    "script needs the module, import it after the work is submitted.",
                    name=module_import.name,
                ) from error

    def get_context_for_children(self) -> ScriptContext:
        """Return the submitter's context with the user's changes here, but none of the runtime's or a library's."""
        context, current = self.context, get_raw_environment()
        if current != self.baseline_environment:
            environment = dict(context.environment)
            for name in self.baseline_environment.keys() - current.keys():
                environment.pop(os.fsdecode(name), None)
            for name, value in current.items() - self.baseline_environment.items():
                environment[os.fsdecode(name)] = os.fsdecode(value)
            context = replace(context, environment=list_inheritable_variables(environment))
        return replace(context, path=get_absolute_path(), argv=tuple(map(str, sys.argv)))

    @contextmanager
    def _preserve_settings(self) -> Iterator[None]:
        """The context already has the import's changes, and also the script's later ones, which must prevail."""
        environment, path, argv = get_raw_environment().copy(), sys.path[:], sys.argv[:]
        try:
            yield
        finally:
            sys.path[:], sys.argv[:] = path, argv
            for name in get_raw_environment().keys() - environment.keys():
                del os.environb[name]
            os.environb.update(environment.items() - get_raw_environment().items())


replay = ScriptReplay()


def list_inheritable_variables(environment: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Return the sorted variables, without those that concern only one process and its own children."""
    return tuple(sorted(item for item in environment.items() if not item[0].startswith("NESTUNE_LOCAL_")))


def get_absolute_path() -> tuple[str, ...]:
    """Return `sys.path` in a form that does not depend on the working directory."""
    return tuple(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))


def replay_in_child(
    context: ScriptContext, snapshot: SourceSnapshot, imports: Iterable[ModuleImport]
) -> None:
    """Give a new interpreter the modules of the worker that has started it. The arguments are `replay`'s."""
    directory = os.getcwd()
    replay.context = context
    replay.use_sources(0, snapshot)
    for module_import in imports:
        replay.replay_deferred_import(module_import)
    os.chdir(directory)
