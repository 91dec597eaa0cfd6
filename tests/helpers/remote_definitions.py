"""The tasks and the actor class that several test modules submit."""

import os
import time

import runtime as ray


@ray.remote
def add(a, b=0):
    return a + b


@ray.remote
def sleep(seconds, pid_path=None):
    if pid_path:
        pid_path.write_text(str(os.getpid()))
    time.sleep(seconds)
    return seconds


@ray.remote
class Log:
    START = 0

    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return list(self.entries)

    def run(self, function):
        return function(self)

    def get_pid(self):
        return os.getpid()

    @ray.method(num_returns=2)
    def get_pair(self):
        return Log.START, 1

    def count(self, n):
        yield from range(n)
