"""Two Dask workers on loopback, each of which stands for a machine."""

import json
import subprocess
import sys
import time


class DaskCluster:
    """Its processes are children of the caller, and outlive the runs that use them."""

    def __init__(self, directory):
        directory.mkdir()
        self._directory = directory
        scheduler_file = directory / "scheduler.json"
        self._scheduler = self._start_process("scheduler", "--port=0", f"--scheduler-file={scheduler_file}")
        while not scheduler_file.exists() or not scheduler_file.read_text().endswith("}"):
            assert self._scheduler.poll() is None, (directory / "log").read_text()
            time.sleep(0.05)
        self.address = json.loads(scheduler_file.read_text())["address"]
        self._workers = [self._start_worker(), self._start_worker()]

    def get_pids(self):
        return {process.pid for process in (self._scheduler, *self._workers)}

    def replace_worker(self, index):
        self._workers[index].kill()
        self._workers[index].wait()
        self._workers[index] = self._start_worker()

    def close(self):
        for process in (self._scheduler, *self._workers):
            process.kill()
            process.wait()

    def _start_worker(self):
        return self._start_process(
            "worker", self.address, "--no-nanny", "--nthreads=1", f"--local-directory={self._directory}"
        )

    def _start_process(self, role, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments]
        options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with open(self._directory / "log", "a") as log:
            return subprocess.Popen([*command, *options], cwd=self._directory, stdout=log, stderr=log)
