"""Starts a program, reads its output and terminates it."""

import os
import select
import shutil
import subprocess
from collections.abc import Iterator

from tuner.integration.command.metric_parser import CommandError

_MAX_LINE_BYTES = 2**20  # Longer output without a line end is split.
_POLL_INTERVAL_MS = 200
_TERMINATE_TIMEOUT_S = 2


def start_process(
    arguments: list[str], variables: dict[str, str], working_directory: str
) -> subprocess.Popen[bytes]:
    """Start the program with `variables` added to its environment, and stderr merged into stdout."""
    try:
        return subprocess.Popen(
            arguments,
            cwd=working_directory,
            # Python buffers output to a pipe, which would arrive too late for early stopping.
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PWD": working_directory, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        cause = _diagnose_interpreter_line(arguments[0], working_directory, error) or error.strerror
        raise CommandError(f"{arguments[0]!r} can't be started: {cause}.") from None
    except ValueError as error:  # A null byte, or text outside the file system encoding.
        raise CommandError(
            f"No program can receive {[*arguments, *variables.values()]!r}: {error}."
        ) from None


def _diagnose_interpreter_line(program: str, working_directory: str, error: OSError) -> str | None:
    """Return what is wrong with a script's first line, which exec reports as a missing or invalid file."""
    path = shutil.which(os.path.join(working_directory, program) if "/" in program else program)
    if path is None or isinstance(error, PermissionError):
        return None
    with open(path, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"\xef\xbb\xbf#!"):
        return "a byte order mark precedes its #! line. Save it as UTF-8 without one"
    if not first_line.startswith(b"#!"):
        return (
            None if b"\0" in first_line else "its first line names no interpreter. Add one, such as #!/bin/sh"
        )
    if first_line.endswith(b"\r\n"):
        return "it has CRLF line endings, so its #! line names no interpreter. Save it with LF line endings"
    return f"the interpreter of its line {os.fsdecode(first_line.strip())!r} does not exist"


def read_lines(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield output lines until the process exits, even if a daemon that it started holds the pipe open."""
    assert process.stdout
    poller, partial_line = select.poll(), b""
    poller.register(process.stdout, select.POLLIN)
    while True:
        has_exited = process.poll() is not None
        if not poller.poll(0 if has_exited else _POLL_INTERVAL_MS):
            if has_exited:
                break
            continue
        chunk = os.read(process.stdout.fileno(), _MAX_LINE_BYTES)
        *lines, partial_line = (partial_line + chunk).splitlines(keepends=True) or [b""]
        if partial_line.endswith(b"\n") or len(partial_line) >= _MAX_LINE_BYTES:
            lines, partial_line = [*lines, partial_line], b""
        yield from lines
        if has_exited or not chunk:  # One read returns all that the pipe can hold.
            break
    if partial_line:
        yield partial_line


def terminate_process(process: subprocess.Popen[bytes]) -> None:
    """Terminate the program if it still runs. The runtime kills its descendants."""
    with process:
        process.terminate()
        try:
            process.wait(_TERMINATE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
