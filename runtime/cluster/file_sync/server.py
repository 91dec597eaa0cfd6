"""The driver's machine's side of `runtime.files`. Each request runs in a thread of the driver's node."""

import glob
import os
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runtime.cluster.file_sync import tree
from runtime.cluster.file_sync.receiver import TreeReceiver
from runtime.cluster.file_sync.stream import (
    CreateProbe,
    Pull,
    Push,
    PushResult,
    Remove,
    Reserve,
    Stamp,
    Stream,
)


def serve_file_request(sock: socket.socket) -> None:
    """Receive one request, and send its result or its OSError."""
    stream = Stream(sock)
    request = stream.receive()
    try:
        result = _HANDLERS[type(request)](stream, request)
    except OSError as error:
        result = error
    stream.send(result)


def _create_probe(stream: Stream, request: CreateProbe) -> None:
    """Only a machine that shares the directory can see a file that has just been created there."""
    directory = request.directory
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    probe_path = tree.make_temporary_path(directory)
    with suppress(OSError):  # A read-only directory counts as not shared, which is always safe.
        _create_empty_file(probe_path)
    try:
        stream.send(probe_path)
        stream.receive()
    finally:
        tree.delete_paths("", [probe_path])


def _create_empty_file(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def _receive_push(stream: Stream, push: Push) -> PushResult:
    tree.delete_paths("", push.deleted_paths)
    receiver = TreeReceiver("", push.path, push.expected_stamps)
    receiver.receive_entries(stream)
    removed_directories = [
        directory for directory in push.known_directories if not os.path.lexists(directory)
    ]
    return PushResult(receiver.written, receiver.errors, receiver.backup_paths, removed_directories)


def _answer_pull(stream: Stream, pull: Pull) -> list[str]:
    stamps: dict[str, Stamp] = {}
    for name in glob.glob(pull.only, root_dir=pull.path) if pull.only else [""]:
        stamps |= tree.scan_tree("", os.path.normpath(os.path.join(pull.path, name)), pull.skip)
    changed_stamps = {
        path: stamp for path, stamp in stamps.items() if (path, stamp) not in pull.known_stamps.items()
    }
    tree.send_entries(stream, "", changed_stamps)
    return [path for path in pull.known_stamps.keys() - stamps.keys() if not os.path.lexists(path)]


_HANDLERS: dict[type, Callable[[Stream, Any], object]] = {
    CreateProbe: _create_probe,
    Reserve: lambda _, request: _create_empty_file(request.path),
    Remove: lambda _, request: shutil.rmtree(request.directory, ignore_errors=True),
    Push: _receive_push,
    Pull: _answer_pull,
}
