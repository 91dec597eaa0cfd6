"""Discovery, memory attribution and leases, against the simulated driver."""

import fcntl
import os
import stat
import tempfile
import time

import psutil
import pytest

from runtime.machine.gpus import attribution, lease
from runtime.machine.gpus.barrier import BARRIER_TIMEOUT
from runtime.machine.gpus.lease import Lease
from runtime.protocol.gpu_status import GpuStatus
from runtime.protocol.records import UNIT

GB = 1 << 30
GPU = "GPU-0f0e-simulated"
SECOND_GPU = "GPU-1f0e-simulated"
HALF = UNIT // 2
LISTINGS = ["pids", "nothing", "host pids", "no sizes"]
NO_PREALLOCATION = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.fixture(autouse=True)
def _disable_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "TURN_TIMEOUT", 600.0)
    monkeypatch.setattr(attribution, "UNKNOWN_HOLDER_TIMEOUT", 600.0)
    monkeypatch.setattr(attribution, "CONTROL_DEVICE", "/nonexistent")


def get_short_ids(manager):
    return [gpu_id.removesuffix("-simulated").removesuffix("f0e") for gpu_id in manager.gpus]


def queue_for_gpus(manager):
    manager.set_waiting(True)
    return manager.read_statuses()


def release_worker(manager, worker_id):
    manager.release(worker_id, time.monotonic())
    assert manager.poll(time.monotonic()) == {worker_id: None}


def get_worker_environment(manager, gpu_ids, fraction=UNIT, inherited=None):
    manager.read_statuses()
    assert manager.claim(1, gpu_ids, fraction)
    environment = manager.get_worker_environment(1, inherited or {})
    release_worker(manager, 1)
    return environment


@pytest.mark.parametrize(
    ("mask", "expected", "warns"),
    [
        (None, ["GPU-0", "GPU-1", "MIG-20", "MIG-21"], False),
        ("", [], False),
        ("-1", [], False),
        ("NoDevFiles", [], False),
        ("10000", [], False),
        ("1, 0", ["GPU-1", "GPU-0"], False),
        ("0,9,1", ["GPU-0"], True),
        ("0,0", [], True),
        ("3", [], False),
        ("GPU-1f", ["GPU-1"], False),
        ("GPU-", [], True),
        ("MIG-21-simulated", ["MIG-21"], False),
        ("2", ["MIG-20", "MIG-21"], False),
    ],
)
def test_cuda_visible_devices_selects_gpus(nvml, create_manager, monkeypatch, mask, expected, warns):
    nvml.configure(gpu_count=4, mig_instance_counts={"2": 2}, compute_modes={"3": 2})
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    manager = create_manager()
    assert (get_short_ids(manager), bool(manager.warnings)) == (expected, warns)


def test_indices_warn_on_machine_with_several_models(nvml, create_manager, monkeypatch):
    nvml.configure(gpu_count=2, models={"1": "Faster"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert "PCI_BUS_ID" in create_manager().warnings[0]


def test_indices_skip_the_gpus_of_other_jobs(nvml, create_manager, monkeypatch):
    nvml.configure(gpu_count=4, forbidden_indices=[0, 2])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    manager = create_manager()
    assert (get_short_ids(manager), manager.warnings) == (["GPU-1", "GPU-3"], [])
    assert get_worker_environment(manager, [nvml.get_uuid(3)])["CUDA_VISIBLE_DEVICES"] == "1"


def test_workers_get_indices_in_pci_order_except_under_mig_and_mps(
    nvml, create_manager, monkeypatch, tmp_path
):
    def get_visibility():
        environment = get_worker_environment(create_manager(), [SECOND_GPU])
        return environment["CUDA_VISIBLE_DEVICES"], environment.get("CUDA_DEVICE_ORDER")

    nvml.configure(gpu_count=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", SECOND_GPU)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert get_visibility() == ("1", "PCI_BUS_ID")
    (tmp_path / "control").touch()
    assert get_visibility() == (SECOND_GPU, None)
    (tmp_path / "control").unlink()
    nvml.configure(mig_instance_counts={"0": 1})
    assert get_visibility() == (SECOND_GPU, None)


@pytest.mark.parametrize("forbidden_indices", [[], [0, 2]])
@pytest.mark.parametrize("batch_system", ["Torque", "SGE"])
def test_batch_grant_applies_with_or_without_device_cgroup(
    nvml, create_manager, monkeypatch, tmp_path, batch_system, forbidden_indices
):
    nvml.configure(gpu_count=4, forbidden_indices=forbidden_indices)
    (tmp_path / "gpus").write_text("{0}-gpu1\nother-gpu0\n{0}-gpu3\n".format(os.uname().nodename))
    monkeypatch.setenv(
        *(("SGE_HGR_gpu", "gpu1 3") if batch_system == "SGE" else ("PBS_GPUFILE", f"{tmp_path}/gpus"))
    )
    assert get_short_ids(create_manager()) == ["GPU-1", "GPU-3"]


def test_job_with_gpu_shards_does_not_wait_for_other_jobs(nvml, create_manager, start_sleeper, monkeypatch):
    nvml.allocate(12 * GB, GPU, start_sleeper().pid)
    monkeypatch.setenv("SLURM_SHARDS_ON_NODE", "1")
    other_job, manager = create_manager(), create_manager()
    assert other_job.claim(1, [GPU])
    assert [(status.leased, status.external_bytes) for status in queue_for_gpus(manager)] == [(False, 0)]
    assert NO_PREALLOCATION.items() <= get_worker_environment(manager, [GPU]).items()


def test_gpu_with_undecodable_name_is_found(nvml, create_manager):
    nvml.configure(models={"0": "\xf8"})
    assert get_short_ids(create_manager()) == ["GPU-0"]


def test_old_pynvml_distribution_works(nvml, create_manager, monkeypatch):
    read_memory = nvml.nvmlDeviceGetMemoryInfo
    monkeypatch.setattr(nvml, "nvmlDeviceGetMemoryInfo", lambda handle: read_memory(handle))
    monkeypatch.setattr(nvml, "nvmlDeviceGetUUID", str.encode)
    monkeypatch.setattr(nvml, "nvmlDeviceGetName", lambda handle: b"Old")
    for name in ("nvmlMemory_v2", "nvmlDeviceGetMigMode", "nvmlDeviceGetNumaNodeId"):
        monkeypatch.delattr(nvml, name)
    manager = create_manager()
    assert [(status.id, status.total_bytes) for status in manager.read_statuses()] == [(GPU, 16 * GB)]
    assert get_worker_environment(manager, [GPU])["CUDA_VISIBLE_DEVICES"] == "0"


def test_exclusive_mode_is_not_shareable_and_mig_is_not_combinable(nvml, create_manager):
    nvml.configure(gpu_count=3, compute_modes={"1": 3}, mig_instance_counts={"2": 1})
    flags = [(status.shareable, status.combinable) for status in create_manager().read_statuses()]
    assert flags == [(True, True), (False, True), (True, False)]


def test_gpu_count_selects_first_gpus_and_cannot_exceed_them(nvml, create_manager):
    nvml.configure(gpu_count=2)
    assert (get_short_ids(create_manager(1)), get_short_ids(create_manager(0))) == (["GPU-0"], [])
    with pytest.raises(ValueError, match=r"num_gpus=3.* 2 .*num_gpus=0\.5"):
        create_manager(3)


def test_logical_gpus_have_no_lease_and_pass_at_exit(nvml, create_manager, monkeypatch):
    nvml.configure(errors={"*": nvml.NVML_ERROR_LIBRARY_NOT_FOUND})
    assert create_manager().read_statuses() == create_manager().warnings == []
    first, second = create_manager(2), create_manager(2)
    assert queue_for_gpus(first) == [GpuStatus("0"), GpuStatus("1")]
    assert first.claim(1, ["0"]) and second.claim(1, ["0"])
    release_worker(first, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert get_short_ids(create_manager(2)) == ["4", "6"]


def test_hip_visible_devices_selects_and_isolates_amd_gpus(nvml, create_manager, monkeypatch):
    nvml.configure(errors={"*": nvml.NVML_ERROR_LIBRARY_NOT_FOUND})
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    manager = create_manager(2)
    assert get_worker_environment(manager, ["3"])["HIP_VISIBLE_DEVICES"] == "3"
    assert manager.get_fork_server_environment(False)["HIP_VISIBLE_DEVICES"] == "-1"
    with pytest.raises(ValueError, match="'2,3'"):
        create_manager(3)


def test_broken_driver_warns(nvml, create_manager):
    nvml.configure(errors={"nvmlInit": nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH})
    assert "nvidia-smi" in create_manager().warnings[0]


def test_machine_without_driver_imports_no_module_that_only_gpus_need(run_script):
    source = """
        import ctypes.util, os, sys
        from runtime.machine import memory, resource_limits
        from runtime.machine.gpus.manager import GpuManager
        resource_limits.detect_resource_limits(), GpuManager(None, 1).read_statuses()
        memory.MemoryMeter(1 << 30, os.getpid()).read_memory({}, [], 0)
        print(ctypes.util.find_library("nvidia-ml") or {"pynvml", "psutil", "statistics"} & sys.modules.keys())
    """
    assert run_script(source).stdout.startswith(("set()", "libnvidia"))


@pytest.mark.parametrize("listing", LISTINGS)
def test_barrier_waits_for_delayed_free_and_peak_is_measured(
    nvml, create_manager, start_sleeper, wait_until, listing
):
    nvml.configure(free_delay=0.2, listing=listing)
    nvml.allocate(2 * GB, GPU, start_sleeper().pid)
    manager, worker = create_manager(), start_sleeper()
    assert manager.claim(1, [GPU])
    manager.attach(1, worker.pid, 0.0)
    nvml.allocate(10 * GB, GPU, worker.pid)
    assert manager.read_statuses()[0].external_bytes == 2 * GB
    manager.gpus[GPU].sample_memory(time.monotonic())
    assert manager.gpus[GPU].end_attempt(1, 0.0, succeeded=True, out_of_memory=False) == 10 * GB
    worker.stop()
    manager.release(1, time.monotonic())
    assert wait_until(lambda: manager.poll(time.monotonic())) == {1: None}
    assert nvml.get_used_bytes() == 2 * GB


def test_memory_that_is_never_freed_warns_and_is_not_waited_for_again(nvml, create_manager, start_sleeper):
    nvml.configure(gpu_count=2, free_delay=600)
    manager, worker = create_manager(), start_sleeper()
    assert manager.claim(1, [GPU, SECOND_GPU])
    nvml.allocate(10 * GB, SECOND_GPU, worker.pid)
    worker.stop()
    manager.release(1, now := time.monotonic())
    assert manager.poll(now) == {}
    warning = manager.poll(now + BARRIER_TIMEOUT + 1)[1]
    assert "GPU 1" in warning and "10 GB" in warning
    nvml.allocate(GB, SECOND_GPU, start_sleeper().pid)
    assert [status.external_bytes for status in manager.read_statuses()] == [0, GB]


def test_memory_that_a_fraction_never_frees_is_not_waited_for_after_its_neighbour_ends(
    nvml, create_manager, start_sleeper
):
    nvml.configure(free_delay=600)
    manager, worker = create_manager(), start_sleeper()
    assert manager.claim(1, [GPU], HALF) and manager.claim(2, [GPU], HALF)
    nvml.allocate(10 * GB, GPU, worker.pid)
    worker.stop()
    for worker_id in (1, 2):
        manager.release(worker_id, 0.0)
        assert worker_id in manager.poll(BARRIER_TIMEOUT)
        assert manager.read_statuses()[0].external_bytes == 0
    nvml.free_all()
    manager.read_statuses()
    nvml.configure(listing="nothing")
    nvml.allocate(9 * GB, GPU, start_sleeper().pid)
    assert manager.read_statuses()[0].external_bytes == 9 * GB


def test_page_cache_in_numa_gpu_memory_is_ignored(nvml, create_manager, start_sleeper):
    nvml.configure(is_numa_node=True, free_delay=600)
    manager, worker = create_manager(), start_sleeper()
    assert manager.claim(1, [GPU])
    nvml.allocate(10 * GB, GPU, worker.pid)
    worker.stop()
    release_worker(manager, 1)
    assert create_manager().read_statuses()[0].external_bytes == 0


def test_unresponsive_gpu_is_waited_for_once(nvml, create_manager):
    manager = create_manager()
    manager.read_statuses()
    assert manager.claim(1, [GPU])
    nvml.configure(errors={"*": nvml.NVML_ERROR_UNKNOWN})
    manager.release(1, now := time.monotonic())
    assert manager.poll(now) == {}
    assert "cannot be read" in manager.poll(now + BARRIER_TIMEOUT + 1)[1]
    assert manager.read_statuses()[0].total_bytes == 16 * GB and manager.claim(2, [GPU])
    release_worker(manager, 2)


def test_external_holder_is_named_and_driver_and_its_ancestors_are_not_external(
    nvml, create_manager, start_sleeper
):
    nvml.configure(gpu_count=3)
    external = start_sleeper("train\x1b[2J")
    for index, pid in enumerate([external.pid, os.getpid(), os.getppid()]):
        nvml.allocate(9 * GB, nvml.get_uuid(index), pid)
    description = f"pid {external.pid} (train?[2J 600) of user {psutil.Process().username()}"
    statuses = create_manager().read_statuses()
    assert [(status.holder, status.external_bytes, status.driver_bytes) for status in statuses] == [
        (description, 9 * GB, 0),
        ("", 0, 9 * GB),
        ("", 0, 9 * GB),
    ]


@pytest.mark.parametrize("listing", ["nothing", "host pids"])
@pytest.mark.parametrize(
    ("maps", "expected"), [(b"/dev/nvidia-uvm", (0, 12 * GB)), (b"/lib/libcuda.so.1", (12 * GB, 0))]
)
def test_unlisted_memory_is_the_drivers_if_it_has_a_cuda_context(
    nvml, create_manager, monkeypatch, listing, maps, expected
):
    nvml.configure(listing=listing)
    nvml.allocate(12 * GB, GPU)
    monkeypatch.setattr(attribution, "CONTROL_DEVICE", os.devnull)
    monkeypatch.setattr(attribution, "read_file", lambda path: maps)
    [status] = create_manager().read_statuses()
    assert (status.external_bytes, status.driver_bytes) == expected


def test_memory_with_unknown_holder_is_external_until_timeout(nvml, create_manager):
    nvml.configure(listing="nothing")
    nvml.allocate(12 * GB, GPU)
    gpu = create_manager().gpus[GPU]
    assert [gpu.read_status(now).external_bytes for now in (1.0, 600.0, 602.0)] == [12 * GB, 12 * GB, 0]


def test_preallocation_is_disabled_only_on_a_shared_gpu(nvml, create_manager):
    manager = create_manager()
    assert not NO_PREALLOCATION.keys() & get_worker_environment(manager, [GPU]).keys()
    assert NO_PREALLOCATION.items() <= get_worker_environment(manager, [GPU], HALF).items()
    inherited = dict.fromkeys(NO_PREALLOCATION, "user's value")
    assert not NO_PREALLOCATION.keys() & get_worker_environment(manager, [GPU], HALF, inherited).keys()
    nvml.allocate(GB, GPU)
    assert NO_PREALLOCATION.items() <= get_worker_environment(manager, [GPU]).items()


def test_small_changes_do_not_change_the_status(nvml, create_manager, start_sleeper):
    manager = create_manager()
    before = manager.read_statuses()
    nvml.allocate(3 << 20, GPU, start_sleeper().pid)
    assert manager.read_statuses() == before == [GpuStatus(GPU, 16 * GB)]


def test_graphics_process_is_named_and_does_not_delay_the_barrier(nvml, create_manager, start_sleeper):
    browser, manager = start_sleeper("browser"), create_manager()
    nvml.configure(graphics_pids=[browser.pid])
    assert manager.claim(1, [GPU])
    nvml.allocate(GB, GPU, browser.pid)
    release_worker(manager, 1)
    assert f"pid {browser.pid} " in manager.read_statuses()[0].holder


def test_failed_claim_holds_no_lease(nvml, create_manager, start_sleeper):
    nvml.configure(gpu_count=2)
    script = start_sleeper()
    first, second = create_manager(driver_pid=script.pid), create_manager()
    assert first.claim(1, [SECOND_GPU])
    assert not second.claim(1, [GPU, SECOND_GPU])
    assert [status.leased for status in first.read_statuses()] == [False, False]
    assert second.read_statuses()[1].leased and f"pid {script.pid} " in second.read_statuses()[1].holder


def test_lease_is_released_with_the_last_allocation(create_manager):
    first, second = create_manager(), create_manager()
    assert first.claim(1, [GPU], HALF) and first.claim(2, [GPU], HALF)
    release_worker(first, 1)
    assert not second.claim(1, [GPU])
    release_worker(first, 2)
    assert second.claim(1, [GPU])


def test_three_runs_get_the_lease_in_round_robin_order(create_manager):
    managers, order = [create_manager() for _ in range(3)], []
    for worker_id in range(9):
        [holder] = [manager for manager in managers if not queue_for_gpus(manager)[0].leased]
        assert holder.claim(worker_id, [GPU])
        order.append(managers.index(holder))
        assert all(queue_for_gpus(manager)[0].leased for manager in managers if manager is not holder)
        release_worker(holder, worker_id)
        assert not holder.claim(worker_id, [GPU])
    assert order == [0, 1, 2] * 3


def test_waiter_that_skips_its_turn_or_is_suspended_blocks_no_other_run(create_manager):
    idle, busy = create_manager(), create_manager()
    queue_for_gpus(idle)
    assert queue_for_gpus(busy)[0].leased
    queue_for_gpus(idle)
    assert busy.claim(1, [GPU]) and queue_for_gpus(idle)[0].leased
    release_worker(busy, 1)
    third = Lease(GPU, 1)
    assert not third.acquire(0.0) and third.acquire(lease.TURN_TIMEOUT + 0.1)
    third.close()


def test_runs_that_each_need_two_gpus_are_not_offered_one_each(nvml, create_manager):
    nvml.configure(gpu_count=2)
    first, second = create_manager(), create_manager()
    assert first.claim(1, [GPU]) and second.claim(1, [SECOND_GPU])
    queue_for_gpus(first), queue_for_gpus(second)
    release_worker(first, 1), release_worker(second, 1)
    offers = [[not status.leased for status in queue_for_gpus(manager)] for manager in (first, second) * 3]
    assert [True, True] in offers


def test_overlapping_fractions_yield_the_lease_unless_one_is_long_lived(create_manager, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    busy, waiting = create_manager(), create_manager()
    assert busy.claim(1, [GPU], HALF) and queue_for_gpus(waiting)[0].leased
    assert not queue_for_gpus(busy)[0].leased and busy.claim(2, [GPU], HALF)
    clock[0] += 60
    release_worker(busy, 1)
    assert queue_for_gpus(busy)[0].leased
    clock[0] += 61
    assert not queue_for_gpus(busy)[0].leased


def test_lease_is_released_when_its_holder_is_killed(create_manager, launch_script):
    holder = launch_script(f"""
        import time
        from runtime.machine.gpus.manager import GpuManager
        manager = GpuManager(None, 1)
        print(manager.claim(1, ["{GPU}"]), flush=True)
        time.sleep(600)
    """)
    assert holder.stdout.readline() == "True\n"
    manager = create_manager()
    assert not manager.claim(1, [GPU])
    holder.kill()
    holder.wait()
    assert manager.claim(1, [GPU])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_lease_excludes_another_user(monkeypatch, run_script):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o1777)
        monkeypatch.setenv("NESTUNE_LEASES", directory)
        source = """
            import os
            from runtime.machine.gpus.lease import Lease
            os.umask(0o077)
            os.seteuid(60001)
            first = Lease("GPU-0", 11)
            os.seteuid(0), os.seteuid(60002)
            second = Lease("GPU-0", 22)
            print(first.acquire(0), second.acquire(0), second.get_holder_pid(), first.release(), second.acquire(0))
        """
        assert run_script(source).stdout == "True False 11 None True\n"


@pytest.mark.parametrize("create_entry", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_link_or_pipe_as_lease_file_is_refused(create_manager, tmp_path, create_entry):
    private_file = tmp_path / "private"
    private_file.write_text("content")
    private_file.chmod(0o600)
    (tmp_path / "leases").mkdir()
    create_entry(private_file, tmp_path / "leases" / f"nestune-{GPU}.lease")
    manager = create_manager()
    assert "NESTUNE_LEASES" in manager.warnings[0] and manager.claim(1, [GPU])
    assert (private_file.read_text(), stat.S_IMODE(private_file.stat().st_mode)) == ("content", 0o600)


@pytest.mark.parametrize(("offset", "length"), [(0, 0), (0, 1 << 31), (0, 1 << 62), (5, 0)])
def test_arbitrary_lock_on_lease_file_only_causes_a_wait(create_manager, tmp_path, offset, length):
    manager = create_manager()
    with open(tmp_path / "leases" / f"nestune-{GPU}.lease", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, length, offset)
        [status] = queue_for_gpus(manager)
        assert status.leased and "another script" in status.holder and not manager.claim(1, [GPU])
    assert manager.claim(1, [GPU])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("statement", "is_acquired"),
    [
        ("os.symlink(private_path, path)", False),
        ("os.mkfifo(path, 0o666)", False),
        ("os.mkdir(path)", False),
        ("open(path, 'w').close(), os.chmod(path, 0)", False),
        ("os.chmod(lease_directory, 0o700)", False),
        ("open(path, 'w').truncate(1 << 40)", True),
    ],
)
def test_lease_path_prepared_by_another_user_can_only_disable_the_lease(run_script, statement, is_acquired):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o1777)
        source = f"""
            import os
            from runtime.machine.gpus.lease import Lease
            lease_directory, private_path = os.environ["NESTUNE_LEASES"], "{directory}/private"
            path = lease_directory + "/nestune-GPU-0.lease"
            os.umask(0), os.seteuid(60001), os.mkdir(lease_directory)
            {statement}
            os.seteuid(0), os.seteuid(60002), os.umask(0o077)
            open(private_path, "w").close()
            before = os.stat(private_path)
            try:
                print(Lease("GPU-0", 1).acquire(0))
            except OSError:
                print(False)
            assert os.stat(private_path) == before and os.umask(0) == 0o077
        """
        assert run_script(source, env={"NESTUNE_LEASES": f"{directory}/leases"}).stdout == f"{is_acquired}\n"


def test_lease_survives_replacement_of_its_file(create_manager, tmp_path):
    first = create_manager()
    path = tmp_path / "leases" / f"nestune-{GPU}.lease"
    path.unlink()
    path.write_bytes(b"\xff\x1b[2J")
    second = create_manager()
    assert first.claim(1, [GPU]) and not second.claim(1, [GPU])
    assert "\x1b" not in second.read_statuses()[0].holder
