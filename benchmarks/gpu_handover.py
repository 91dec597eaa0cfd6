"""How long a GPU is idle between two tasks that each fill 70% of it.

    python benchmarks/gpu_handover.py               # A real GPU, through torch.
    python benchmarks/gpu_handover.py --simulated   # The tests' driver, which frees memory with a delay.

A thread of this script reads NVML every millisecond, to find when each task's memory became free.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import runtime

SIMULATED_DRIVER = (
    Path(__file__).resolve().parents[1] / "tests/runtime/machine/simulated_driver/site-packages"
)
FILL_RATIO = 0.7


def fill_real_gpu(size):
    import torch

    started_at = time.monotonic()
    torch.ones(size, dtype=torch.uint8, device="cuda")[-1].item()
    return started_at, time.monotonic()


def fill_simulated_gpu(size):
    import pynvml

    started_at = time.monotonic()
    pynvml.allocate(size)
    time.sleep(0.02)
    return started_at, time.monotonic()


def print_durations(name, seconds):
    print(f"{name}: median {1000 * statistics.median(seconds):.1f} ms, maximum {1000 * max(seconds):.1f} ms")


def measure_handovers(fill_gpu, task_count):
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(handle)
    busy_times, is_done = [], threading.Event()

    def record_busy_times():
        while not is_done.wait(0.001):
            if pynvml.nvmlDeviceGetMemoryInfo(handle).used > idle.used + (64 << 20):
                busy_times.append(time.monotonic())

    threading.Thread(target=record_busy_times, daemon=True).start()
    with runtime.init(num_gpus=1):
        inbox = runtime.Inbox()
        task = runtime.remote(num_gpus=1, max_retries=0, inbox=inbox)(fill_gpu)
        refs = [task.remote(int(FILL_RATIO * idle.total)) for _ in range(task_count)]
        intervals = runtime.get(refs)
        events = iter(lambda: inbox.get(0), None)
        barrier_seconds = [event.value.barrier_s for event in events if event.kind == "started"][1:]
    is_done.set()
    exits, starts = [], []
    for (_, returned_at), (next_started_at, _) in pairwise(intervals):
        freed_at = max(busy_time for busy_time in busy_times if busy_time < next_started_at)
        exits.append(freed_at - returned_at)
        starts.append(next_started_at - freed_at)
    print(f"{task_count} tasks on {pynvml.nvmlDeviceGetName(handle)}, with no out-of-memory error")
    print_durations("a task's return to its memory being free", exits)
    print_durations("its process being reaped to the barrier's end", barrier_seconds)
    print_durations("the memory being free to the next task's start", starts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--free-delay", type=float, default=0.2, help="the simulated driver's, in seconds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.simulated:
            os.environ.update(
                PYTHONPATH=str(SIMULATED_DRIVER), SIMULATED_GPUS=directory, NESTUNE_LEASES=directory
            )
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            sys.path.insert(0, str(SIMULATED_DRIVER))
            import pynvml

            pynvml.configure(free_delay=arguments.free_delay)
        elif not runtime.allowance()["gpus"]:
            sys.exit("This machine has no GPU. Pass --simulated.")
        measure_handovers(fill_simulated_gpu if arguments.simulated else fill_real_gpu, arguments.tasks)


if __name__ == "__main__":
    main()
