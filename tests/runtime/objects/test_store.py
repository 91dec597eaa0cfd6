import os
import pickle

import pytest

from runtime.exceptions import ObjectLostError
from runtime.objects.segments import Segment
from runtime.objects.store import Store


def create_segment(store, content):
    segment = Segment.write([pickle.dumps(content)], [])
    store.admit(segment)
    return segment


def read_duplicate(segment):
    return pickle.loads(Segment(segment.duplicate(), segment.size).read()[0])


def test_store_spills_oldest_segment_and_removes_its_file(tmp_path):
    store = Store(limit=500_000, max_open_files=10, spill_directory=str(tmp_path))
    old_segment, new_segment = (create_segment(store, bytes([index]) * 300_000) for index in range(2))
    assert (store.on_disk, store.in_memory, new_segment.path) == (old_segment.size, new_segment.size, None)
    assert read_duplicate(old_segment) == bytes(300_000)
    del old_segment
    assert (store.on_disk, os.listdir(tmp_path)) == (0, [])


@pytest.mark.parametrize("damage_file", [os.remove, lambda path: os.truncate(path, 100)])
def test_damaged_spill_file_raises_object_lost_error(tmp_path, damage_file):
    segment = create_segment(Store(limit=0, max_open_files=10, spill_directory=str(tmp_path)), bytes(300_000))
    damage_file(segment.path)
    with pytest.raises(ObjectLostError, match="object-0"):
        read_duplicate(segment)


def test_run_continues_after_spill_file_is_deleted(run_script, tmp_path):
    source = """
        import glob, os, tempfile, pytest, runtime as ray
        ray.init(object_store_memory="1MB")
        reference = ray.put(bytes(2_000_000))
        [path] = glob.glob(f"{tempfile.gettempdir()}/nestune*/object-*")
        os.remove(path)
        for lost_reference in (reference, ray.remote(len).remote(reference)):
            with pytest.raises(ray.exceptions.ObjectLostError):
                ray.get(lost_reference)
        assert ray.get(ray.remote(len).remote("ok")) == 2
    """
    run_script(source, env={"TMPDIR": str(tmp_path)})
