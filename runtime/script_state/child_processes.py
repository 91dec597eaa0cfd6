"""Gives the `multiprocessing` children of a worker the script's functions, classes and state.

Outside a worker, a "spawn" or "forkserver" child runs the script again to define them. Here it loads the
worker's payload instead, so the script needs no `if __name__ == "__main__"` guard.
"""

import fcntl
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from runtime.objects.segments import Segment
from runtime.objects.serialization import dumps_with_references, unpack
from runtime.protocol.records import Value
from runtime.script_state import randomness
from runtime.script_state.import_hooks import call_after_import
from runtime.script_state.import_state import record_import_state
from runtime.script_state.replay import replay, replay_in_child
from runtime.script_state.state_restore import LoadedFunction
from runtime.system import create_anonymous_file

_FORK_SERVER_COMMAND = "from multiprocessing.forkserver import main"
_MAX_PASSED_FDS = 16


class _ServerStart(Struct):
    """Makes the standby process run the fork server of `multiprocessing`."""

    command: str
    argv: Sequence[str]
    fds: Sequence[int]
    environment: dict[str, str]


class _Standby:
    """A fork of the worker, made before the task runs, that can become the fork server of `multiprocessing`.

    A new interpreter would import torch again in every trial. Forking later is unsafe: by then the task has
    usually initialized CUDA or started threads.
    """

    current: _Standby | None = None

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._socket.close()
                self._wait_for_command(child_socket)
            except SystemExit:
                pass
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)
        child_socket.close()

    def start_server(self, command: str, argv: Sequence[str], fds: Sequence[int]) -> int:
        """Run `command` as `python -c` would, with `fds` under their present numbers. Return the pid."""
        with self._socket:
            socket.send_fds(self._socket, [b"\0"], fds)
            self._socket.sendall(pickle.dumps(_ServerStart(command, argv, fds, dict(os.environ))))
        return self.pid

    def close(self) -> None:
        """Close this process's end of the socket. The standby exits when no process has that open."""
        self._socket.close()

    @staticmethod
    def _wait_for_command(connection: socket.socket) -> NoReturn:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        marker, received_fds, _, _ = socket.recv_fds(connection, 1, _MAX_PASSED_FDS)
        if not marker:
            sys.exit()
        with connection, connection.makefile("rb") as file:
            start: _ServerStart = pickle.load(file)
        # Moved out of the way first, since a received descriptor may have the number that another one needs.
        temporary_fds = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(start.fds) + 1) for fd in received_fds]
        for fd in received_fds:
            os.close(fd)
        for temporary_fd, fd in zip(temporary_fds, start.fds, strict=True):
            os.dup2(temporary_fd, fd)
            os.close(temporary_fd)
        os.environ.clear()
        os.environ.update(start.environment)
        sys.argv[:] = ["-c", *start.argv]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_child=randomness.reseed_generators)
        exec(start.command, {})
        sys.exit()


class _Bootstrap:
    """An item of a child's preparation data. Unpickling it, before the child's target, loads the script."""

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        loaded = LoadedFunction.current
        assert loaded
        value, segment = loaded.value, loaded.value.segment
        pickled_value = pickle.dumps(replace(value, segment=None))
        file = segment and (DupFd(segment.fd), segment.size)
        # A reference would start a runtime in the child when it is unpickled.
        dumped_arrivals = {name: dumps_with_references(item, name) for name, item in loaded.arrivals.items()}
        arrivals = {
            name: pickled for name, (pickled, references) in dumped_arrivals.items() if not references
        }
        return _load_script_in_child, (
            loaded.payload.export_id,
            _dump_imports(),
            pickled_value,
            file,
            arrivals,
        )


def install_process_hooks(loaded: LoadedFunction, is_fork_safe: Callable[[], bool]) -> None:
    """Prepare this process for `multiprocessing`, which the function `loaded` or any later one may use."""
    call_after_import("multiprocessing.spawn", _patch_spawn)
    if not loaded.payload.may_start_processes or _Standby.current or sys.platform != "linux":
        return
    multiprocessing = sys.modules.get("multiprocessing")
    start_method = multiprocessing and multiprocessing.get_start_method(allow_none=True)
    if start_method in (None, "forkserver") and is_fork_safe():
        with suppress(OSError):  # `multiprocessing` then starts a new interpreter.
            _Standby.current = _Standby()


def load_imports_from_file(fd: str) -> None:
    """Repeat the worker's imports in a new fork server of `multiprocessing`, so that its children need not."""
    with open(int(fd), "rb") as file:
        replay_in_child(**pickle.load(file))
    record_import_state()
    os.register_at_fork(after_in_child=randomness.reseed_generators)


def _dump_imports() -> bytes:
    return pickle.dumps({"context": replay.context, "snapshot": replay.snapshot, "imports": replay.imports})


def _load_script_in_child(
    export_id: bytes,
    imports: bytes,
    pickled_value: bytes,
    file: tuple[Any, int] | None,
    arrivals: dict[str, bytes],
) -> None:
    segment = file and Segment(file[0].detach(), file[1])
    loaded = LoadedFunction.current
    if not (loaded and loaded.payload.export_id == export_id):  # A fork of the standby has it already.
        if not replay.imports:
            replay_in_child(**pickle.loads(imports))
        value: Value = replace(pickle.loads(pickled_value), segment=segment)
        loaded = LoadedFunction(value, unpack(value), is_child_process=True)
        call_after_import("multiprocessing.spawn", _patch_spawn)
    loaded.add_arrivals({name: pickle.loads(pickled) for name, pickled in arrivals.items()})


def _patch_spawn(spawn: Any) -> None:
    if type(spawn.get_preparation_data) is not partial:
        spawn.get_preparation_data = partial(_get_preparation_data, spawn.get_preparation_data)
        spawn.util.spawnv_passfds = partial(_start_process, spawn.util.spawnv_passfds)


def _get_preparation_data(get_original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    data = get_original(name)
    if LoadedFunction.current:
        data.pop("init_main_from_name", None)
        data.pop("init_main_from_path", None)
        data["nestune"] = _Bootstrap()
    return data


def _start_process(
    start_original: Callable[..., int], path: Any, arguments: list[Any], fds: Sequence[int]
) -> int:
    """Replaces `spawnv_passfds`, to start the fork server of `multiprocessing` with the worker's modules."""
    index = arguments.index("-c") + 1 if "-c" in arguments else 0
    if not index or _FORK_SERVER_COMMAND not in arguments[index]:
        return start_original(path, _add_search_path(arguments, index), fds)
    command = arguments[index]
    if standby := _Standby.current:
        _Standby.current = None
        with suppress(OSError):  # It has been killed.
            return standby.start_server(command, arguments[index + 1 :], fds)
    with open(create_anonymous_file("nestune-imports"), "r+b") as file:
        file.write(_dump_imports())
        file.seek(0)
        loader = f"from {__name__} import load_imports_from_file as load; load({file.fileno()}); "
        arguments = [*arguments[:index], loader + command, *arguments[index + 1 :]]
        return start_original(path, _add_search_path(arguments, index), [*fds, file.fileno()])


def _add_search_path(arguments: list[Any], command_index: int) -> list[Any]:
    """A child imports this package before `multiprocessing` gives it the parent's `sys.path`."""
    if not command_index:
        return arguments
    command = f"import sys; sys.path[:] = {sys.path!a}; {arguments[command_index]}"
    return [*arguments[:command_index], command, *arguments[command_index + 1 :]]


def _close_standby_after_fork() -> None:
    standby, _Standby.current = _Standby.current, None
    if standby:
        standby.close()


os.register_at_fork(after_in_child=_close_standby_after_fork)
