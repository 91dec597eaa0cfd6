"""Estimates which variables a function may use, from the names in the user's code that it can reach."""

import re
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from runtime.objects.decorated_functions import is_dispatcher
from runtime.objects.definitions import get_cell_values, list_global_names, walk_code
from runtime.script_state.libraries import is_library_path
from runtime.script_state.state_pickler import is_user_class

_LOOKUP_FUNCTIONS = frozenset(["getattr", "attrgetter", "vars", "globals", "eval", "exec", "__dict__"])
_MEMBER_FUNCTIONS = ("__func__", "__wrapped__", "fget", "fset", "func")
_PROCESS_NAMES = frozenset(
    ["num_workers", "use_multiprocessing", "Pool", "Process", "ProcessPoolExecutor", "Manager", "process_map"]
)


class UsageAnalysis:
    """A traversal of the user's functions and classes.

    `on_name` receives each name that their code mentions, and `on_value` each default, closed-over value and
    wrapped function. Either may add further definitions, which `run` visits too.
    """

    def __init__(self, on_name: Callable[[str], None], on_value: Callable[[Any], None]) -> None:
        self.names: set[str] = set()
        self.strings: set[str] = set()  # The identifiers in string constants.
        self.inspects_script = False  # Whether code may look up any global of the script by name.
        self._on_name, self._on_value = on_name, on_value
        self._pending: list[Any] = []
        self._visited: dict[int, Any] = {}

    @property
    def may_start_processes(self) -> bool:
        """Whether the code seems to use `multiprocessing`, directly or through a data loader."""
        return not _PROCESS_NAMES.isdisjoint(self.names | self.strings)

    def add_definitions(self, values: Iterable[Any]) -> None:
        """Queue the functions and classes among `values`."""
        for value in values:
            if (type(value) is FunctionType or issubclass(type(value), type)) and id(
                value
            ) not in self._visited:
                self._visited[id(value)] = value
                self._pending.append(value)

    def run(self) -> None:
        """Visit the queued definitions."""
        while self._pending:
            if type(definition := self._pending.pop()) is FunctionType:
                self._visit_function(definition)
            else:
                self._visit_class(definition)

    def _visit_class(self, cls: type) -> None:
        """Frameworks call methods that no code of the user names, such as `forward`."""
        for base in filter(is_user_class, cls.__mro__):
            for member in vars(base).values():
                self.add_definitions([member])
                if hasattr(type(member), "__get__"):
                    self.add_definitions(getattr(member, name, None) for name in _MEMBER_FUNCTIONS)

    def _visit_function(self, function: FunctionType) -> None:
        self.add_definitions([vars(function).get("__wrapped__")])
        if is_dispatcher(function):
            self.add_definitions(vars(function)["registry"].values())
        code = function.__code__
        if is_library_path(code.co_filename) or code.co_filename.startswith("<frozen"):
            return
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in (
            function.__defaults__,
            function.__kwdefaults__,
            *defaults,
            *get_cell_values(function).values(),
        ):
            self._on_value(value)
        names = {name for nested_code in walk_code(code) for name in nested_code.co_names}
        strings = _list_strings(code)
        self.strings |= strings
        if function.__globals__.get("__name__") == "__main__":
            is_lookup = not names.isdisjoint(["globals", "eval", "exec"])  # `model.eval()` is no such call.
            is_lookup = is_lookup and not {"globals", "eval", "exec"}.isdisjoint(list_global_names(code))
            self.inspects_script |= is_lookup or {"modules", "__name__"} <= names
        self.inspects_script |= "__main__" in strings | names
        if not names.isdisjoint(_LOOKUP_FUNCTIONS):
            names |= strings
        new_names = names - self.names
        self.names |= new_names
        for name in sorted(new_names):
            self._on_name(name)


def _list_strings(code: CodeType) -> set[str]:
    constants = [constant for nested_code in walk_code(code) for constant in nested_code.co_consts]
    constants += [item for constant in constants if type(constant) is tuple for item in constant]
    texts = [constant for constant in constants if type(constant) is str and len(constant) < 200]
    return set(re.findall(r"\w+", " ".join(texts)))
