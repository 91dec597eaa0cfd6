"""The messages between a node and its fork servers. A `child_id` names a worker or a derived fork server."""

from runtime.protocol.program import ModuleImport, ScriptContext, WorkerSettings
from runtime.protocol.records import RunInfo, Value
from runtime.protocol.wire import Descriptor, Message, make_decoder


class ToForkServer(Message):
    """A command. A fork server executes them in order."""


class Configure(ToForkServer):
    """The first command to a new interpreter. `directory` is the current path of `context.import_directory`."""

    run: RunInfo
    context: ScriptContext
    directory: str


class AddSources(ToForkServer):
    """Cache the lines of the files `paths`. `snapshot` is None if the fork server already has `sources_id`."""

    sources_id: int
    snapshot: Value | None
    paths: tuple[str, ...]


class ForgetSources(ToForkServer):
    """The snapshot's object has been freed."""

    sources_id: int


class ImportModules(ToForkServer):
    """Make these imports. If `is_replay`, the script has made them before; otherwise a function begins with them."""

    sources_id: int
    imports: tuple[ModuleImport, ...]
    is_replay: bool


class PreloadModules(ToForkServer):
    """Load modules whose import time no task can observe, if their parent packages are loaded."""

    module_names: tuple[str, ...]
    large_globals: tuple[str, ...] = ()


class Fork(ToForkServer):
    """Start a worker, or, if `worker` is None, a fork server that inherits the modules of this one."""

    child_id: int
    worker: WorkerSettings | None
    socket: Descriptor
    stdout: Descriptor
    stderr: Descriptor


class FromForkServer(Message):
    """An event in a fork server."""


class ChildEvent(FromForkServer):
    """An event that concerns the process of one `Fork` command."""

    child_id: int


class ChildForked(ChildEvent):
    """The process exists."""

    pid: int


class ChildExited(ChildEvent):
    """The process has been reaped. A negative `exit_code` is the number of a signal."""

    exit_code: int


class ForkFailed(ChildEvent):
    """The process was not created. `reason` is the system's error, or None if another fork server can serve."""

    reason: str | None


class ChildLost(ChildEvent):
    """The fork server has died, and so has the process. Only the node creates this event."""

    cause: str


class ImportStarted(FromForkServer):
    """A crash from now on is attributed to `module_import`; to no import if it is None."""

    module_import: ModuleImport | None


class ImportUnsafe(FromForkServer):
    """The fork server forks no more. `hazard` is a verb phrase, such as "starts a thread"."""

    module_import: ModuleImport
    hazard: str


COMMAND_DECODER = make_decoder(ToForkServer)
EVENT_DECODER = make_decoder(FromForkServer)
