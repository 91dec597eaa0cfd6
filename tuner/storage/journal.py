"""The journal: one JSON line for each record, appended by one writer and read by any process."""

import errno
import fcntl
import os
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from runtime import files
from tuner.core import records as r
from tuner.core.records import Record
from tuner.errors import TuneError
from tuner.storage.encoding import from_json, may_exceed_depth, to_json
from tuner.storage.files import CREATE_FLAGS, make_directory, open_inside, sync_descriptor, write_all

JOURNAL_FILE = "journal.jsonl"

_PUSH_INTERVAL_S = 1.0
_LOCK_TIMEOUT_S = 0.5  # A reader holds the lock for an instant, to find out whether there is a writer.
_COPY_CHUNK_BYTES = 2**20
_FORMAT1_PYTHON_VERSION = "3.11"  # Assumed where no record names the version.

_decode_fast = msgspec.json.Decoder(Record).decode
_open_writers: weakref.WeakSet[JournalWriter] = weakref.WeakSet()


def has_journal(directory: str) -> bool:
    """Return whether `directory` holds an experiment."""
    return os.path.isfile(f"{directory}/{JOURNAL_FILE}")


class JournalWriter:
    """Appends records and holds the experiment's lock, which the kernel releases however the process dies.

    With `new`, raises FileExistsError if the directory already has a journal.
    """

    def __init__(self, directory: str, *, new: bool) -> None:
        self.directory = directory
        self.has_failed = False
        self._path = f"{directory}/{JOURNAL_FILE}"
        self._next_push_time = 0.0 if files.is_copy(directory) else None
        self._descriptor = self._open_locked(os.O_EXCL if new else 0)
        _open_writers.add(self)

    def _open_locked(self, flags: int) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | CREATE_FLAGS | flags, 0o666)
        try:
            deadline = time.monotonic() + _LOCK_TIMEOUT_S
            while _try_lock(descriptor, fcntl.LOCK_EX) is False:
                if time.monotonic() > deadline:
                    raise create_still_running_error(self.directory)
                time.sleep(0.02)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def recover(self) -> Iterator[Record]:
        """Yield the stored records, then remove an incomplete last line so that appending can continue."""
        reader = JournalReader(self.directory)
        yield from reader
        os.ftruncate(self._descriptor, reader.offset)
        if reader.offset and os.pread(self._descriptor, 1, reader.offset - 1) != b"\n":
            write_all(self._descriptor, b"\n")
        files.push(reader.path)

    def append(self, records: Sequence[Record]) -> None:
        """Append `records`. After a failure this does nothing: records after a gap would be unreadable."""
        if self.has_failed:
            return
        try:
            data = b"".join(map(_encode_record, records))
            self._restore_if_deleted()
            write_all(self._descriptor, data)
            if r.Deleted in map(type, records):
                # Otherwise a power cut could leave a journal that lists only the deleted checkpoint.
                sync_descriptor(self._descriptor)
            if self._next_push_time is not None:
                self._push_replica(records, self._next_push_time)
        except TuneError:
            self.has_failed = True
            raise
        except OSError as error:
            self.has_failed = True
            raise TuneError(
                f"Cannot write the journal in {self.directory}: {error.strerror}. "
                "Its earlier records are intact: free some space, and resume the experiment."
            ) from error

    def append_after_recovery(self, records: Sequence[Record]) -> None:
        """Append `records` outside a fit, to a journal whose last line may be incomplete."""
        for _ in self.recover():
            pass
        self.append(records)

    def _restore_if_deleted(self) -> None:
        """Copy the open journal back to its path, since records appended to a deleted file would be lost."""
        if os.access(self._path, os.F_OK):
            if os.fstat(self._descriptor).st_nlink:
                return
            raise TuneError(
                f"{self._path} was replaced by another file while this fit was running, so the fit has "
                "stopped. Do not edit or replace the journal of a running experiment."
            )
        make_directory(self.directory)
        descriptor, offset = self._open_locked(os.O_EXCL), 0
        try:
            while chunk := os.pread(self._descriptor, _COPY_CHUNK_BYTES, offset):
                write_all(descriptor, chunk)
                offset += len(chunk)
            os.dup2(descriptor, self._descriptor, inheritable=False)
        finally:
            os.close(descriptor)
        warnings.warn(
            f"The journal {self._path} was deleted or moved while its fit was running, and has been written "
            "again. Checkpoints and trial files that were deleted with it are lost.",
            stacklevel=1,
        )

    def _push_replica(self, records: Sequence[Record], due_time: float) -> None:
        """Copy the journal to the driver's machine. Reports may lag, since trial directories hold them too."""
        if time.monotonic() >= due_time or any(type(record) is not r.Reported for record in records):
            files.push(self._path, appended=True)
            self._next_push_time = time.monotonic() + _PUSH_INTERVAL_S

    def close(self) -> None:
        """Release the lock and close the file."""
        _open_writers.discard(self)
        # Unlocked explicitly, because a child that native code forked runs no fork handler and shares the lock.
        _try_lock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


def _detach_writers() -> None:
    """Run in a forked child, which would otherwise keep the lock after the driver is killed."""
    for writer in _open_writers:
        with open(os.devnull, "rb") as null_file:
            os.dup2(null_file.fileno(), writer._descriptor, inheritable=False)
        writer.has_failed = True
    _open_writers.clear()


os.register_at_fork(after_in_child=_detach_writers)


def _encode_record(record: Record) -> bytes:
    """Return the record's line. Raises TuneError for one that would make the journal unreadable."""
    try:
        line = to_json(record, getattr(record, "metrics", None)) + b"\n"
        if type(record) is not r.Reported or may_exceed_depth(line):  # `report` has checked the others.
            _decode_record(line)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise TuneError(
            f"Cannot store a {type(record).__name__} record in the journal: {error}. "
            "Use a smaller or plainer value."
        ) from error
    return line


def _decode_record(line: bytes) -> Record:
    if not may_exceed_depth(line):
        try:
            record: Record = _decode_fast(line)
            return record
        except msgspec.DecodeError:  # msgspec rejects NaN and Infinity.
            pass
    return msgspec.convert(from_json(line), Record)  # type: ignore[no-any-return]


class JournalReader:
    """Each iteration yields the complete records appended since the last one, so it can follow a running fit."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.path = f"{directory}/{JOURNAL_FILE}"
        self.offset = 0
        self._has_header = False
        self._trial_ids: set[str] = set()
        self._removed_ids: set[str] = set()
        self._checkpoints: set[tuple[str, str]] = set()

    def __iter__(self) -> Iterator[Record]:
        with open_inside(self.directory, self.path) as file:
            file.seek(self.offset)
            for line in file:
                try:
                    record = _decode_record(line) if self._has_header else self._decode_header(line)
                    self._check_record(record)
                except (ValueError, msgspec.MsgspecError) as error:
                    if line.isspace():
                        self.offset += len(line)
                        continue
                    # Lines that end in CR alone look like one incomplete line, which a resume would remove.
                    if line.endswith(b"\n") or b"\r" in line[:-1]:
                        file.seek(0)
                        line_number = file.read(self.offset).count(b"\n") + 1
                        raise TuneError(
                            f"Line {line_number} of {self.path} is damaged: {error}. "
                            "To open the records before it, truncate a copy of the file at that line."
                        ) from None
                    return  # The last line was interrupted, or is being written.
                self.offset += len(line)
                yield record

    def _decode_header(self, line: bytes) -> Record:
        header = from_json(line)
        self._check_format(header.get("format") if isinstance(header, dict) else None)
        if type(record := _decode_record(line)) is not r.Created:
            raise ValueError("the first record must be `created`")
        return record

    def _check_record(self, record: Any) -> None:
        """Check that the trials and checkpoints that `record` names exist, so that applying it cannot fail."""
        record_type, trial_id = type(record), getattr(record, "trial", None)
        if trial_id is None:
            if record_type is r.FitStarted:
                self._check_format(record.format)
            elif record_type is r.Created:
                if self._has_header:
                    raise ValueError("only the first record may be `created`")
                self._has_header = True
        elif record_type is r.Added:
            if trial_id in self._trial_ids:
                raise ValueError(f"trial {trial_id!r} was already added")
            self._trial_ids.add(trial_id)
        elif trial_id not in self._trial_ids:
            raise ValueError(f"no earlier line adds trial {trial_id!r}")
        elif record_type is r.Reported or record_type is r.Saved:
            if record.checkpoint:
                self._checkpoints.add((trial_id, record.checkpoint.directory))
        elif record_type is r.Deleted or record_type is r.Cloned:
            owner_id = trial_id if record_type is r.Deleted else record.source
            if owner_id in self._removed_ids or (owner_id, record.directory) not in self._checkpoints:
                raise ValueError(f"trial {owner_id!r} has no checkpoint {record.directory!r} at that point")
            if record_type is r.Deleted:
                self._checkpoints.remove((owner_id, record.directory))
        elif record_type is r.Removed:
            self._removed_ids.add(trial_id)

    def _check_format(self, version: object) -> None:
        if isinstance(version, int) and version > r.FORMAT_VERSION:
            raise TuneError(
                f"{self.path} has format {version}, and this version of nestune reads formats up to "
                f"{r.FORMAT_VERSION}. Upgrade nestune."
            )


def reread_records(directory: str) -> Iterator[Record]:
    """Yield the records of a locked journal that `JournalWriter.recover` has checked, without the checks."""
    with open_inside(directory, f"{directory}/{JOURNAL_FILE}") as file:
        for line in file:
            try:
                yield _decode_fast(line)
            except msgspec.DecodeError:
                if not line.isspace():
                    yield _decode_record(line)


def read_header(directory: str) -> r.Created | None:
    """Return the journal's first record, or None if it has none yet."""
    first_record = next(iter(JournalReader(directory)), None)
    return first_record if isinstance(first_record, r.Created) else None


def read_last_fit(directory: str) -> r.FitStarted | None:
    """Return the record with which the experiment's latest fit began."""
    fits = [record for record in JournalReader(directory) if isinstance(record, r.FitStarted)]
    return fits[-1] if fits else None


def get_format1_python_version(records: Iterable[Record]) -> str:
    """Return the version of Python that wrote the experiment's pickles that have no version trailer.

    If the fits of format 1 ran under several, the result names them all and equals no single version.
    """
    versions = {
        ".".join(record.versions.get("python", _FORMAT1_PYTHON_VERSION).split(".")[:2])
        for record in records
        if isinstance(record, r.FitStarted) and record.format == 1
    }
    return " and ".join(sorted(versions)) or _FORMAT1_PYTHON_VERSION


def create_still_running_error(directory: str) -> TuneError:
    """Return the error for an experiment that another process is writing."""
    writer = f"process {fit.pid} on {fit.host}" if (fit := read_last_fit(directory)) else "another process"
    return TuneError(
        f"The experiment {directory} is still being run by {writer}. Wait for it or stop it, "
        "or give this run another name. To read its results so far, use tune.load()."
    )


def has_live_writer(directory: str) -> bool | None:
    """Return whether a process holds the journal's lock, or None on a file system without locks."""
    descriptor = os.open(f"{directory}/{JOURNAL_FILE}", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return None if (is_acquired := _try_lock(descriptor, fcntl.LOCK_SH)) is None else not is_acquired
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, operation: int) -> bool | None:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks, and experiments must still run there.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return None
    return True
