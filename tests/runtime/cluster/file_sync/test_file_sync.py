"""No file that a task writes on a machine without the driver's directories is lost silently."""

import errno
import os
import socket
import stat
import subprocess
import time
from pathlib import Path

import pytest

import runtime as ray
import tuner as tune
from runtime.cluster.file_sync.receiver import TreeReceiver
from runtime.cluster.file_sync.replica import Replica
from runtime.cluster.file_sync.stream import FileEntry, LinkEntry, Stream, UnreadableEntry
from runtime.cluster.file_sync.unowned_replicas import UnownedReplicas


@pytest.fixture
def driver_directory(cluster, request, monkeypatch):
    """The working directory, which no worker has."""
    ray.init(cluster, ignore_reinit_error=True)
    (directory := cluster.private_directory / request.node.name).mkdir()
    monkeypatch.chdir(directory)
    return directory


def run_fit(trainable, driver_directory, space=None, **run):
    run = tune.RunConfig(storage_path=driver_directory / "results", verbose=0, **run)
    return tune.Tuner(trainable, param_space=space or {}, run_config=run).fit()


def receive_entries(top, entries, is_truncated=False):
    """Send `entries` to a receiver for `top`, and return the paths that it has refused."""
    receiver_socket, sender_socket = socket.socketpair()
    with receiver_socket, sender_socket:
        sender, receiver = Stream(sender_socket), TreeReceiver("", str(top))
        for entry in entries:
            for message in [entry, *([b"x", b""] if isinstance(entry, FileEntry) else [])]:
                sender.send(message)
        if is_truncated:
            sender_socket.shutdown(socket.SHUT_WR)
        else:
            sender.send(None)
        receiver.receive_entries(Stream(receiver_socket))
    return list(receiver.errors)


def make_file_entry(path, mode=0o644, offset=0):
    return FileEntry(str(path), mode=mode, offset=offset)


def test_truncated_transfer_writes_nothing(tmp_path):
    entries = [make_file_entry(tmp_path / "checkpoint/a"), make_file_entry(tmp_path / "params")]
    with pytest.raises(ConnectionError):
        receive_entries(tmp_path, entries, is_truncated=True)
    assert os.listdir(tmp_path) == []


def test_new_directory_with_an_unreadable_file_is_not_created(tmp_path):
    unreadable = UnreadableEntry(f"{tmp_path}/checkpoint/b", error=OSError(errno.EACCES, "denied"))
    entries = [make_file_entry(tmp_path / "checkpoint/a"), make_file_entry(tmp_path / "params"), unreadable]
    assert receive_entries(tmp_path, entries) == [unreadable.path]
    assert os.listdir(tmp_path) == ["params"]


def test_entries_are_never_written_outside_their_directory(tmp_path):
    (top := tmp_path / "top").mkdir()
    (outside := tmp_path / "top-not").mkdir()
    (outside / "old").write_text("old")
    links = [LinkEntry(f"{top}/out", target=str(outside)), LinkEntry(f"{top}/log", target=f"{outside}/old")]
    paths = [f"{outside}/a", f"{top}/../top-not/a", "relative", f"{top}/out/a", f"{top}/out/deep/a"]
    files = [make_file_entry(path) for path in paths]
    assert receive_entries(top, links + files) == paths
    assert receive_entries(top, links) == []
    assert receive_entries(top, [*files, make_file_entry(top / "log", offset=1)]) == [*paths, f"{top}/log"]
    assert receive_entries(top, [make_file_entry(top / "log"), make_file_entry(top / "tool", 0o4755)]) == []
    assert not (top / "tool").stat().st_mode & stat.S_ISUID
    assert os.listdir(outside) == ["old"] and (outside / "old").read_text() == "old"

    (top / "own").symlink_to(outside)
    assert receive_entries(top, [make_file_entry(top / "own/a")]) == [] and (outside / "a").exists()


@pytest.mark.parametrize("kind", ["link", "directory"])
def test_path_that_another_user_creates_under_a_replica_name_is_ignored(tmp_path, kind):
    if kind == "directory" and os.geteuid():
        pytest.skip("only root can give a directory to another user")
    foreign, ours = tmp_path / "nestune-run-a", tmp_path / "nestune-run-b"
    unowned = UnownedReplicas(str(tmp_path / "own"))
    unowned.watch([str(foreign), str(ours)])
    if kind == "link":
        foreign.symlink_to(tmp_path)
    for directory in (foreign, ours):
        (directory / "replicas/7").mkdir(parents=True)
    if kind == "directory":
        os.chown(foreign, 60001, 60001)
    assert unowned.find_roots(()) == [f"{ours}/replicas/7"] and stat.S_IMODE(ours.stat().st_mode) == 0o700
    unowned.remove_all()
    assert (foreign / "replicas/7").exists() and not ours.exists()


def test_replica_that_cannot_be_scanned_counts_as_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replica = Replica(str(tmp_path))
    assert not replica.has_changed_files()
    for _ in range(20):  # Exceeds PATH_MAX. Unlike a missing permission, that stops root too.
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    assert replica.has_changed_files()


def test_task_files_arrive_before_its_result(driver_directory):
    @ray.remote
    def write_file(name):
        Path(name).write_text("relative")
        os.makedirs(replica := ray.files.local(str(driver_directory / "out")), exist_ok=True)
        Path(replica, name).write_text("not pushed")

    for name in "ab":
        ray.get(write_file.remote(name))
        assert ((driver_directory / name).read_text(), (driver_directory / "out" / name).read_text()) == (
            "relative",
            "not pushed",
        )


def test_files_that_cannot_be_copied_fail_their_trial(driver_directory):
    def train(config):
        Path("small").write_text("kept")
        Path("final.pt").write_text("x")
        return config["result"]

    def train_with_conflict(config):
        other = Path(ray.files.home(os.getcwd()))
        ray.get(ray.remote(create_conflict).options(num_cpus=0).remote(str(other)))
        return train(config)

    def create_conflict(directory):
        os.makedirs(f"{(replica := ray.files.local(directory))}/final.pt")
        ray.files.push(replica)

    for result in run_fit(train_with_conflict, driver_directory, {"result": tune.grid_search([None, 1])}):
        assert f"{result.path}/final.pt could not be copied" in str(result.error)
        assert Path(result.path, "small").read_text() == "kept"


def test_files_beside_the_trial_directory_are_kept_and_reported_paths_are_driver_paths(driver_directory):
    def write_file(directory):
        os.makedirs(replica := ray.files.local(directory), exist_ok=True)
        Path(replica, "from-task").touch()
        ray.files.push(replica)

    def train(config):
        directory = Path(tune.get_context().get_trial_dir())
        Path(f"relative-{config['x']}").write_text("r")
        with open(directory.parent / "shared", "a") as file:
            file.write(str(config["x"]))
        (directory / "model").write_text("m")
        (directory / "best").symlink_to(directory / "model")
        ray.get(ray.remote(write_file).options(num_cpus=0).remote(str(directory)))
        return {"saved": {"model": directory / "model"}}

    results = run_fit(train, driver_directory, {"x": tune.grid_search([1, 2, 3])}, chdir=False)
    assert not results.errors
    for result in results:
        assert (
            result.metrics["saved"]["model"] == os.readlink(f"{result.path}/best") == f"{result.path}/model"
        )
        assert (driver_directory / f"relative-{result.config['x']}").exists() and Path(
            result.path, "from-task"
        ).exists()
    assert sorted(path.read_text() for path in Path(results.experiment_path).glob("shared*")) == list("123")
    assert len(list(driver_directory.rglob("*.replaced-*"))) == 2
    assert ray.files.home("/tmp/nestune-run-other/replicas/7/a/b") == "/a/b"


def test_checkpoint_is_not_confused_with_a_local_directory_of_the_same_path(driver_directory):
    def make_checkpoint(directory, text):
        os.makedirs(directory, exist_ok=True)
        Path(directory, "w").write_text(text)
        return tune.Checkpoint(directory)

    @ray.remote
    def read_checkpoint(checkpoint):
        local_checkpoint = make_checkpoint(checkpoint.path, "the worker's")
        checkpoint.update_metadata({"tested": True})
        with checkpoint.as_directory() as directory:
            return (
                Path(directory, "w").read_text(),
                local_checkpoint,
                make_checkpoint(ray.files.local(str(driver_directory / "new")), "new"),
            )

    checkpoint = make_checkpoint(driver_directory / "saved", "the driver's")
    checkpoint.set_metadata({"epoch": 3})
    text, local_checkpoint, new = ray.get(read_checkpoint.remote(checkpoint))
    assert text == "the driver's" and checkpoint.get_metadata() == {"epoch": 3, "tested": True}
    assert Path(new.path, "w").read_text() == "new"
    with pytest.raises(FileNotFoundError, match="was created on the machine"):
        local_checkpoint.to_directory()


def test_command_gets_its_script_and_inputs(driver_directory):
    Path("helper.py").write_text("factor = 2")
    Path("data").write_text("21")
    Path("train.py").write_text(
        "import helper, sys; open('out', 'w'); print('a', helper.factor * int(open(sys.argv[1]).read()))"
    )
    (result,) = run_fit(
        tune.command(["python", "train.py", driver_directory / "data"], {"a": r"a (\d+)"}), driver_directory
    )
    assert result.metrics["a"] == 42 and Path(result.path, "workdir/out").exists()


def test_trial_directory_can_be_passed_on_as_a_string(cluster, driver_directory, tmp_path):
    def write_file(directory):
        (tmp_path / "began").touch()
        subprocess.run(["mkdir", "-p", f"{directory}/plots"], check=True)
        Path(directory, "plots/task").write_text(ray.util.get_node_ip_address())

    @ray.remote(num_cpus=1)
    class CpuHolder:
        def run(self, command):
            subprocess.run(command, shell=True, check=True)

    def train(config):
        directory = os.getcwd()
        task = ray.remote(write_file).remote(directory)
        while not (tmp_path / "began").exists():  # It keeps its CPU, so the task goes to the other machine.
            time.sleep(0.01)
        ray.get(task)
        return {"command": f"mkdir -p {directory} && touch {directory}/late"}

    (result,) = run_fit(train, driver_directory)
    assert Path(result.path, "plots/task").read_text() != result.metrics["node_ip"]

    holders = [CpuHolder.remote() for _ in cluster.machines]
    for number, holder in enumerate(holders):  # On its own machine too, now that its process has ended.
        ray.get(holder.run.remote(f"{result.metrics['command']}{number}"))
        assert Path(result.path, f"late{number}").exists()
    ray.shutdown()
    assert not any(machine.get_run_directories() for machine in cluster.machines)


def test_stopped_trial_whose_last_files_are_lost_fails(cluster, driver_directory, tmp_path):
    def train(config):
        try:
            tune.report({"score": 1})
        finally:
            Path("model").write_text("m")
            (tmp_path / "ending").touch()
            time.sleep(600)

    class StopThenKill(tune.Stopper):
        victim = None

        def __call__(self, trial_id, result):
            self.victim = cluster.get_machine(result["node_ip"])
            return True

        def stop_all(self):
            if (marker := tmp_path / "ending").exists():
                marker.unlink()
                self.victim.kill()
            return False

    (result,) = run_fit(train, driver_directory, stop=StopThenKill())
    assert "killed after it was told to stop" in str(result.error) and result.metrics["score"] == 1


def test_trial_is_not_finished_until_its_files_have_arrived(cluster, driver_directory, tmp_path):
    def train(config):
        if not (attempt := ray.get_runtime_context().attempt_number):

            def block_forever(*_, **__):
                (tmp_path / "pushing").write_text(ray.util.get_node_ip_address())
                os.read(os.pipe()[0], 1)

            ray.files.push = block_forever
        Path("model").write_text("m")
        return {"attempt": attempt}

    class Kill(tune.Stopper):
        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            if (marker := tmp_path / "pushing").exists() and (ip := marker.read_text()):
                marker.unlink()
                cluster.get_machine(ip).kill()
            return False

    (result,) = run_fit(train, driver_directory, stop=Kill())
    assert result.metrics["attempt"] == 1 and Path(result.path, "model").exists()
