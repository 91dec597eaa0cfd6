"""Reads import statements from bytecode, without running it."""

import dis
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import resolve_name
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from runtime.script_state.libraries import get_module_namespace, is_library_path

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_MAX_WRAPPED_OBJECTS = 200
# Instructions that neither branch nor change anything outside the frame, by the prefix of their names.
_PURE_INSTRUCTIONS = (
    *("LOAD_", "BUILD_", "STORE_FAST", "STORE_DEREF", "IMPORT_", "BINARY_", "UNPACK_", "PUSH_NULL"),
    *("POP_TOP", "COPY", "SWAP", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "RESUME", "NOP", "RETURN_GENERATOR"),
)


class ImportStatement(NamedTuple):
    """`import module_name`, or `from module_name import members`. The name is absolute."""

    module_name: str
    members: tuple[str, ...]


def is_user_code(code: CodeType) -> bool:
    """Return whether `code` was written by the user: in a script, a user module or a notebook cell."""
    return not (is_library_path(code.co_filename) or code.co_filename.startswith("<frozen "))


@lru_cache(maxsize=4096)
def list_import_statements(code: CodeType, package: str | None) -> dict[int, ImportStatement]:
    """Return the import statements of `code` itself by bytecode offset. `package` resolves relative ones."""
    statements = {}
    if _IMPORT_NAME in code.co_code[::2]:
        instructions = _list_instructions(code)
        for index, instruction in enumerate(instructions):
            if instruction.opcode == _IMPORT_NAME:
                level, members = instructions[index - 2].argval, instructions[index - 1].argval
                members = tuple(name for name in members if name != "*") if type(members) is tuple else ()
                with suppress(ImportError):  # A relative import outside a package fails where it is written.
                    module_name = resolve_name("." * level + instruction.argval, package)
                    statements[instruction.offset] = ImportStatement(module_name, members)
    return statements


@lru_cache(maxsize=4096)
def list_loaded_names(code: CodeType) -> dict[str, int]:
    """Return the globals and attributes that `code` itself reads, each with its first bytecode offset."""
    return {
        instruction.argval: instruction.offset
        for instruction in reversed(_list_instructions(code))
        if instruction.opcode in dis.hasname and instruction.opname.startswith("LOAD_")
    }


def find_entry_function(target: object) -> FunctionType | None:
    """Return the user's function that runs first when `target` is called, through any library wrappers."""
    stack = [target]
    for _ in range(_MAX_WRAPPED_OBJECTS):
        if not stack:
            break
        value = stack.pop()
        value_type = type(value)
        members: list[Any]
        if isinstance(value, FunctionType):
            if is_user_code(value.__code__):
                return value
            members = [_read_cell(value, name) for name in value.__code__.co_freevars]
        elif isinstance(value, MethodType):
            members = [value.__func__]
        elif isinstance(value, partial):
            members = [value.func, *value.args]
        elif issubclass(value_type, type):
            members = [getattr(value, name, None) for name in ("__init__", "setup")]
        elif callable(value):
            members = [value_type.__call__, *getattr(value, "__dict__", {}).values()]
        else:
            members = []
        stack += reversed(members)
    return None


def list_leading_imports(function: FunctionType, max_call_depth: int = 3) -> list[ImportStatement]:
    """Return the import statements that `function` executes before any other side effect.

    If its first call is to another function of the user, as in `lambda config: train(config, data)`, that
    function's leading imports follow.
    """
    code = function.__code__
    statements = list_import_statements(code, function.__globals__.get("__package__"))
    leading_statements = []
    stack: list[object] = []  # The interpreter's value stack, with None for values that are unknown.
    for instruction in _list_instructions(code):
        name = instruction.opname
        if name in ("CALL", "CALL_KW"):
            callee_index = len(stack) - (instruction.arg or 0) - (2 if name == "CALL" else 3)
            callee = stack[callee_index] if callee_index >= 0 else None
            if max_call_depth and type(callee) is FunctionType and is_user_code(callee.__code__):
                leading_statements += list_leading_imports(callee, max_call_depth - 1)
            break
        if not name.startswith(_PURE_INSTRUCTIONS):
            break
        if instruction.offset in statements:
            leading_statements.append(statements[instruction.offset])
        _simulate_instruction(instruction, function, stack)
    return leading_statements


def list_leading_module_imports(code: CodeType, package: str) -> list[ImportStatement]:
    """Return the import statements that the module `code` executes before any other side effect."""
    statements = list_import_statements(code, package)
    instructions = takewhile(
        lambda instruction: instruction.opname.startswith((*_PURE_INSTRUCTIONS, "STORE_NAME")),
        _list_instructions(code),
    )
    return [
        statements[instruction.offset] for instruction in instructions if instruction.offset in statements
    ]


def _simulate_instruction(instruction: dis.Instruction, function: FunctionType, stack: list[object]) -> None:
    name, expected_depth = instruction.opname, len(stack)
    expected_depth += dis.stack_effect(instruction.opcode, instruction.arg)
    if name == "LOAD_GLOBAL":
        stack.append(function.__globals__.get(instruction.argval))
    elif name == "LOAD_DEREF":
        stack.append(_read_cell(function, instruction.argval))
    elif name == "LOAD_ATTR" and stack:
        is_module = type(stack[-1]) is ModuleType
        stack[-1] = get_module_namespace(stack[-1]).get(instruction.argval) if is_module else None
    elif name.startswith(("BINARY_", "BUILD_")):
        del stack[max(0, expected_depth - 1) :]
    del stack[max(0, expected_depth) :]
    stack += [None] * (expected_depth - len(stack))


def _read_cell(function: FunctionType, name: str) -> object:
    with suppress(ValueError):  # The name is not a free variable, or is unassigned.
        return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
    return None


@lru_cache(maxsize=256)
def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
