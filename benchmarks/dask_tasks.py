"""Tiny tasks through nestune and through Dask itself, on one cluster: `python benchmarks/dask_tasks.py`.

It needs root: the scheduler and each of two workers run in a network namespace with no route out.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

import runtime

sys.path.append(str(Path(__file__).parents[1] / "tests" / "runtime" / "cluster"))
from isolated_cluster import IsolatedCluster, enter_private_network

ROUND_COUNT = 3


def measure_rate(run_tasks, task_count):
    start_time = time.perf_counter()
    assert run_tasks(range(task_count)) == list(range(task_count))
    return task_count / (time.perf_counter() - start_time)


def compare_peers(cluster, protocol):
    client, remote = cluster.client, runtime.remote(abs)
    workloads = {
        ("one at a time", 300): (
            lambda numbers: [client.submit(abs, number, pure=False).result() for number in numbers],
            lambda numbers: [runtime.get(remote.remote(number)) for number in numbers],
        ),
        ("in a batch", 3000): (
            lambda numbers: client.gather(client.map(abs, numbers, pure=False)),
            lambda numbers: runtime.get([remote.remote(number) for number in numbers]),
        ),
    }
    for (name, task_count), peers in workloads.items():
        rounds = []
        for _ in range(ROUND_COUNT):
            rounds.append([])
            for run_tasks in peers:
                measure_rate(run_tasks, 20)
                rounds[-1].append(measure_rate(run_tasks, task_count))
                time.sleep(1)  # Dask forgets its tasks in the background.
        dask_rate, own_rate = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{protocol} {name:14} Dask {dask_rate:5.0f}/s  nestune {own_rate:5.0f}/s  {own_rate / dask_rate:4.1f}x",
            flush=True,
        )
    node = psutil.Process(
        next(process["pid"] for process in runtime.state()["processes"] if process["role"] == "node")
    )
    start_cpu_seconds = sum(node.cpu_times()[:2])
    measure_rate(peers[1], 5000)
    cpu_seconds = sum(node.cpu_times()[:2]) - start_cpu_seconds
    print(f"{protocol} CPU time of the driver's node: {cpu_seconds / 5000 * 1e6:.0f} us a task")


if __name__ == "__main__":
    with enter_private_network():
        for protocol in ("tcp", "tls"):
            with (
                tempfile.TemporaryDirectory() as directory,
                closing(IsolatedCluster(Path(directory), protocol == "tls", machine_count=2)) as cluster,
                runtime.init(cluster.client),
            ):
                compare_peers(cluster, protocol)
