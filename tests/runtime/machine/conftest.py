import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

# Torch imports pynvml, which must be in a site-packages directory to be treated as a library.
SIMULATED_DRIVER = str(Path(__file__).parent / "simulated_driver/site-packages")


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """The simulated driver, for this process and its descendants."""
    monkeypatch.setenv("SIMULATED_GPUS", str(tmp_path))
    monkeypatch.setenv("NESTUNE_LEASES", str(tmp_path / "leases"))
    monkeypatch.setenv("PYTHONPATH", SIMULATED_DRIVER, prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv(
        "TF_FORCE_GPU_ALLOW_GROWTH", raising=False
    )  # Set if an earlier test has imported Keras.
    monkeypatch.syspath_prepend(SIMULATED_DRIVER)
    real = sys.modules.pop("pynvml", None)
    yield importlib.import_module("pynvml")
    del sys.modules["pynvml"]
    if real:
        sys.modules["pynvml"] = real


@pytest.fixture
def stub_libcuda(tmp_path):
    """A libcuda.so.1 that only records whether it has been initialized."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (tmp_path / "cuda.c").write_text(
        "static int on; int cuInit(int flags) { on = 1; return 0; }"
        "int cuDeviceGetCount(int *count) { return on ? 0 : 3; }"
    )
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "cuda.c"]
    subprocess.run(build, cwd=tmp_path, check=True)
    return tmp_path / "libcuda.so.1"


@pytest.fixture
def start_sleeper():
    """`start_sleeper()` starts an idle process to hold GPU memory. Its `stop()` kills and reaps it."""
    processes = []

    def start_sleeper(name="sleep"):
        process = subprocess.Popen([name, "600"], executable="sleep")
        process.stop = lambda: (process.kill(), process.wait())
        processes.append(process)
        return process

    yield start_sleeper
    for process in processes:
        process.stop()


@pytest.fixture
def create_manager(nvml):
    """`create_manager()` returns the GpuManager of one more run on the simulated machine."""
    from runtime.machine.gpus.manager import GpuManager

    managers = []

    def create_manager(gpu_count=None, driver_pid=None):
        managers.append(GpuManager(gpu_count, driver_pid or os.getpid()))
        return managers[-1]

    yield create_manager
    for manager in managers:
        manager.close()


@pytest.fixture
def create_memory_cgroup(wait_until):
    """`create_memory_cgroup(limit)` creates a child cgroup, and returns a preexec_fn that enters it."""
    from runtime.machine import cgroups

    groups = cgroups.list_memory_cgroups()
    if not groups:
        pytest.skip("no memory cgroup is mounted")
    directory = Path(groups[0].directory) / f"nestune-test-{os.getpid()}"
    limit_file = directory / ("memory.limit_in_bytes" if groups[0].version == 1 else "memory.max")
    try:
        directory.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")

    def create_memory_cgroup(limit):
        if not limit_file.exists():
            pytest.skip("the memory controller is not delegated")
        limit_file.write_text(str(limit))
        if groups[0].version == 1:
            (directory / "memory.swappiness").write_text("0")
        elif (directory / "memory.swap.max").exists():
            (directory / "memory.swap.max").write_text("0")
        return lambda: (directory / "cgroup.procs").write_text(str(os.getpid()))

    yield create_memory_cgroup
    wait_until(lambda: not (directory / "cgroup.procs").read_text())
    directory.rmdir()


@pytest.fixture(autouse=True)
def _pickle_test_module_by_value(request):
    """Otherwise every fork server would import the test module, and pytest with it."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)
