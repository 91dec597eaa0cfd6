"""What it costs the node to watch the memory of 16 workers that have torch loaded.

    python benchmarks/memory_watch.py

The figure is all of the node's CPU time, as a fraction of one core, while the workers only hold their memory.
"""

import argparse
import os
import time
from pathlib import Path

import runtime

MB = 1 << 20


class MemoryHolder:
    def __init__(self, size):
        import torch

        self.data = torch.ones(size, dtype=torch.uint8)

    def get_pid(self):
        return os.getpid()


def read_cpu_seconds(pid):
    """psutil's CPU times count ticks of 10 ms, which is a tenth of the result."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def measure_node_load(worker_count, size, seconds, worker_limit=None, run_limit=None):
    with runtime.init(num_cpus=worker_count, memory=run_limit):
        holder_class = runtime.remote(memory=worker_limit)(MemoryHolder)
        holders = [holder_class.remote(size) for _ in range(worker_count)]
        runtime.get([actor.get_pid.remote() for actor in holders])
        [node_pid] = [process["pid"] for process in runtime.state()["processes"] if process["role"] == "node"]
        time.sleep(1)
        start_cpu_seconds = read_cpu_seconds(node_pid)
        time.sleep(seconds)
        load = (read_cpu_seconds(node_pid) - start_cpu_seconds) / seconds
        # This raises if the memory guard has killed an actor.
        runtime.get([actor.get_pid.remote() for actor in holders])
        return load


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--megabytes", type=int, default=200, help="held by each worker")
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    worker_count, size = arguments.workers, arguments.megabytes * MB
    cases = {
        "no limits": {},
        "each near its own limit": {"worker_limit": size + 50 * MB},
        "the run near its limit": {"run_limit": int(1.2 * (worker_count * size + 300 * MB))},
    }
    for name, limits in cases.items():
        print(f"{name}: {measure_node_load(worker_count, size, arguments.seconds, **limits):.2%} of a core")


if __name__ == "__main__":
    main()
