"""20 actors each return one row of a large tensor, repeatedly. Only the row's bytes are serialized."""

import sys

import psutil
import torch

import runtime as ray

step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000


@ray.remote
class Source:
    def __init__(self):
        self.data = torch.randn(10_000, 1000)  # 40 MB

    def get_row(self, step):
        return self.data[step % len(self.data)]  # A view, with no .clone()


def measure_run_memory():
    pids = [process["pid"] for process in ray.state()["processes"]]
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)


sources = [Source.remote() for _ in range(20)]
for step in range(1, step_count + 1):
    batch = torch.stack(ray.get([source.get_row.remote(step) for source in sources]))
    if step % (step_count // 5) == 0:
        print(f"step {step}: batch of {tuple(batch.shape)}, {measure_run_memory() >> 20} MB in use")
