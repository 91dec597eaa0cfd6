"""Completes, in a worker, what its fork server could not prepare: the directory, the variables and late imports."""

import os
from collections.abc import Callable
from contextlib import suppress

from runtime.protocol.messages import ImportPreloadable, ImportSlow, ToNode
from runtime.protocol.program import ModuleImport, WorkerSettings
from runtime.script_state.import_monitor import ImportMonitor
from runtime.script_state.libraries import get_raw_environment
from runtime.script_state.randomness import track_unseeded_generators
from runtime.script_state.replay import replay
from runtime.system import CAN_FORK


class TaskEnvironment:
    """Created before the fork. `send_message` carries reports about imports to the node."""

    def __init__(self, send_message: Callable[[ToNode], None]) -> None:
        self._monitor = ImportMonitor(
            lambda module_name: send_message(ImportPreloadable(module_name)),
            lambda module_name, seconds: send_message(ImportSlow(module_name, seconds)),
        )
        self._directory = ""
        self._directory_fd = -1
        self._deferred_imports: tuple[ModuleImport, ...] = ()

    def prepare(self) -> None:
        """Record the variables that no task has set. Call it before the fork, after the imports."""
        replay.baseline_environment = get_raw_environment().copy()

    def initialize(self, settings: WorkerSettings) -> None:
        """Call once, in the worker's own process."""
        self._directory, self._deferred_imports = settings.directory, settings.deferred_imports
        if settings.environment:
            os.environ.update(settings.environment)
            self.prepare()
        if CAN_FORK:
            self._monitor.start()

    def prepare_task(self) -> None:
        """Call before each task's function is loaded. Raises ImportError if one of the script's imports fails."""
        self._enter_directory()
        if self._deferred_imports:
            with track_unseeded_generators():
                for module_import in self._deferred_imports:
                    replay.replay_deferred_import(module_import)
            self._deferred_imports = ()
            self.prepare()
            self._enter_directory()

    def stop_monitoring(self) -> None:
        """Call before the worker exits."""
        self._monitor.stop()

    def _enter_directory(self) -> None:
        try:
            os.chdir(self._directory)
        except FileNotFoundError:
            if self._directory_fd < 0:
                raise
            os.chdir(self._directory_fd)  # The directory has been renamed since the previous task.
        if self._directory_fd < 0:
            with suppress(OSError):
                self._directory_fd = os.open(".", os.O_RDONLY)
