"""Another user of the machine can't reach a run or read its objects."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import runtime as ray

OTHER_UID = 54_321


requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user takes root")


def get_node_process():
    return psutil.Process(next(entry["pid"] for entry in ray.state()["processes"] if entry["role"] == "node"))


def test_run_directory_is_private(two_cpus):
    directory = get_node_process().cwd()
    assert stat.S_ISSOCK(os.stat(f"{directory}/socket").st_mode)
    assert stat.S_IMODE(os.stat(directory).st_mode) == 0o700


@requires_root
def test_other_user_can_read_neither_socket_nor_objects(start_runtime, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        monkeypatch.setenv("TMPDIR", shared)
        start_runtime(object_store_memory="3MB")
        retained = [ray.put(b"secret" * 300_000) for _ in range(2)]
        directory, files = Path(get_node_process().cwd()), Path(f"/proc/{get_node_process().pid}/fd")
        in_memory = [file for file in files.iterdir() if "nestune-object" in os.path.realpath(file)]
        paths = [directory / "socket", *directory.glob("object-*"), *in_memory]
        assert len(paths) == 1 + len(retained)
        for path in paths:
            assert subprocess.run(["test", "-r", path]).returncode == 0
            assert (
                subprocess.run(["test", "-r", path], user=OTHER_UID, group=OTHER_UID, cwd="/").returncode == 1
            )
        ray.shutdown()


@requires_root
def test_run_directory_of_other_user_is_not_listed(two_cpus):
    def is_listed():
        return os.getpid() in [run["driver"]["pid"] for run in ray.live_runs()]

    assert is_listed()
    os.chown(get_node_process().cwd(), OTHER_UID, OTHER_UID)
    assert not is_listed()


def test_listing_runs_deletes_only_its_own_dead_links(tmp_path, monkeypatch):
    monkeypatch.setenv("NESTUNE_CACHE", str(tmp_path))
    runs = tmp_path / "runs" / os.uname().nodename
    runs.mkdir(parents=True)
    (runs / "thesis.tex").touch()
    for name in ("shortcut", "nestune-run-dead"):
        (runs / name).symlink_to(tmp_path / "missing")
    assert ray.live_runs() == []
    assert sorted(os.listdir(runs)) == ["shortcut", "thesis.tex"]
