"""Describes, in the submitter, the interpreter and the modules that a function needs in a worker."""

import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from msgspec.structs import replace

from runtime.objects.definitions import walk_code
from runtime.protocol.program import ModuleImport, Program, ScriptContext
from runtime.script_state.code_inspection import (
    ImportStatement,
    find_entry_function,
    is_user_code,
    list_import_statements,
    list_leading_imports,
    list_leading_module_imports,
    list_loaded_names,
)
from runtime.script_state.import_record import import_record, list_defining_modules
from runtime.script_state.libraries import (
    LAUNCH_DIRECTORY,
    OWN_ROOT,
    get_module_file,
    get_module_namespace,
    is_library_path,
    list_import_chain,
)
from runtime.script_state.replay import get_absolute_path, list_inheritable_variables, replay
from runtime.script_state.sources import (
    SourceSnapshot,
    compute_digest,
    get_file_version,
    snapshot_module_names,
)

# torch imports `torch._dynamo`, which takes as long as torch itself, when the first optimizer is created.
_NEEDS_DYNAMO = re.compile(rb"\b(optim|Trainer)\b")
# In a fork server, reseeding or the script's own settings would overwrite what such calls have set.
_CHANGES_SETTINGS = re.compile(
    rb"seed\w*\(|\bset_?(?!attr|default\(|index)[a-zA-Z]\w*\(|(basic|dict|file)Config|addHandler"
    rb"|filterwarnings|simplefilter|rcParams|getcontext|field_size_limit"
)
_CONFIGURES_IMPORTS = re.compile(rb"environ\b|putenv|dotenv|sys\.(path|modules)|seed\w*\(")


class _UserModule(NamedTuple):
    path: str
    code: CodeType
    package: str


def record_imports(in_worker: bool) -> None:
    """Bring `get_user_modules()` up to date. Call it before a function is serialized."""
    if in_worker:
        import_record.add_modules(snapshot_module_names)
    import_record.update(replay.inherited_module_names if in_worker else frozenset())


def describe_program(
    target: object,
    named_objects: list[Any],
    in_worker: bool,
    environment_overrides: Iterable[tuple[str, str]],
) -> tuple[Program, SourceSnapshot]:
    """Return what a node needs to run `target`, and the source files. `Program.sources` is left to the caller.

    `named_objects` are the functions, classes and modules in the pickle of `target`. A driver reads its sources
    from disk. A worker passes on its own, so that all descendants of a task run one version of the code.
    """
    functions = [function for value in named_objects for function in _list_user_functions(value)]
    imported_names = dict.fromkeys(_list_imported_names(functions))
    # A call in the script would find these loaded, wherever the statements that import them are.
    import_record.add_modules([*list_defining_modules(named_objects), *imported_names])
    source_paths = list(dict.fromkeys(function.__code__.co_filename for function in functions))
    if in_worker:
        context, snapshot = replay.get_context_for_children(), replay.snapshot
    else:
        context = _capture_context(environment_overrides)
        snapshot = _read_snapshot(context, imported_names, source_paths)
    entry_function = find_entry_function(target)
    leading = _LeadingImports(snapshot, context.path)
    leading.add_statements(list_leading_imports(entry_function) if entry_function else [])
    script_imports, inherited_names = _list_script_imports(snapshot, in_worker)
    preloads = [
        *import_record.base_module_names,
        *inherited_names,
        *(name for name in imported_names if _is_standard_module(name, snapshot, context.path)),
    ]
    module_paths = [*import_record.get_user_module_paths().values(), *leading.source_paths]
    if _needs_dynamo(functions, [snapshot.texts.get(path, b"") for path in module_paths]):
        preloads.append("torch._dynamo")
    program = Program(
        code=_compute_code_digest(target, functions),
        context=context,
        script_imports=script_imports,
        leading_imports=tuple(leading.imports.values()),
        preloads=tuple(dict.fromkeys(preloads)),
        packages=tuple(name for name in imported_names if "." not in name),
        source_paths=tuple(path for path in (*source_paths, *module_paths) if path in snapshot.texts),
    )
    return program, snapshot


def _capture_context(environment_overrides: Iterable[tuple[str, str]]) -> ScriptContext:
    import subprocess

    path = get_absolute_path()
    context = ScriptContext(
        # The function with which `multiprocessing` starts its children.
        flags=tuple(subprocess._args_from_interpreter_flags()),  # type: ignore[attr-defined]
        environment=list_inheritable_variables({**os.environ, **dict(environment_overrides)}),
        path=path,
        argv=tuple(map(str, sys.argv)),
        import_directory=_get_import_directory(),
        library_digest=_compute_library_digest(path),
    )
    if sys.version_info >= (3, 15):
        context = replace(context, lazy_import_mode=sys.get_lazy_imports())
    return context


def _get_import_directory() -> str:
    """A module may read relative paths at import, and the script, or Hydra, may change directory afterwards."""
    script_path = get_module_file(sys.modules.get("__main__"))
    if script_path and not is_library_path(script_path) and os.path.isdir(LAUNCH_DIRECTORY):
        code = import_record.reader.compile_file(script_path)
        if code and "chdir" not in code.co_names:
            return LAUNCH_DIRECTORY
        if code and list_loaded_names(code).get("chdir", -1) > max(
            list_import_statements(code, None), default=0
        ):
            return LAUNCH_DIRECTORY
    return os.getcwd()


def _compute_library_digest(path: tuple[str, ...]) -> str:
    """Installers rename the metadata directory of a distribution and rewrite its modules."""
    versions = []
    for directory in path:
        if directory.endswith("-packages"):
            with suppress(OSError):
                for name in sorted(os.listdir(directory)):
                    if name.isidentifier() and name != "__pycache__":
                        versions.append(f"{name} {get_file_version(f'{directory}/{name}/__init__.py')}")
                    elif name.endswith((".py", ".so")):
                        versions.append(f"{name} {get_file_version(f'{directory}/{name}')}")
                    elif name.endswith("-info"):
                        versions.append(name)
    return compute_digest(map(os.fsencode, versions))


def _read_snapshot(
    context: ScriptContext, imported_names: Iterable[str], source_paths: list[str]
) -> SourceSnapshot:
    module_paths = import_record.get_user_module_paths()
    for name in imported_names:
        # An editable install may be found by an import hook, with no entry on `sys.path`.
        if "." not in name and name not in sys.modules and (path := _find_user_module(name)):
            package_directory = os.path.dirname(path.removesuffix("/__init__.py"))
            if package_directory not in context.path:
                module_paths[name] = path
    # An editable install of this distribution puts its tests and benchmarks on the path.
    directories = [entry for index, entry in enumerate(context.path) if not index or entry != OWN_ROOT]
    snapshot = import_record.reader.read_snapshot(module_paths, directories)
    for path in source_paths:
        # Tracebacks need the lines of a notebook's cells, which are in no file.
        if path not in snapshot.texts and (lines := linecache.getlines(path)):
            snapshot.texts[path] = "".join(lines).encode(errors="replace")
    return snapshot


def _find_user_module(name: str) -> str | None:
    with suppress(ImportError, ValueError):
        spec = find_spec(name)
        if spec and spec.origin and spec.origin.endswith(".py") and not is_library_path(spec.origin):
            return os.path.abspath(spec.origin)
    return None


def _list_script_imports(
    snapshot: SourceSnapshot, in_worker: bool
) -> tuple[tuple[ModuleImport, ...], list[str]]:
    """Return the imports to replay, and the libraries that the submitter's own fork server has loaded besides."""
    imports, inherited_names = {}, []
    user_paths = import_record.get_user_module_paths()
    if in_worker:
        for module_import in replay.imports:
            if not module_import.source_digest or module_import.name.partition(":")[0] in sys.modules:
                imports[module_import.name] = module_import
    for name in import_record.module_names:
        if name in imports or name not in sys.modules:
            continue
        if in_worker and name in replay.inherited_module_names:
            # Leaving these out lets the new work share the submitter's fork server.
            inherited_names += [] if name in user_paths else [name]
        elif name not in user_paths:
            imports[name] = ModuleImport(name)
        elif user_paths[name] in snapshot.texts:
            imports[name] = ModuleImport(name, _compute_file_digest(snapshot.texts[user_paths[name]]))
    return tuple(imports.values()), inherited_names


class _LeadingImports:
    """Resolves a function's leading statements to the imports that the script has not made.

    A fork server imports before the script's state is applied. A user module that may read or change that state
    is therefore left to the worker, and only the libraries that it begins with are preloaded.
    """

    def __init__(self, snapshot: SourceSnapshot, path: tuple[str, ...]) -> None:
        self.imports: dict[str, ModuleImport] = {}
        self.source_paths: dict[str, None] = {}  # Of the user modules that they load.
        self._snapshot, self._path = snapshot, path
        self._deferred_paths: set[str] = set()  # Of the user modules that are left to the worker.

    def add_statements(self, statements: list[ImportStatement]) -> bool:
        """Return whether the imports that follow `statements` may be preloaded too."""
        for statement in statements:
            import_record.add_modules(_list_names(statement))
            if statement.module_name.partition(".")[0] in import_record.script_names:
                return False
            try:
                modules = self._collect_modules(statement)
            except SyntaxError, ValueError:
                return False  # The statement must raise where it is written.
            self.source_paths |= dict.fromkeys(modules)
            if modules and (self._deferred_paths or any(map(self._may_share_state, modules.values()))):
                if not self._defer_modules(statement, modules):
                    return False
            else:
                self._add_import(statement)
        return True

    def _add_import(self, statement: ImportStatement) -> None:
        if _is_standard_module(statement.module_name, self._snapshot, self._path):
            return
        namespace = get_module_namespace(sys.modules.get(statement.module_name))
        names = [name for name in list_import_chain(statement.module_name) if name not in sys.modules]
        names += [f"{statement.module_name}:{name}" for name in statement.members if name not in namespace]
        is_user = any(self._find_file(name) for name in _list_names(statement))
        # Which files a module will import is not known for certain, so its digest covers all of them.
        digest = compute_digest(self._snapshot.texts.values()) if is_user and names else ""
        self.imports |= {name: ModuleImport(name, digest) for name in names}

    def _defer_modules(self, statement: ImportStatement, modules: dict[str, _UserModule]) -> bool:
        """Preload the libraries that the statement's modules begin with. Return what `add_statements` does."""
        for module in self._list_new_modules(statement):
            if module.path not in self._deferred_paths:
                self._deferred_paths.add(module.path)
                if not self.add_statements(list_leading_module_imports(module.code, module.package)):
                    return False
                if _CONFIGURES_IMPORTS.search(self._snapshot.texts[module.path]):
                    return False
        indirect_paths = modules.keys() - self._deferred_paths
        return not any(_CONFIGURES_IMPORTS.search(self._snapshot.texts[path]) for path in indirect_paths)

    def _may_share_state(self, module: _UserModule) -> bool:
        return bool(_CHANGES_SETTINGS.search(self._snapshot.texts[module.path])) or any(
            name in import_record.module_names or name in import_record.script_names
            for statement in list_import_statements(module.code, module.package).values()
            for name in _list_names(statement)
        )

    def _collect_modules(self, statement: ImportStatement) -> dict[str, _UserModule]:
        """Return the user modules that `statement` loads, directly or not, by path."""
        modules, pending_statements = {}, [statement]
        while pending_statements:
            for module in self._list_new_modules(pending_statements.pop()):
                if module.path not in modules:
                    modules[module.path] = module
                    pending_statements += list_import_statements(module.code, module.package).values()
        return modules

    def _list_new_modules(self, statement: ImportStatement) -> Iterator[_UserModule]:
        for name in _list_names(statement):
            if name not in sys.modules and (path := self._find_file(name)):
                package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
                yield _UserModule(path, self._snapshot.compile_file(path), package)

    def _find_file(self, module_name: str) -> str | None:
        directories = self._path
        path = None
        for name in list_import_chain(module_name):
            path = self._snapshot.module_paths.get(name) or self._snapshot.find_file(name, directories)
            stem = name.rpartition(".")[2]
            directories = (
                (os.path.dirname(path),) if path else tuple(f"{entry}/{stem}" for entry in directories)
            )
        return path


def _is_standard_module(name: str, snapshot: SourceSnapshot, path: tuple[str, ...]) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names and not snapshot.find_file(package, path)


def _list_names(statement: ImportStatement) -> list[str]:
    """Return the names of all modules that the statement may load."""
    module_name, members = statement
    return [*list_import_chain(module_name), *(f"{module_name}.{member}" for member in members)]


def _list_user_functions(value: object) -> Iterator[FunctionType]:
    members = [value]
    if issubclass(type(value), type):
        members = [
            member
            for base in value.__mro__[:-1]  # type: ignore[attr-defined]
            if base is value or not is_library_path(get_module_file(sys.modules.get(base.__module__)) or "")
            for member in vars(base).values()
        ]
    for member in members:
        if type(member) is FunctionType and is_user_code(member.__code__):
            yield member


def _list_imported_names(functions: list[FunctionType]) -> Iterator[str]:
    for function in functions:
        for code in walk_code(function.__code__):
            for statement in list_import_statements(code, function.__globals__.get("__package__")).values():
                yield from _list_names(statement)


def _needs_dynamo(functions: list[FunctionType], module_texts: list[bytes]) -> bool:
    codes = [code for function in functions for code in walk_code(function.__code__)]
    # TORCHDYNAMO_DISABLE and similar variables are read at import, so a function that sets one must precede it.
    if any(type(value) is str and value.startswith("TORCH") for code in codes for value in code.co_consts):
        return False
    names = " ".join(name for code in codes for name in code.co_names).encode()
    return any(map(_NEEDS_DYNAMO.search, [names, *module_texts]))


def _compute_code_digest(target: object, functions: list[FunctionType]) -> str:
    while isinstance(target, partial):
        target = target.func
    name = getattr(target, "__qualname__", type(target).__qualname__)
    return compute_digest(
        [name.encode(), *sorted({_get_code_identity(function.__code__) for function in functions})]
    )


@lru_cache(maxsize=4096)
def _get_code_identity(code: CodeType) -> bytes:
    """Omits constants and line numbers: functions that differ only in those share their concurrency limit."""
    return b"".join(
        inner.co_code + " ".join((inner.co_name, *inner.co_names)).encode() for inner in walk_code(code)
    )


@lru_cache(maxsize=4096)
def _compute_file_digest(text: bytes) -> str:
    return compute_digest([text])
