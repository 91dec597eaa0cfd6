"""The records that describe an exported function and the process that runs it."""

from runtime.protocol.records import Record


class ScriptContext(Record, frozen=True):
    """The settings of the submitter's interpreter that an import can depend on."""

    flags: tuple[str, ...] = ()  # Interpreter options, such as "-O".
    lazy_import_mode: str = "normal"  # `sys.get_lazy_imports()`, from Python 3.15.
    environment: tuple[tuple[str, str], ...] = ()  # Sorted by name.
    path: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()
    import_directory: str = ""  # The working directory in which the script made its imports.
    library_digest: str = ""  # Changes when a library is installed, upgraded or removed.


class ModuleImport(Record, frozen=True):
    """One import. `name` is a module's, or "module:member" for `from module import member`."""

    name: str
    source_digest: str = ""  # Identifies the source of a user module. Empty for a library.


class Program(Record, frozen=True):
    """What the node must know about a pickled function or class to select a process for it."""

    code: str  # Equal for all instances of one function, whatever their closures hold.
    context: ScriptContext = ScriptContext()
    directory: str = ""  # The working directory of its tasks.
    script_imports: tuple[ModuleImport, ...] = ()  # What the submitter had imported, in order.
    leading_imports: tuple[ModuleImport, ...] = ()  # The statements that the function begins with.
    preloads: tuple[str, ...] = ()  # Modules that it needs, and whose import time it cannot observe.
    packages: tuple[str, ...] = ()  # The libraries that its code imports anywhere.
    sources: int = 0  # The id of the object that holds the user's source files.
    source_paths: tuple[str, ...] = ()  # The files of its code, for tracebacks.
    large_globals: tuple[str, ...] = ()  # The variables for which the fork server should compute checksums.


class WorkerSettings(Record, frozen=True):
    """What distinguishes one worker from the fork server that starts it."""

    client_id: int
    directory: str
    sources: int
    deferred_imports: tuple[ModuleImport, ...]  # The script's imports that the fork server has not made.
    gpu_ids: tuple[str, ...]
    environment: dict[str, str]  # Variables to set in addition to the fork server's.
