"""Object lifetimes, shared memory and spilling."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import runtime as ray

MB = 1 << 20


def list_stored_objects():
    return [entry for entry in ray.state()["objects"] if entry["kind"] in ("put", "result", "yielded")]


def find_mapping(array):
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= array.ctypes.data < high:
                return line


def test_large_array_is_mapped_copy_on_write(two_cpus):
    ref = ray.put(np.zeros(MB))
    own_copy = ray.get(ref)
    assert "nestune-object" in find_mapping(own_copy)
    own_copy += 1
    assert (ray.get(ray.remote(np.sum).remote(ref)), ray.get(ref).sum()) == (0, 0)
    del ref
    assert not list_stored_objects()
    assert own_copy.sum() == MB


def test_references_are_counted_in_every_container(two_cpus, wait_until):
    @ray.remote
    class Holder:
        def hold_references(self, refs):
            self.refs = refs

    def make_closure(ref):
        return ray.remote(lambda: ray.get(ref))

    holder, outer, function = Holder.remote(), ray.put([ray.put("inner")]), make_closure(ray.put("closure"))
    ray.get(holder.hold_references.remote([ray.put("state")]))
    returned = ray.get(ray.remote(lambda: [ray.put("returned")]).options(max_calls=1).remote())
    assert [ray.get(ray.get(outer)[0]), ray.get(function.remote()), ray.get(returned[0])] == [
        "inner", "closure", "returned",
    ]  # fmt: skip
    assert len(list_stored_objects()) == 5
    del outer, function, returned
    wait_until(lambda: len(list_stored_objects()) == 1)
    [remaining] = list_stored_objects()
    assert remaining["holders"][0].startswith("actor Holder")
    assert remaining["created_at"].startswith(__file__)
    ray.kill(holder)
    wait_until(lambda: not list_stored_objects())


def test_100_000_live_objects(two_cpus):
    refs = [ray.put(i) for i in range(100_000)]
    assert ray.get(ray.remote(lambda refs: sum(ray.get(refs))).remote(refs)) == sum(range(100_000))


def test_more_large_objects_than_open_files(run_script):
    run_script("""
        import resource, numpy as np, runtime as ray
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
        refs = [ray.put(np.full(5000, i)) for i in range(1500)]
        assert [array[0] for array in ray.get(refs)] == list(range(1500))
        assert ray.get(ray.remote(lambda *arrays: sum(a[0] for a in arrays)).remote(*refs[:300])) == sum(range(300))
    """)


def test_objects_spill_past_the_limit_and_spill_files_are_deleted(start_runtime):
    start_runtime(num_cpus=1, object_store_memory="20MB")
    refs = [ray.put(np.full(MB, i, dtype=float)) for i in range(6)]
    store = ray.state()["store"]
    assert store["in_memory"] <= 20 * MB < store["on_disk"]
    assert ray.get([ray.remote(np.mean).remote(ref) for ref in refs]) == list(range(6))
    del refs
    assert ray.state()["store"]["on_disk"] == 0


def can_mount():
    return (
        shutil.which("unshare")
        and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    )


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")
def test_small_dev_shm_suffices_and_full_disk_raises(run_script, tmp_path):
    (tmp_path / "disk").mkdir()
    source = """
        import ctypes, os, subprocess
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        subprocess.run("mount --make-rprivate / && mount -t tmpfs -o size=64m none /dev/shm", shell=True, check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", os.environ["TMPDIR"]], check=True)
        import numpy as np, pytest, runtime as ray
        ray.init(object_store_memory="120MB")
        retained = ray.put(np.ones(100 << 17))
        with pytest.raises(ray.exceptions.ObjectStoreFullError, match="No space left"):
            ray.put(np.ones(50 << 17))
        with pytest.raises(ray.exceptions.ObjectStoreFullError, match="No space left"):
            ray.get(ray.remote(np.ones).remote(50 << 17))
        assert ray.get(retained).sum() == 100 << 17
    """
    run_script(source, env={"TMPDIR": os.fspath(tmp_path / "disk")})


def test_queued_actor_arguments_can_be_spilled(start_runtime):
    @ray.remote
    class Slow:
        def take_array(self, array):
            return sum("nestune-object" in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())

    start_runtime(num_cpus=1, object_store_memory="4MB")
    slow = Slow.remote()
    # The running call and the next one hold an argument each, and the previous call's may still be open.
    assert max(ray.get([slow.take_array.remote(np.ones(MB, "uint8")) for _ in range(30)])) <= 3


def test_call_site_skips_runtime_frames(two_cpus):
    queue = ray.util.queue.Queue()
    assert [entry["created_at"].rpartition(":")[0] for entry in ray.state()["actors"]] == [__file__]
    assert queue.empty()
