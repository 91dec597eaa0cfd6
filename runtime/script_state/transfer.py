"""The entry points for sending a function, with the state of its script, to a worker.

The submitter calls `capture_script_state`, the fork server `record_import_state`, and the worker
`load_script_state`.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from runtime.objects.definitions import script_module_names
from runtime.objects.serialization import unpack
from runtime.protocol.records import Value
from runtime.script_state.child_processes import install_process_hooks
from runtime.script_state.import_record import get_user_modules, import_record
from runtime.script_state.import_state import record_import_state
from runtime.script_state.libraries import get_module_file
from runtime.script_state.replay import replay
from runtime.script_state.sources import get_file_version
from runtime.script_state.state_capture import CapturedState, StateCapture
from runtime.script_state.state_restore import LoadedFunction

__all__ = [
    "CapturedState",
    "LoadedFunction",
    "capture_script_state",
    "load_script_state",
    "record_import_state",
]

_file_versions: dict[
    str, tuple[object, object]
] = {}  # Each user module's spec and file version, at the last capture.


def capture_script_state(
    function: Callable[..., Any],
    name: str,
    *,
    is_pinned: bool = False,
    setup_hook: Callable[[], object] | str | None = None,
) -> CapturedState:
    """Serialize `function` and the script's state. Raises TypeError, naming `name`, if it can't be pickled.

    With `is_pinned`, the script's definitions in a task's arguments stand for the ones captured here, instead of
    bringing newer globals. A worker passes on its own `setup_hook`.
    """
    module_names = {
        *import_record.module_names,
        *import_record.base_module_names,
        *replay.inherited_module_names,
    }
    loaded_modules = module_names | {module_name.partition(".")[0] for module_name in module_names}
    if LoadedFunction.current:
        setup_hook = LoadedFunction.current.setup_hook
    script_module_names.update(import_record.script_names)
    user_modules = get_user_modules()
    if not LoadedFunction.current:
        _report_edited_modules(user_modules)
    return StateCapture(user_modules, loaded_modules).serialize(function, name, is_pinned, setup_hook)


def load_script_state(value: Value, is_fork_safe: Callable[[], bool]) -> LoadedFunction:
    """Load and activate what `capture_script_state` serialized. Call it after the script's imports are replayed."""
    loaded = LoadedFunction(value, unpack(value))
    install_process_hooks(loaded, is_fork_safe)
    return loaded


def _report_edited_modules(user_modules: dict[str, ModuleType]) -> None:
    """Workers import the edited code, but take the variables from this process, which still has the old."""
    for module_name, module in user_modules.items():
        path = get_module_file(module) or ""
        version = get_file_version(path)
        spec, previous_version = _file_versions.get(module_name, (None, None))
        _file_versions[module_name] = module.__spec__, version
        if spec is module.__spec__ and version != previous_version:  # A reload creates a new spec.
            print(
                f"nestune: {path} was edited after it was imported. Tasks run its new code, but its variables "
                f"keep their values in this process. To use the edited values, call importlib.reload({module_name}).",
                file=sys.stderr,
            )
