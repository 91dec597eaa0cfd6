"""Frames of msgpack messages on a Unix stream socket, with file descriptors passed beside them."""

import os
import pickle
import socket
import struct
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Union

from msgspec import Struct, msgpack

from runtime.system import create_anonymous_file, make_send_atomic, send_fds

_HEADER = struct.Struct("<Q")  # The length of the frame's body.
_FILES_PER_SEND = 200  # Linux refuses more than 253, macOS more than 254.
_CLOEXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_RECVMSG_ARGUMENTS = ([1 << 16], [socket.CMSG_SPACE(4 * _FILES_PER_SEND)], [_CLOEXEC])
# A Unix socket accepts this much completely or not at all, so Ctrl-C cannot leave half a frame.
_ATOMIC_SIZE = 30_000
_TRUNCATED = int(socket.MSG_CTRUNC)  # Testing the enum costs a microsecond.
_PICKLE_PREFIX = pickle.PROTO[0]  # No msgpack array starts with this byte.
_PICKLE_CODE, _DESCRIPTOR_CODE = 0, 1  # Of msgpack's extension types.
_BODY_IN_FILE = msgpack.encode(None)
_current_frame = threading.local()  # The files of the frame that this thread is encoding or decoding.


class Message(Struct, array_like=True, tag=True, gc=False):
    """The base of all messages, each of which is encoded as its class name followed by its fields.

    A field that is neither msgpack data nor a `Descriptor`, such as an exception, is pickled.
    """


type Decoder = Callable[[Any], list[Any]]
type Encoder = Callable[[list[Any]], list[Packet]]


class Descriptor:
    """An open file that can be a field of a message. It closes with its last reference."""

    fd = -1

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def check_arrived(self) -> None:
        """Raise FileInTransit if another machine is still sending the file."""

    def duplicate(self) -> int:
        """Return a new descriptor for the file, which the caller must close."""
        return os.dup(self.fd)

    def close(self, _close: Any = os.close) -> None:  # Bound early: `os` may be cleared at interpreter exit.
        """Close the file, if it is open."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            _close(fd)

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        return attach(self, Descriptor)


class FileInTransit(Exception):
    """The file is still in transit. The connections in `waiting` are flushed when it arrives."""

    def __init__(self, waiting: set[Any]) -> None:
        self.waiting = waiting


class Packet(Struct, gc=False):
    """The data and the files of one `sendmsg` call."""

    data: bytes | memoryview
    files: Sequence[Descriptor] = ()


def attach(file: Descriptor, file_type: type[Descriptor], *args: object) -> tuple[Any, ...]:
    """Return a pickle reduction that sends `file` with the frame, to be rebuilt as `file_type(fd, *args)`."""
    _current_frame.files.append(file)
    return _create_placeholder, (file_type, *args)


def _create_placeholder(file_type: type[Descriptor], *args: object) -> Descriptor:
    """The receiver initializes it with its descriptor once the whole frame is decoded."""
    file = file_type.__new__(file_type)
    _current_frame.placeholders.append((file, args))
    return file


def _encode_extension(value: object) -> msgpack.Ext:
    if type(value) is Descriptor:  # Unpickling these would be a fifth of a fork server's work.
        _current_frame.files.append(value)
        return msgpack.Ext(_DESCRIPTOR_CODE, b"")
    return msgpack.Ext(_PICKLE_CODE, pickle.dumps(value, 5))


def _decode_extension(code: int, data: memoryview) -> Any:
    return _create_placeholder(Descriptor) if code == _DESCRIPTOR_CODE else pickle.loads(data)


_encode_msgpack = msgpack.Encoder(enc_hook=_encode_extension).encode


def make_union(*bases: type[Message]) -> Any:
    """Return the union of `bases` and their subclasses, since msgspec decodes only the classes that it is given."""
    message_types = list(bases)
    for message_type in message_types:
        message_types += message_type.__subclasses__()
    return Union[*message_types]


def make_decoder(*bases: type[Message]) -> Decoder:
    """Return a function that decodes and validates a frame of instances of `bases` and their subclasses."""
    frame_type: Any = list[make_union(*bases)]  # type: ignore[misc]
    decode = msgpack.Decoder(frame_type, ext_hook=_decode_extension).decode
    return lambda body: pickle.loads(body) if body[0] == _PICKLE_PREFIX else decode(body)


def encode(messages: list[Any], atomic: bool = False) -> list[Packet]:
    """Encode one frame. With `atomic`, no packet is larger than what a socket accepts in one call."""
    files: list[Descriptor] = []
    _current_frame.files = files
    try:
        body = _encode_msgpack(messages)
    except UnicodeEncodeError, OverflowError:
        # msgpack has no form for the surrogates of a file name that is not UTF-8, or for a huge integer.
        files.clear()
        body = pickle.dumps(messages, 5)
    _current_frame.files = None
    if not files and len(body) <= _ATOMIC_SIZE:
        return [Packet(_HEADER.pack(len(body)) + body)]
    if atomic and len(body) > _ATOMIC_SIZE:
        # The body goes in a file, which precedes the files that it refers to.
        files.insert(0, Descriptor(create_anonymous_file("nestune-frame")))
        with open(files[0].fd, "wb", closefd=False) as stream:
            stream.write(body)
        body = _BODY_IN_FILE
    packets: list[Packet] = []
    while len(files) > _FILES_PER_SEND:
        packets.append(Packet(_HEADER.pack(0), files[:_FILES_PER_SEND]))
        del files[:_FILES_PER_SEND]
    packets.append(Packet(_HEADER.pack(len(body)) + body, files))
    return packets


def build_frame(body: bytes) -> list[Packet]:
    """Return the frame for a body that the caller has encoded, with no files."""
    return [Packet(_HEADER.pack(len(body)) + body)]


def transmit(sock: socket.socket, packet: Packet) -> int:
    """Send the packet's files and as much of its data as the socket accepts. Return the byte count."""
    if not packet.files:
        return sock.send(packet.data)
    # A spilled object, or one from another machine, has no descriptor of its own.
    open_files = [file if file.fd >= 0 else Descriptor(file.duplicate()) for file in packet.files]
    return send_fds(sock, packet.data, array("i", [file.fd for file in open_files]))


_transmit_atomically = make_send_atomic(transmit)


def send(sock: socket.socket, messages: list[Any]) -> None:
    """Send one frame on a blocking socket."""
    for packet in encode(messages, atomic=True):
        _transmit_atomically(sock, packet)


def receive_first_message(sock: socket.socket, decode: Decoder) -> Any:
    """Read one message from a blocking socket whose peer then waits for a reply."""
    receiver = Receiver(sock, decode)
    while not receiver.messages:
        receiver.read()
    return receiver.messages[0]


class Receiver:
    """Decodes what arrives on a socket into `messages`."""

    def __init__(self, sock: socket.socket, decode: Decoder = pickle.loads) -> None:
        self.messages: deque[Any] = deque()
        self._sock = sock
        self._decode = decode
        self._chunks: list[Any] = []  # Results of `recvmsg` that are not yet in `_buffer`.
        self._buffer = bytearray()
        self._fds: list[int] = []
        self._frame_count = 0

    def read(self) -> None:
        """Read once. Raises EOFError if the peer has disconnected."""
        try:
            # One C call reads and stores, so that KeyboardInterrupt cannot fall in between and lose data.
            self._chunks.extend(map(self._sock.recvmsg, *_RECVMSG_ARGUMENTS, strict=False))
        except ConnectionResetError:
            raise EOFError from None
        self.decode_chunks()

    def decode_chunks(self) -> None:
        """Decode what has been read. Call it again if KeyboardInterrupt has interrupted `read`."""
        buffer, chunks = self._buffer, self._chunks
        while chunks:
            data, controls, flags, _ = chunk = chunks[0]
            if not data:
                raise EOFError
            if flags & _TRUNCATED:
                raise OSError("This process has too many open files to receive an object. Raise `ulimit -n`.")
            if controls or buffer or self._fds or data[:8] != _HEADER.pack(max(0, len(data) - 8)):
                self._fds += _parse_descriptors(controls[0][2]) if controls else ()
                buffer += data
                del chunks[0]
                continue
            # Nearly every read is one whole frame with no files.
            messages = self._decode(data[8:])
            if chunks and chunks[0] is chunk:  # Otherwise a signal handler or finalizer has decoded it.
                self.messages += messages
                del chunks[0]
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + _HEADER.unpack_from(buffer)[0]):
            self._decode_frame(end)

    def _decode_frame(self, end: int) -> None:
        """Changes nothing until the frame is decoded, so that it can be repeated after KeyboardInterrupt."""
        placeholders: list[tuple[Descriptor, tuple[Any, ...]]] = []
        _current_frame.placeholders, frame_count = placeholders, self._frame_count
        body: bytes | bytearray = self._buffer[8:end]
        if is_in_file := body == _BODY_IN_FILE:
            with open(self._fds[0], "rb", closefd=False) as stream:
                stream.seek(0)
                body = stream.read()
        messages = self._decode(body) if body else ()
        _current_frame.placeholders = None
        file_count = is_in_file + len(placeholders)
        if frame_count != self._frame_count:  # A signal handler or finalizer has decoded it meanwhile.
            return
        self._frame_count += 1
        fds, self._fds = self._fds[:file_count], self._fds[file_count:]
        self.messages += messages
        del self._buffer[:end]
        if is_in_file:
            os.close(fds.pop(0))
        for (file, args), fd in zip(placeholders, fds, strict=True):
            type(file).__init__(file, fd, *args)

    def drop_files(self) -> None:
        """Close the files of an incomplete frame."""
        while self._fds:
            os.close(self._fds.pop())

    def close(self) -> None:
        """Close the socket and the files of an incomplete frame."""
        self.drop_files()
        self._sock.close()


def _parse_descriptors(control: bytes) -> array[int]:
    fds = array("i", control)
    for fd in () if _CLOEXEC else fds:
        os.set_inheritable(fd, False)
    return fds
