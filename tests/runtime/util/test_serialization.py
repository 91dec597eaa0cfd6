"""Custom serializers, and the diagnosis of unpicklable values."""

import pickle
import threading

import runtime as ray


class Guarded:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()


def test_registered_serializer_applies_until_it_is_deregistered(capsys):
    ray.util.register_serializer(Guarded, serializer=lambda guarded: guarded.value, deserializer=Guarded)
    assert pickle.loads(ray.dumps([Guarded(3)]))[0].value == 3
    assert ray.util.inspect_serializability(Guarded(3)) == (True, set())
    ray.util.deregister_serializer(Guarded)
    assert not ray.util.inspect_serializability(Guarded(3))[0]
    assert "attribute 'lock'" in capsys.readouterr().out
