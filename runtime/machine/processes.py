"""Facts about other processes."""

import os

from runtime import system

_MAX_COMMAND_LENGTH = 60


def list_ancestors(pid: int) -> list[int]:
    """Return the pids of the process's parent, grandparent and so on. An exited process has none."""
    ancestors: list[int] = []
    while (parent_pid := system.get_parent_pid(pid)) and parent_pid not in ancestors:
        ancestors.append(pid := parent_pid)
    return ancestors


def describe_process(pid: int) -> str:
    """Return the process's pid, command line and user, for a message."""
    import psutil

    try:
        process = psutil.Process(pid)
        program, *arguments = process.cmdline() or [process.name()]
        command, user = " ".join([os.path.basename(program), *arguments]), process.username()
    except psutil.Error:
        return f"pid {pid}"
    if len(command) > _MAX_COMMAND_LENGTH:
        command = command[: _MAX_COMMAND_LENGTH - 3] + "..."
    return escape_unprintable(f"pid {pid} ({command}) of user {user}")  # Another user chose the command.


def escape_unprintable(text: str) -> str:
    """Replace each control character with "?", so that `text` cannot control a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
