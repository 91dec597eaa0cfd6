"""Memory readings of real processes."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from runtime import system
from runtime.machine.memory import MemoryMeter
from runtime.system import linux

MB, GB = 1 << 20, 1 << 30

# A fork server of 100 MB, whose worker runs the given lines and then prints its pid and peak.
FORK_SERVER_SOURCE = """
import mmap, os, time
from concurrent.futures import ThreadPoolExecutor
from runtime.system import PeakMemoryTracker, create_anonymous_file
MB = 1 << 20
def allocate_megabytes(size): return bytearray(b"x") * (size * MB)
def run_in_child(action):
    read_fd, write_fd = os.pipe()
    if not os.fork():
        result = action()
        os.write(write_fd, b"x")
        time.sleep(600)
    os.read(read_fd, 1)
def map_file(name, size, access):
    fd = create_anonymous_file(name)
    for _ in range(size):
        os.write(fd, bytes(MB))
    view = mmap.mmap(fd, 0, access=access)
    sum(view[page] for page in range(0, len(view), 4096))
    return view
def overwrite(data):
    for page in range(0, len(data), 4096):
        data[page] = 1
inherited = allocate_megabytes(100)
if not os.fork():
    peak = PeakMemoryTracker()
    {}
    print(os.getpid(), peak.read_peak_bytes(), flush=True)
time.sleep(600)
"""


@pytest.fixture
def start_worker(launch_script):
    groups = []

    def start_worker(lines):
        fork_server = launch_script(FORK_SERVER_SOURCE.format(lines), start_new_session=True)
        groups.append(fork_server.pid)
        return fork_server.pid, *map(int, fork_server.stdout.readline().split())

    yield start_worker
    for group in groups:
        for descendant in psutil.Process(group).children(recursive=True):  # Some have left the group.
            descendant.kill()
        os.killpg(group, signal.SIGKILL)


CASES = [
    ("pass", 0),
    ("data = allocate_megabytes(60)", 60),
    ("overwrite(inherited)", 100),
    ("data = allocate_megabytes(60); [run_in_child(list) for _ in range(4)]", 60),
    ("run_in_child(lambda: (os.setsid(), allocate_megabytes(60)))", 60),
    ("(pool := ThreadPoolExecutor()).submit(run_in_child, lambda: allocate_megabytes(60)).result()", 60),
    ("view = map_file('nestune-object', 80, mmap.ACCESS_COPY)", 0),
    ("view = map_file('nestune-object', 80, mmap.ACCESS_READ)", 0),
    ("view = map_file('nestune-object', 80, mmap.ACCESS_COPY); overwrite(view)", 80),
    ("view = map_file('batch', 80, mmap.ACCESS_WRITE); run_in_child(lambda: overwrite(view))", 80),
]


@pytest.mark.parametrize(("lines", "megabytes"), CASES)
def test_process_tree_is_charged_once_for_its_own_pages(start_worker, start_sleeper, lines, megabytes):
    fork_server, worker, _ = start_worker(lines)
    reading = MemoryMeter(64 * GB, start_sleeper().pid).read_memory({worker: MB}, [fork_server], 0)
    assert reading.bytes_by_pid[worker] / MB == pytest.approx(megabytes + 2, abs=10)


def test_child_of_secondary_thread_is_charged_at_next_reading(launch_script, start_sleeper, monkeypatch):
    monkeypatch.setattr("runtime.machine.memory._FULL_SCAN_INTERVAL", 600)
    worker = launch_script(
        """
        import subprocess, sys, threading
        code = "data = bytearray(b'x') * (80 << 20); print(flush=True); input()"
        print(flush=True), input()
        threading.Thread(target=subprocess.run, args=[[sys.executable, "-c", code]]).start()
    """,
        stdin=subprocess.PIPE,
    )
    meter = MemoryMeter(64 * GB, start_sleeper().pid)
    worker.stdout.readline()
    before = meter.read_memory({worker.pid: MB}, [], 0).bytes_by_pid[worker.pid]
    print(file=worker.stdin, flush=True)
    worker.stdout.readline()
    assert meter.read_memory({worker.pid: MB}, [], 0).bytes_by_pid[worker.pid] > before + 70 * MB


def test_child_is_still_charged_after_its_parent_exits(start_worker, start_sleeper, monkeypatch, wait_until):
    monkeypatch.setattr("runtime.machine.memory._FULL_SCAN_INTERVAL", 600)
    monkeypatch.setattr(system, "read_process_table_version", lambda: 1)
    fork_server, worker, _ = start_worker(
        "from runtime.system import adopt_orphans; adopt_orphans(); "
        "run_in_child(lambda: run_in_child(lambda: allocate_megabytes(60)))"
    )
    meter = MemoryMeter(64 * GB, start_sleeper().pid)
    meter.read_memory({worker: MB}, [fork_server], 0)
    [child] = psutil.Process(worker).children()
    child.kill()
    wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert meter.read_memory({worker: MB}, [fork_server], 0).bytes_by_pid[worker] > 55 * MB


def test_smaps_gives_same_shares_as_smaps_rollup(start_worker, monkeypatch):
    _, worker, _ = start_worker("data = allocate_megabytes(60)")
    from_rollup, read = system.measure_memory_shares(worker), linux.memory.read_file
    monkeypatch.setattr(linux.memory, "read_file", lambda path: b"" if "rollup" in path else read(path))
    assert system.measure_memory_shares(worker) == pytest.approx(from_rollup, abs=2 * MB)


def test_children_are_found_without_proc_children_files(start_worker, start_sleeper, monkeypatch):
    fork_server, worker, _ = start_worker("run_in_child(lambda: allocate_megabytes(60))")
    monkeypatch.setattr(linux.processes, "_HAS_CHILDREN_FILES", False)
    reading = MemoryMeter(64 * GB, start_sleeper().pid).read_memory({worker: MB}, [fork_server], 0)
    assert reading.bytes_by_pid[worker] / MB == pytest.approx(62, abs=10)


def test_total_counts_shared_pages_once_unless_rss_is_summed(start_worker, start_sleeper, monkeypatch):
    fork_server, worker, _ = start_worker("data = allocate_megabytes(60); run_in_child(list)")
    driver = start_sleeper().pid

    def read_total(stored=500 * MB):
        reading = MemoryMeter(64 * GB, driver).read_memory({worker: None}, [fork_server], stored)
        return (reading.own_bytes - system.read_memory_counters(os.getpid()).heap) / MB

    assert read_total() == pytest.approx(500 + 100 + 60 + 10, abs=15)
    monkeypatch.setenv("NESTUNE_SUM_RSS", "1")
    assert read_total(stored=0) > 100 + 2 * 160


def test_mapped_object_counts_after_spill(start_worker, start_sleeper):
    fork_server, worker, _ = start_worker("view = map_file('nestune-object', 80, mmap.ACCESS_COPY)")
    meter = MemoryMeter(64 * GB, start_sleeper().pid)
    stored, spilled = (
        meter.read_memory({worker: MB}, [fork_server], size).own_bytes for size in (80 * MB, 0)
    )
    assert spilled == pytest.approx(stored, abs=5 * MB)


def test_memory_meter_reports_zero_bytes_for_exited_worker(start_sleeper):
    worker, meter = start_sleeper(), MemoryMeter(64 * GB, os.getpid())
    meter.read_memory({worker.pid: GB}, [], 0)
    worker.stop()
    assert meter.read_memory({worker.pid: GB}, [worker.pid], 0).bytes_by_pid == {worker.pid: 0}


def test_stable_worker_is_not_measured_at_every_reading(start_worker, start_sleeper, monkeypatch):
    fork_server, worker, _ = start_worker("data = allocate_megabytes(60)")
    meter = MemoryMeter(64 * GB, start_sleeper().pid)
    meter.read_memory({worker: GB}, [fork_server], 0)
    measured_pids = []
    monkeypatch.setattr(system, "measure_memory_shares", measured_pids.append)
    monkeypatch.setattr("runtime.machine.memory._ROUTINE_MAX_AGE", 600)
    assert (
        meter.read_memory({worker: GB}, [fork_server], 0).bytes_by_pid[worker] > 55 * MB and not measured_pids
    )


def test_interval_shortens_near_the_limit(start_sleeper, monkeypatch):
    meter = MemoryMeter(8 * GB, start_sleeper().pid)
    monkeypatch.setattr(meter, "_read_available_bytes", lambda: (64 * GB, ""))
    meter.read_memory({}, [], 0)
    initial_interval = meter.interval
    meter.read_memory({}, [], 6 * GB)
    assert meter.interval < initial_interval


@pytest.mark.parametrize(
    ("lines", "megabytes"),
    [
        ("allocate_megabytes(60)", 60),
        ("allocate_megabytes(60); peak.reset(); allocate_megabytes(20)", 20),
        ("view = map_file('nestune-object', 80, mmap.ACCESS_COPY)", 0),
    ],
)
def test_peak_tracker_reports_own_heap_peak(start_worker, lines, megabytes):
    assert start_worker(lines)[2] / MB == pytest.approx(megabytes, abs=6)


def test_real_cgroup_counts_external_processes_but_not_cache_and_reports_oom_kill(
    create_memory_cgroup, run_script
):
    source = """
        import json, os, subprocess, sys
        from runtime.machine.memory import MemoryMeter
        idle = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        meter = MemoryMeter(300 << 20, idle.pid)
        with open("cached", "wb") as file:
            for _ in range(100):
                file.write(bytes(1 << 20))
        code = "data = bytearray(b'x') * (100 << 20); print(flush=True); input(); data *= 4"
        external_process = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
        external_process.stdout.readline()
        reading, before = meter.read_memory({}, [], 0), meter.pop_oom_kill()
        external_process.communicate(b"\\n")
        kills = [before, meter.pop_oom_kill(), meter.pop_oom_kill()]
        print(json.dumps([reading.total_bytes >> 20, reading.own_bytes >> 20, external_process.returncode, kills]))
    """
    total, own, status, kills = json.loads(
        run_script(source, preexec_fn=create_memory_cgroup(300 * MB)).stdout
    )
    assert own < 30 and 100 < total < 150
    assert (status, kills) == (-signal.SIGKILL, [False, True, False])
