"""Warns once about a slow import that every new worker repeats, and how to avoid it."""

from collections import Counter
from collections.abc import Callable

from runtime.node.fork_server_pool import ForkServerHandle, Selection
from runtime.protocol.messages import ImportSlow
from runtime.protocol.program import ModuleImport
from runtime.scheduler.events import NoticeRequested
from runtime.scheduler.instructions import StartAttempt

_MIN_REPETITIONS = 3


class ImportWarnings:
    """`get_hazard` returns why a fork server cannot make an import."""

    def __init__(self, get_hazard: Callable[[ForkServerHandle, ModuleImport], str | None]) -> None:
        self._get_hazard = get_hazard
        self._counts: Counter[tuple[str, str]] = Counter()

    def record_slow_import(
        self, start: StartAttempt, selection: Selection, report: ImportSlow
    ) -> NoticeRequested | None:
        """Count a worker's report, and return a notice if the import is repeated for every call."""
        program = start.program
        if start.options.max_calls != 1:
            return None
        self._counts[program.code, report.module_name] += 1
        if self._counts[program.code, report.module_name] != _MIN_REPETITIONS:
            return None
        text = f"Every new worker spends {report.seconds:.1f} s importing {report.module_name}"
        for module_import in (*selection.deferred_imports, *program.leading_imports):
            if hazard := self._get_hazard(selection.server, module_import):
                text += (
                    f", because importing {module_import.name} {hazard}, so it and the imports after it cannot be "
                    "shared. To start faster, move that code into a function, or import that module last."
                )
                break
        else:
            text += ". To start faster, import it at the top of the script."
        return NoticeRequested(("slow import", program.code), text)
