"""A remote node's side of `runtime.files`: which replicas exist, and when each is pushed."""

import os
import socket
from collections.abc import Callable
from functools import cache, partial

from runtime.cluster.connector import Callback, StartTransfer
from runtime.cluster.file_sync.replica import Operation, Replica
from runtime.cluster.file_sync.stream import CreateProbe, Stream
from runtime.cluster.file_sync.unowned_replicas import UnownedReplicas
from runtime.cluster.messages import FileRequest
from runtime.protocol.messages import (
    FindLocalPath,
    PullFiles,
    PushFiles,
    RemoveDirectory,
    ReserveFile,
    SyncFiles,
)
from runtime.protocol.replica_paths import REPLICAS_DIRECTORY

_WORKING_DIRECTORIES_ID = 0  # In place of a client id: owns the working directories that this machine lacks.


class ReplicaManager:
    """`announce_replicas` is called once, before the first path into a replica is given out."""

    def __init__(
        self,
        run_directory: str,
        driver_home_directory: str,
        start_transfer: StartTransfer,
        print_notice: Callable[[str], None],
        announce_replicas: Callable[[], None],
    ) -> None:
        self.unowned = UnownedReplicas(run_directory)
        self._directory = os.path.join(run_directory, REPLICAS_DIRECTORY)
        self._driver_home_directory = driver_home_directory
        self._start_transfer = start_transfer
        self._print_notice = print_notice
        self._announce_replicas = cache(announce_replicas)
        self._replicas: dict[int, Replica] = {}  # By client id.
        self._owned_roots: set[str] = set()  # Until each replica has been pushed and deleted.
        self._adopted_replicas: dict[str, Replica] = {}  # The unowned ones, by root.
        self._unpushed_client_ids: set[int] = set()  # These have called `files.local` since their last push.
        self._reported_conflicts: set[str] = set()
        self._is_shared_by_directory: dict[str, bool] = {}

    def get_root(self, client_id: int = _WORKING_DIRECTORIES_ID) -> str:
        """Return the root of the client's replica, which is about to be used."""
        if client_id not in self._replicas:
            self._announce_replicas()
            self.unowned.watch_own_directory()
            self._replicas[client_id] = Replica(f"{self._directory}/{client_id}")
            self._owned_roots.add(self._replicas[client_id].root)
        return self._replicas[client_id].root

    def handle_request(self, request: SyncFiles, send_reply: Callback) -> None:
        """Run one operation of `runtime.files`. `send_reply` receives its result or its exception."""
        replica = self._replicas.get(request.owner_id)
        match request:
            case FindLocalPath(owner_id=owner_id, path=path):
                self._find_local_path(owner_id, path, send_reply)
            case PullFiles(path=path, only=only, skip=skip) if replica:
                self._enqueue_operation(replica, partial(replica.pull, path, only, skip), send_reply)
            case PushFiles(path=path, is_appended=is_appended) if replica:
                self._unpushed_client_ids.discard(request.owner_id)
                self._enqueue_operation(replica, partial(replica.push, path, is_appended), send_reply)
            case ReserveFile(path=path) if replica:
                self._enqueue_operation(replica, partial(replica.reserve, path), send_reply)
            case RemoveDirectory(path=path) if replica:
                self._enqueue_operation(replica, partial(replica.remove, path), send_reply)
            case _:
                send_reply(
                    FileNotFoundError(f"The process that had this replica of {request.path} has ended.")
                )

    def close_replica(self, client_id: int, callback: Callable[[], None]) -> None:
        """Push and delete the replica of a process that has ended, however it has ended."""

        def push_remaining_replicas() -> None:
            self.push_replicas(self.get_unpushed_replicas(client_id), callback)

        def handle_result(root: str, result: object) -> None:
            if not os.path.lexists(root):
                self._owned_roots.remove(root)
            self._report_push_error(result)
            push_remaining_replicas()

        self._unpushed_client_ids.discard(client_id)
        if replica := self._replicas.pop(client_id, None):
            self._enqueue_operation(replica, replica.push_and_delete, partial(handle_result, replica.root))
        else:
            push_remaining_replicas()

    def get_unpushed_replicas(self, client_id: int | None) -> list[Replica]:
        """Return what must be pushed before a result is sent, since an idle machine may be retired at any time.

        `client_id` is the process whose task has ended, or None after an actor call.
        """
        for root in self.unowned.find_roots(self._owned_roots):
            # Two nodes on one host may both find it, and one's cleanup must not count as a deletion.
            self._adopted_replicas.setdefault(root, Replica(root, pushes_deletions=False))
        candidates = list(self._adopted_replicas.values())
        if client_id is not None and _WORKING_DIRECTORIES_ID in self._replicas:
            candidates.append(self._replicas[_WORKING_DIRECTORIES_ID])
        replicas = [replica for replica in candidates if replica.has_changed_files()]
        if client_id in self._unpushed_client_ids:
            self._unpushed_client_ids.remove(client_id)
            replicas.append(self._replicas[client_id])
        return replicas

    def push_replicas(self, replicas: list[Replica], callback: Callable[[], None]) -> None:
        """Push each replica completely, and then call `callback`. Errors are printed."""
        remaining_replicas = set(replicas)

        def handle_result(replica: Replica, result: object) -> None:
            self._report_push_error(result)
            remaining_replicas.remove(replica)
            if not remaining_replicas:
                callback()

        for replica in replicas:
            self._enqueue_operation(
                replica, partial(replica.push, "/", False), partial(handle_result, replica)
            )
        if not replicas:
            callback()

    def _report_push_error(self, result: object) -> None:
        if isinstance(result, Exception):
            self._print_notice(f"Files written on {os.uname().nodename} did not reach the driver: {result}")

    def _find_local_path(self, client_id: int, directory: str, send_reply: Callback) -> None:
        if directory.startswith("~"):
            directory = os.path.normpath(self._driver_home_directory + directory[1:])

        def send_path(is_shared: bool | Exception) -> None:
            if isinstance(is_shared, Exception):
                send_reply(is_shared)
                return
            self._is_shared_by_directory[directory] = is_shared
            if not is_shared:
                self._unpushed_client_ids.add(client_id)
            send_reply(directory if is_shared else self.get_root(client_id) + directory)

        if directory in self._is_shared_by_directory:
            send_path(self._is_shared_by_directory[directory])
        else:
            self._start_transfer(None, FileRequest(), partial(_is_directory_shared, directory), send_path)

    def _enqueue_operation(self, replica: Replica, operation: Operation, callback: Callback) -> None:
        replica.operations.append((operation, callback))
        if len(replica.operations) == 1:
            self._start_next_operation(replica)

    def _start_next_operation(self, replica: Replica) -> None:
        operation, callback = replica.operations[0]

        def handle_result(result: object) -> None:
            replica.operations.popleft()
            self._report_conflicts(replica)
            if replica.operations:
                self._start_next_operation(replica)
            callback(result)

        self._start_transfer(None, FileRequest(), lambda sock: operation(Stream(sock)), handle_result)

    def _report_conflicts(self, replica: Replica) -> None:
        if paths := sorted(replica.backup_paths.keys() - self._reported_conflicts):
            others = f" The same applies to {len(paths) - 1} more." if paths[1:] else ""
            self._print_notice(
                f"{paths[0]} was written on {os.uname().nodename}, in a replica that lacked the content of the "
                f"driver's file. That is kept as {replica.backup_paths[paths[0]]}.{others} Give each trial or "
                "task files of its own, or use a directory that the machines share."
            )
            self._reported_conflicts.update(paths)
        replica.backup_paths.clear()


def _is_directory_shared(directory: str, sock: socket.socket) -> bool:
    stream = Stream(sock)
    stream.send(CreateProbe(directory))
    is_shared = os.path.exists(stream.receive())
    stream.send(None)
    stream.receive()
    return is_shared
