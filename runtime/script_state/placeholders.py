"""The stand-in for a value of the script that a task could not be given."""

from typing import Any, NoReturn

from runtime.exceptions import ScriptStateError

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_SPECIAL_METHODS = [
    *"call bool len iter next contains getitem setitem delitem enter exit str format fspath".split(),  # noqa: SIM905
    *"int float index neg abs lt le gt ge array instancecheck mro_entries".split(),  # noqa: SIM905
    *(prefix + operator for operator in _OPERATORS.split() for prefix in ("", "r")),
]


class Placeholder:
    """Raises ScriptStateError when it is used, so that a task never continues with another value."""

    __slots__ = ("_description", "_reason", "_type_name")

    def __init__(self, description: str, type_name: str, reason: str) -> None:
        for name, value in zip(self.__slots__, (description, reason, type_name), strict=True):
            object.__setattr__(self, name, value)

    def raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise the error that names the value and the remedy."""
        raise ScriptStateError(
            f"{self._description} (of type {self._type_name}) is not available in this process: {self._reason}"
        )

    def matches_type(self, value: Any) -> bool:
        """Return whether `value` has the type of the value that this stands for."""
        return bool(type(value).__qualname__ == self._type_name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Code that scans a module's globals probes for such attributes.
            raise AttributeError(name)
        self.raise_error()

    def __setattr__(self, name: str, value: Any) -> None:
        self.raise_error()

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self._description, self._type_name, self._reason)

    def __repr__(self) -> str:
        return f"<unavailable: {self._description}>"


for _name in _SPECIAL_METHODS:
    setattr(Placeholder, f"__{_name}__", Placeholder.raise_error)


def make_unpicklable_placeholder(description: str, type_name: str) -> Placeholder:
    """Return the placeholder of a value that can't be pickled."""
    reason = (
        "it can't be pickled. Create it inside the function that uses it, when its module is imported, or in "
        "init(runtime_env={'worker_process_setup_hook': ...})."
    )
    return Placeholder(description, type_name, reason)


def make_unused_placeholder(description: str, type_name: str) -> Placeholder:
    """Return the placeholder of a value that is too costly to send unless the function uses it."""
    reason = (
        "it was not sent, because the submitted function doesn't appear to use it. Name it in that function's "
        "code, or pass it as an argument (to a trial, with tune.with_parameters)."
    )
    return Placeholder(description, type_name, reason)
