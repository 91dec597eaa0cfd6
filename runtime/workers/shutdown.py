"""A worker exits as an interpreter would, without the third of a second that it takes to unload torch."""

import _io
import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from types import FunctionType
from typing import NoReturn

from runtime.script_state.code_inspection import is_user_code
from runtime.script_state.libraries import get_module_file, is_library_path

_COMPRESSED_FILE_CLASSES = ("GzipFile", "BZ2File", "LZMAFile", "ZstdFile")
_fflush = ctypes.CDLL(None).fflush


def exit_process(
    code: int,
    last_inherited_module: str,
    finalize: bool,
    thread_timeout: float | None,
    drop_functions: Callable[[], None],
) -> NoReturn:
    """Join threads for at most `thread_timeout`, run exit hooks and finalizers, flush files, and exit.

    `drop_functions` releases the script's globals, which threads and exit hooks may still use.
    Without `finalize`, only flush: an evicted actor's state lives on in another process.
    """
    try:
        if finalize:
            _join_threads(thread_timeout)
            atexit._run_exitfuncs()
            _flush_files()  # The collector may close a file before the buffer on top of it.
            drop_functions()
            for name in list(takewhile(last_inherited_module.__ne__, reversed(sys.modules))):
                if (path := get_module_file(sys.modules[name])) and not is_library_path(path):
                    del sys.modules[name]
            # A full collection would copy a hundred of the fork server's pages.
            gc.collect(2 if gc.get_objects(2) else 1)
        _flush_files(finalize)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def flush_output() -> None:
    """Flush Python's and C's standard streams."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this runs after every task)
            stream.flush()
        except Exception:
            pass
    _fflush(None)


def _join_threads(timeout: float | None) -> None:
    join_all = threading._shutdown  # type: ignore[attr-defined]
    if not timeout or threading.active_count() == 1:
        join_all()
        return
    # Python passes the exception of an interrupted join to this hook, instead of raising it.
    previous_hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    with suppress(KeyboardInterrupt):
        join_all()
        signal.setitimer(signal.ITIMER_REAL, 0)
    sys.unraisablehook = previous_hook
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            print(
                f"nestune: The thread {thread.name!r} was killed, since it was still running {timeout:g} s after "
                "its worker began to exit. Join it before the task or actor ends, or make it a daemon.",
                file=sys.stderr,
            )


def _flush_files(finalize: bool = False) -> None:
    """The fork server's objects are frozen, so this sees only those that the worker has created.

    With `finalize`, it also finalizes those that a preloaded module keeps alive: an archive needs its trailer.
    """
    objects = gc.get_objects()
    classes = set(map(type, objects))
    file_types = {cls for cls in classes if issubclass(cls, _io._IOBase)}
    if finalize and (ranks := {cls: rank for cls in classes if (rank := _get_finalizer_rank(cls))}):
        for value in sorted(
            (value for value in objects if type(value) in ranks), key=lambda value: ranks[type(value)]
        ):
            with suppress(Exception):
                value.__del__()
    if file_types:
        for file in [candidate for candidate in objects if type(candidate) in file_types]:
            with suppress(Exception):
                file.flush()
    flush_output()


def _get_finalizer_rank(cls: type) -> int:
    """Return the order in which instances are finalized, writers before what they write to; 0 for never."""
    if issubclass(cls, _io._IOBase):
        if issubclass(cls, _io.TextIOWrapper):
            return 2
        return 3 if cls.__name__ in _COMPRESSED_FILE_CLASSES else 0
    finalizer = getattr(cls, "__del__", None)
    if type(finalizer) is not FunctionType:
        return 0
    return 4 if finalizer.__module__ == "zipfile" else int(is_user_code(finalizer.__code__))
