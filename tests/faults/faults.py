"""The faults. Each returns whether it was observed to take effect, since only those count."""

import json
import os
import re
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import psutil

MAX_SHORTAGE_S = 2.0
SUSPENSION_DURATIONS_S = [0.1] * 4 + [0.3, 1.5]  # The last exceeds the deadlock detector's second.


def kill_process(role, run, rng):
    if not (process := _suspend_process(role, run, rng)):
        return False
    process.kill()
    if role in ("driver", "reaper", "node"):
        run.may_fail = True
        run.restart_driver()
    return True


def stop_process(role, run, rng):
    if not (process := _suspend_process(role, run, rng)):
        return False
    time.sleep(rng.choice(SUSPENSION_DURATIONS_S))
    with suppress(psutil.NoSuchProcess):
        process.resume()
    return True


def send_exit_signal(signal_number, run, rng):
    """Signal the job's process group, as a terminal does, or the driver alone, as `kill` does."""
    if not run.has_logged("initialized"):
        return False
    run.may_fail = True
    rng.choice([os.killpg, os.kill])(run.driver.pid, signal_number)
    run.wait_until(lambda: run.driver.poll() is not None, f"The driver ignored {signal_number.name}.")
    run.restart_driver()
    return True


def suspend_job(run, rng):
    """Press Ctrl-Z, and later run `fg`."""
    driver = psutil.Process(run.driver.pid)
    os.killpg(driver.pid, signal.SIGTSTP)
    run.wait_until(
        lambda: driver.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), "SIGTSTP had no effect."
    )
    time.sleep(rng.choice(SUSPENSION_DURATIONS_S))
    is_stopped = driver.status() == psutil.STATUS_STOPPED
    os.killpg(driver.pid, signal.SIGCONT)
    return is_stopped


def kill_dask_worker(run, rng):
    if not run.find_processes("fork server"):
        return False
    run.may_fail = True  # The replacement of the other worker may not have joined yet.
    run.cluster.replace_worker(rng.randrange(2))
    return True


def truncate_journal(run, rng):
    """Simulate a power failure: the run dies, and the line that it wrote last is incomplete."""
    if not run.list_journals() or not (driver := _suspend_process("driver", run, rng)):
        return False
    driver.kill()
    run.may_fail = True
    run.check_exit()
    journal = max(run.list_journals(), key=os.path.getmtime)
    content = journal.read_bytes()
    if is_complete := content.endswith(b"\n"):
        line = content.splitlines()[-1]
        os.truncate(journal, len(content) - rng.randint(1, len(line)))
        run.log_event("truncated", journal.parent.name, (record := json.loads(line))["event"])
        if record["event"] == "added":
            # A trial starts only once this line is complete, so after a real failure it would never have run.
            run.log_event("erased", journal.parent.name, record["config"]["x"])
        run.check_reports()
    run.start_driver()
    return is_complete


def fill_disk(run, rng):
    filler = run.disk / "filler"
    with open(filler, "wb", buffering=0) as file:

        def refill_disk():
            with suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass

        has_effect = _sustain_shortage("No space left", run, rng, refill_disk)
    filler.unlink()
    return has_effect


def exhaust_descriptors(run, rng):
    role = rng.choice(["node", "fork server", "worker", "worker"])

    def lower_limits():
        for process in run.find_processes(role):
            with suppress(psutil.Error, OSError):
                open_fds = set(os.listdir(f"/proc/{process.pid}/fd"))
                _lower_limit(
                    process, resource.RLIMIT_NOFILE, next(fd for fd in count() if str(fd) not in open_fds)
                )

    return _sustain_shortage("Too many open files", run, rng, lower_limits)


def exhaust_process_slots(run, rng):
    def lower_limits():
        for process in run.list_processes():
            with suppress(psutil.Error):
                _lower_limit(process, resource.RLIMIT_NPROC, 1)

    return _sustain_shortage(
        "Resource temporarily unavailable|can't start new thread", run, rng, lower_limits
    )


class Fault(NamedTuple):
    inject: Callable
    weight: float  # Faults that end the run take the most time, and are the rarest.


FAULTS = {
    "kill a worker": Fault(partial(kill_process, "worker"), 10),
    "kill a fork server": Fault(partial(kill_process, "fork server"), 2),
    "kill the node": Fault(partial(kill_process, "node"), 0.7),
    "kill the reaper": Fault(partial(kill_process, "reaper"), 0.3),
    "kill the driver": Fault(partial(kill_process, "driver"), 0.7),
    "kill a Dask worker": Fault(kill_dask_worker, 1),
    "stop a worker": Fault(partial(stop_process, "worker"), 3),
    "stop a fork server": Fault(partial(stop_process, "fork server"), 1),
    "stop the node": Fault(partial(stop_process, "node"), 1),
    "stop the driver": Fault(partial(stop_process, "driver"), 1),
    "SIGINT": Fault(partial(send_exit_signal, signal.SIGINT), 1),
    "SIGTERM": Fault(partial(send_exit_signal, signal.SIGTERM), 1),
    "SIGTSTP": Fault(suspend_job, 2),
    "fill the disk": Fault(fill_disk, 1.5),
    "exhaust descriptors": Fault(exhaust_descriptors, 1.5),
    "exhaust process slots": Fault(exhaust_process_slots, 1),
    "truncate a journal": Fault(truncate_journal, 1),
}


def _suspend_process(role, run, rng):
    """Return a process that was observed to stop, and so was neither dead nor exiting."""
    if not (processes := run.find_processes(role)):
        return None
    process = rng.choice(processes)
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        run.wait_until(
            lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE),
            f"{process} does not stop.",
        )
        return process if process.status() == psutil.STATUS_STOPPED else None


def _lower_limit(process, limit, value):
    process.rlimit(limit, (value, process.rlimit(limit)[1]))


def _sustain_shortage(error_pattern, run, rng, apply_shortage):
    """Repeat `apply_shortage` until the run prints or records `error_pattern`, and return whether it did."""

    def count_errors():
        return len(re.findall(error_pattern, run.read_messages(), re.IGNORECASE))

    run.may_fail = True
    initial_count, deadline = count_errors(), time.monotonic() + MAX_SHORTAGE_S
    while run.is_working() and time.monotonic() < deadline and count_errors() == initial_count:
        apply_shortage()
        time.sleep(0.03)
    time.sleep(rng.uniform(0, 0.03))  # So that it affects the recovery too.
    run.restore_limits()
    return count_errors() > initial_count
