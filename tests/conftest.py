import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job ignores SIGINT, and so would the scripts that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_directories(tmp_path_factory):
    """Keep results, import lists and GPU leases out of the real home and lock directories."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("NESTUNE_STORAGE", "NESTUNE_CACHE", "NESTUNE_LEASES"):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable.lower())))
        patch.setenv("KERAS_BACKEND", "torch")
        yield


@pytest.fixture
def start_runtime():
    """`start_runtime(num_cpus=2, ...)` starts a runtime that ends with the test."""
    import runtime

    runtime.shutdown()
    yield runtime.init
    runtime.shutdown()


@pytest.fixture
def two_cpus(start_runtime):
    start_runtime(num_cpus=2)


@pytest.fixture
def launch_script(tmp_path):
    """`launch_script(source)` starts a user's script in `tmp_path` and returns its Popen."""
    processes = []

    def launch_script(source, *args, env=None, **popen):
        path = tmp_path / f"script{len(processes)}.py"
        path.write_text(textwrap.dedent(source))
        popen = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path, **popen}
        command = [sys.executable, str(path), *map(str, args)]
        processes.append(subprocess.Popen(command, env={**os.environ, **(env or {})}, text=True, **popen))
        return processes[-1]

    yield launch_script
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_script(launch_script):
    """`run_script(source)` runs a user's script to its end and returns the CompletedProcess."""

    def run_script(source, *args, returncode=0, **options):
        process = launch_script(source, *args, **options)
        stdout, stderr = process.communicate()
        assert process.returncode == returncode, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run_script


@pytest.fixture
def wait_until():
    """`wait_until(condition)` returns the condition's first true value."""

    def wait_until(condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)
        return value

    return wait_until
