"""The lower bound for a call through a third process: a pickle relayed there and back."""

import os
import pickle
import socket

from peer import measure_rate, publish_metrics

caller, relay_to_caller = socket.socketpair()
relay_to_callee, callee = socket.socketpair()
CALL_COUNT = 20_000

if not os.fork():
    for _ in range(CALL_COUNT):
        relay_to_callee.send(relay_to_caller.recv(4096))
        relay_to_caller.send(relay_to_callee.recv(4096))
    os._exit(0)
if not os.fork():
    for _ in range(CALL_COUNT):
        callee.send(pickle.dumps(pickle.loads(callee.recv(4096))))
    os._exit(0)


def call_remote(value):
    caller.send(pickle.dumps(value))
    return pickle.loads(caller.recv(4096))


rate = measure_rate(CALL_COUNT, lambda: [call_remote(i) for i in range(CALL_COUNT)])
publish_metrics(task_rate=rate, call_rate=rate)
