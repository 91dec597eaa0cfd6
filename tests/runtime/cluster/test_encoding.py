"""What one node sends another, without a cluster."""

import pickle

import pytest

from runtime.cluster import messages
from runtime.cluster.environment import localize_program, make_portable
from runtime.cluster.object_transfer import make_encoder
from runtime.objects.segments import Segment
from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.messages import PutObject, Wake
from runtime.protocol.program import Program, ScriptContext
from runtime.protocol.records import CallSite, Value, ValueKind, make_failure
from runtime.scheduler import events

HEADER_BYTES = 8


def test_events_without_segments_keep_their_types_in_msgpack():
    frame = [
        events.ClientMessage(1 << 48, Wake()),
        events.AttemptCrashed(1, make_failure("WorkerCrashedError", "crashed", signal=9)),
        events.GpusChanged(1, [GpuStatus("0", 1 << 34)]),
        events.MemoryMeasured(1, 100, {1: 50}),
        events.NoticeRequested(("slow import", "f"), "text"),
        messages.ReleaseObjects([messages.ObjectKey(1, 2)]),
        messages.RequestReverseConnection(1, messages.ObjectRequest(messages.ObjectKey(0, 1))),
    ]
    [packet] = make_encoder({})(frame)
    body = packet.data[HEADER_BYTES:]
    assert not body.startswith(pickle.PROTO)
    assert messages.DRIVER_NODE_DECODER(body) == frame


@pytest.mark.parametrize("filename", ["script.py", "not-utf8-\udcff.py"])
def test_segment_is_reduced_once_per_frame(filename):
    reduced_segments, segment = [], Segment(-1, 10)
    encode = make_encoder({Segment: lambda segment: reduced_segments.append(segment) or (str, ("key",))})
    put = PutObject(1, Value(ValueKind.RETURNED, segment=segment), CallSite(filename, 1))
    [packet] = encode([events.ClientMessage(1, put)])
    [event] = messages.DRIVER_NODE_DECODER(packet.data[HEADER_BYTES:])
    assert reduced_segments == [segment]
    assert (event.message.value.segment, event.message.site.filename) == ("key", filename)


def test_program_carries_only_its_changes_to_the_environment():
    baseline = {"CHANGED": "old", "REMOVED": "old", "SECRET": "driver's"}
    variables = (("ADDED", "new"), ("CHANGED", "new"), ("PATH", "driver's"), ("SECRET", "driver's"))
    portable = make_portable(Program("f", ScriptContext(environment=variables)), baseline)
    assert make_portable(portable, {"OWN": "other"}) == portable
    machine_variables = {"CHANGED": "own", "OWN": "own", "PATH": "own", "REMOVED": "own"}
    program = localize_program(portable, machine_variables, get_replica_root=None)
    assert dict(program.context.environment) == {
        "ADDED": "new",
        "CHANGED": "new",
        "OWN": "own",
        "PATH": "own",
    }
