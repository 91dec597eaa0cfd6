"""Frames on a real socket pair, and the run's clock."""

import os
import socket

import msgspec
import pytest

from runtime.protocol import clock, wire
from runtime.protocol.messages import CLIENT_DECODER, ObjectReady, Reply, SetWaiting, Wake
from runtime.protocol.records import Value, ValueKind, make_failure


def round_trip(messages):
    sender, receiver_socket = socket.socketpair()
    with sender, receiver_socket:
        wire.send(sender, messages)
        receiver = wire.Receiver(receiver_socket, CLIENT_DECODER)
        while not receiver.messages:
            receiver.read()
    return list(receiver.messages)


@pytest.mark.parametrize(
    "message",
    [
        ObjectReady(2**64 - 1, Value(ValueKind.RETURNED, b"small", (1, 2))),
        ObjectReady(1, Value(ValueKind.RETURNED, bytes(1_000_000))),
        ObjectReady(1, make_failure("RayError", "outer", 9, make_failure("RayError", "cause"))),
        ObjectReady(1, make_failure("RayError", os.fsdecode(b"not UTF-8: \xff"))),
        Reply(1, {"memory": 10**30}),
    ],
    ids=["inline", "larger than a packet", "nested", "surrogate", "huge integer"],
)
def test_message_round_trips(message):
    assert round_trip([Wake(), message]) == [Wake(), message]


def test_each_of_many_descriptors_arrives_in_its_own_field(tmp_path):
    messages = []
    for index in range(250):
        (path := tmp_path / str(index)).write_text(str(index))
        file = wire.Descriptor(os.open(path, os.O_RDONLY))
        messages.append(ObjectReady(index, Value(ValueKind.RETURNED, segment=file)))
    contents = [int(os.read(message.value.segment.fd, 10)) for message in round_trip(messages)]
    assert contents == list(range(250))


@pytest.mark.parametrize("message", [SetWaiting(True), ObjectReady("text", None)])
def test_message_of_wrong_direction_or_field_type_is_rejected(message):
    with pytest.raises(msgspec.ValidationError):
        round_trip([message])


def test_clock_excludes_suspension_of_driver_and_of_node(tmp_path, monkeypatch):
    real_time = 100.0
    monkeypatch.setattr(clock, "monotonic", lambda: real_time)
    node_clock, client_clock = clock.PublishedClock(str(tmp_path)), clock.RunClock(str(tmp_path))
    node_clock.tick(is_suspended=False)
    real_time += 0.5
    assert client_clock.get_time() == 100.5
    node_clock.tick(is_suspended=True)
    real_time += 60
    node_clock.tick(is_suspended=False)
    real_time += 0.5
    assert client_clock.get_time() == 101
    real_time += 60  # Without ticks, since the node is suspended too.
    assert client_clock.get_time() == 101.5
    node_clock.tick(is_suspended=False)
    real_time += 0.5
    assert client_clock.get_time() == 102
