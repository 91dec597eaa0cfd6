"""Runs one workload as a whole process, on two CPUs and with no network."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORKLOADS_DIRECTORY = Path(__file__).resolve().parent / "workloads"
# Ray probes external addresses, so every workload runs in a network namespace that has only loopback.
_OFFLINE_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_METRICS_PREFIX = "METRICS "


def run_workload(python, peer, script, *args, environment=(), sample_memory=False):
    """Run `script`, a path below `workloads/`, and return its metrics.

    They are `seconds`, `start_time`, whatever the script has published, and with `sample_memory` the peak
    `process_count` and `megabytes`. `peer` selects the library, as `workloads/peer.py` describes.
    """
    path = WORKLOADS_DIRECTORY / script
    metrics = {"process_count": 0, "megabytes": 0.0}
    with tempfile.TemporaryDirectory(prefix="bench") as directory, tempfile.TemporaryFile("w+") as output:
        variables = {
            "PEER": peer,
            "STORAGE": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": directory,
            "HF_HUB_OFFLINE": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Every peer starts from cached bytecode, as an installed one does.
            "PYTHONPATH": os.pathsep.join([str(path.parent), str(WORKLOADS_DIRECTORY)]),
        }
        os.sync()  # Otherwise one run would pay for writing out the files of the previous one.
        metrics["start_time"] = time.time()
        process = subprocess.Popen(
            [*_OFFLINE_COMMAND, python, str(path), *map(str, args)],
            env=os.environ | variables | dict(environment),
            cwd=directory,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while sample_memory and process.poll() is None:
            sizes = list_process_sizes(process.pid)
            metrics["process_count"] = max(metrics["process_count"], len(sizes))
            metrics["megabytes"] = max(metrics["megabytes"], sum(sizes) / 1e6)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        exit_code = process.wait()
        metrics["seconds"] = time.time() - metrics["start_time"]
        output.seek(0)
        text = output.read()
    if exit_code:
        sys.exit(f"{peer} failed on {script}:\n{text[-3000:]}")
    for line in text.splitlines():
        if line.startswith(_METRICS_PREFIX):
            metrics |= json.loads(line.removeprefix(_METRICS_PREFIX))
    return metrics


def list_process_sizes(root_pid):
    """Return the proportional set size, in bytes, of the process `root_pid` and each of its descendants."""
    sizes = []
    with suppress(psutil.Error):
        root_process = psutil.Process(root_pid)
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.Error):
                sizes.append(process.memory_full_info().pss)
    return sizes


def restrict_to_two_cpus():
    """Confine this process, and those that it starts, to two CPUs."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
