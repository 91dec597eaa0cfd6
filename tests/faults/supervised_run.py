"""One scenario, from its first start through any resumes to its end, and the invariants that it must keep."""

import os
import re
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from workload import PAYLOAD_BYTES, is_gpu_leased

import tuner as tune

WORKLOAD = Path(__file__).with_name("workload.py")
SIMULATED_DRIVER = Path(__file__).parents[1] / "runtime/machine/simulated_driver/site-packages"
HANG_TIMEOUT_S = 180
PROGRAM_PATTERNS = {
    "driver": WORKLOAD.name,
    "remote": r"runtime\.cluster\.remote_node",
    "bridge": r"runtime\.cluster\.\w*bridge",
    "node": r"runtime\.(node\.main|cluster\.)",
    "server": r"runtime\.workers\.fork_server",
}
# By the programs that the parent's command line and its own name. A fork keeps its parent's command line.
ROLES = {
    (None, "driver"): "driver",
    ("driver", "node"): "reaper",
    ("node", "node"): "node",
    ("node", "server"): "fork server",
    ("remote", "server"): "fork server",
    ("server", "server"): "worker",
}
# No fault excuses these: a false deadlock, and a GPU that was reassigned before its memory was free.
FORBIDDEN_ERRORS = re.compile("DeadlockError|InfeasibleError|CUDA out of memory")


class TrialRow(NamedTuple):
    """A trial as a user reads it, without the ids and times that differ between runs."""

    fit_name: str
    x: float
    outcome: tuple[Any, ...]
    checkpoint_step: str | None
    history: list[tuple[int, float]]


class SupervisedRun:
    """The caller must be a subreaper with no children but `cluster`'s, so that it sees every orphan."""

    def __init__(self, scenario, directory, disk, cluster=None):
        """The run's files go to `disk`, which may fill up. Observations go to `directory`."""
        self.scenario, self.directory, self.disk, self.cluster = scenario, directory, disk, cluster
        self.driver = None
        self.may_fail = False  # Whether it has had a fault that a run need not survive.
        (disk / "tmp").mkdir(parents=True)
        directory.mkdir()
        (directory / "events").touch()

    def start_driver(self):
        environment = os.environ | {
            "TMPDIR": str(self.disk / "tmp"),
            "NESTUNE_LEASES": str(self.directory),
            "SIMULATED_GPUS": str(self.directory),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SIMULATED_DRIVER), os.getenv("PYTHONPATH")])),
        }
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.log_event("started")
        self.may_fail = False
        arguments = [self.disk / "storage", self.directory / "events", self.scenario]
        with open(self.directory / "log", "a") as log:
            self.driver = subprocess.Popen(
                [sys.executable, WORKLOAD, *arguments, self.cluster.address if self.cluster else ""],
                env=environment,
                cwd=self.directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,  # As a shell's job has, so that it can be signalled as by a terminal.
            )

    def restart_driver(self):
        self.check_exit()
        self.start_driver()

    def run_to_completion(self):
        """Without further faults, at most one resume must complete it. Return its table."""
        while self.is_working():
            self.wait_for_reports(1)
        if self.driver.poll() is not None:
            self.restart_driver()
            return self.run_to_completion()
        self.check_idle_run()
        self.check_exit()
        return self.read_table()

    # Observation

    def log_event(self, *fields):
        with open(self.directory / "events", "a") as file:
            file.write(" ".join(map(str, fields)) + "\n")

    def read_events(self):
        return (self.directory / "events").read_text()

    def has_logged(self, event):
        """Return whether the current driver has logged `event`."""
        return event in self.read_events().rpartition("started")[2]

    def is_working(self):
        return self.driver.poll() is None and not self.has_logged("done")

    def read_messages(self):
        """Return its output, and the journals, which have every failure of a trial."""
        return "".join(
            file.read_text(errors="replace") for file in [self.directory / "log", *self.list_journals()]
        )

    def list_journals(self):
        return sorted(self.disk.glob("storage/*/journal.jsonl"))

    def list_processes(self):
        cluster_pids = self.cluster.get_pids() if self.cluster else set()
        return [
            process
            for process in psutil.Process().children(recursive=True)
            if process.pid not in cluster_pids
        ]

    def find_processes(self, role):
        programs, parent_pids = {}, {}
        for process in self.list_processes():
            with suppress(psutil.Error):
                parent_pids[process], command = process.ppid(), " ".join(process.cmdline())
                matches = [name for name, pattern in PROGRAM_PATTERNS.items() if re.search(pattern, command)]
                programs[process.pid] = matches[0] if matches else None
        return [
            process
            for process, parent_pid in parent_pids.items()
            if ROLES.get((programs.get(parent_pid), programs.get(process.pid))) == role
        ]

    def wait_until(self, condition, message):
        start_time = restore_time = time.monotonic()
        while not condition():
            assert time.monotonic() < start_time + HANG_TIMEOUT_S, f"{message}\n{self.list_processes()}"
            if time.monotonic() > restore_time + 1:
                self.restore_limits()  # A process that was forked as they were restored has the lowered ones.
                restore_time = time.monotonic()
            time.sleep(0.02)

    def wait_for_reports(self, report_count):
        """Wait until `report_count` more reports are acknowledged, or the run ends."""
        for _ in range(report_count):
            previous_count = self.read_events().count("acknowledged")
            self.wait_until(
                lambda count=previous_count: (
                    self.read_events().count("acknowledged") > count or not self.is_working()
                ),
                "The run hangs.",
            )

    def restore_limits(self):
        for process in self.list_processes():
            for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
                with suppress(psutil.Error):
                    if process.rlimit(limit)[0] < resource.getrlimit(limit)[0]:
                        process.rlimit(limit, resource.getrlimit(limit))

    def read_table(self):
        rows = []
        for journal in self.list_journals():
            if b"\n" not in journal.read_bytes():
                continue  # The fit was killed before its first record.
            results = tune.ResultGrid.from_path(journal.parent)
            histories = {result.trial_id: [] for result in results}
            for report in results.history().to_dict("records"):
                histories[report["trial_id"]].append((report["step"], report["loss"]))
            for result in results:
                step = result.checkpoint and Path(result.checkpoint.path, "step").read_text()
                last_values = [result.metrics.get(name) for name in ("loss", "training_iteration", "done")]
                outcome = (result.status, result.stop_reason, result.error, *last_values)
                rows.append(
                    TrialRow(
                        journal.parent.name, result.config["x"], outcome, step, histories[result.trial_id]
                    )
                )
        return rows

    # Invariants

    def check_idle_run(self):
        """The fits have ended but the node runs, so whatever it has leaked is still observable."""
        self.wait_until(lambda: not is_gpu_leased(self.directory), "The idle run holds a GPU lease.")
        self.wait_until(
            lambda: not any(map(holds_payload, self.list_processes())), "Shared memory has leaked."
        )
        self.wait_until(
            lambda: not any(map(is_sleep_process, self.list_processes())), "A trial's child outlived it."
        )

    def check_exit(self):
        self.driver.stdin.close()
        self.wait_until(lambda: self.driver.poll() is not None, "The driver does not exit.")
        assert self.may_fail or not self.driver.returncode, "The run failed, and no fault explains it."
        self.wait_until(self._reap_orphans, "The run left orphan processes.")
        assert not is_gpu_leased(self.directory), "A GPU lease outlived the run."
        assert not (names := os.listdir(self.disk / "tmp")), f"The run left {names} in TMPDIR."
        if os.path.ismount(self.disk.parent):  # Then /dev/shm is private too.
            assert not (names := os.listdir("/dev/shm")), f"The run left {names} in /dev/shm."
        assert not (match := FORBIDDEN_ERRORS.search(self.read_messages())), f"The run raised {match[0]}."
        self.check_reports()

    def check_reports(self):
        """Steps are identified by their config, which PBT changes; its fit is checked by its table alone."""
        acknowledged = set()
        for event, *key in map(str.split, self.read_events().splitlines()):
            if event == "acknowledged" and key[0] != "pbt":
                acknowledged.add(tuple(key))
            elif event == "step":
                assert tuple(key) not in acknowledged, f"The acknowledged step {key} ran again."
            elif event == "erased":
                acknowledged = {step for step in acknowledged if list(step[:2]) != key}
        rows = [row for row in self.read_table() if row.fit_name != "pbt"]
        stored = [(row.fit_name, str(row.x), str(step)) for row in rows for step, _ in row.history]
        assert len(stored) == len(set(stored)), f"A report is stored twice: {stored}"
        assert not (lost := acknowledged - set(stored)), f"Acknowledged reports are lost: {lost}"

    def _reap_orphans(self):
        """Return whether no process of the run is left."""
        for process in self.list_processes():
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
        return not self.list_processes()


def holds_payload(process):
    """Identify it by size, since the script's function rightly keeps other objects."""
    with suppress(OSError, psutil.Error):
        files = Path(f"/proc/{process.pid}/fd").iterdir()
        sizes = [file.stat().st_size for file in files if "memfd:" in os.readlink(file)]
        sizes += [mapping.size for mapping in process.memory_maps(grouped=False) if "memfd:" in mapping.path]
        return any(PAYLOAD_BYTES <= size < 1.2 * PAYLOAD_BYTES for size in sizes)


def is_sleep_process(process):
    with suppress(psutil.Error):
        return process.name() == "sleep"
