"""Runs without Linux's facilities: `like_macos` removes them from every process."""

import inspect
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from process_status import is_running

from runtime.system import linux, portable


@pytest.fixture(autouse=True)
def temporary_directory(monkeypatch, tmp_path):
    directory = tmp_path / ("too long for a socket " * 5)
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("like_macos")), prepend=os.pathsep)
    return directory


def test_linux_and_portable_have_the_same_signatures():
    assert linux.__all__ == portable.__all__
    for name in linux.__all__:
        linux_member, portable_member = getattr(linux, name), getattr(portable, name)
        if inspect.isfunction(linux_member):
            assert [*inspect.signature(linux_member).parameters] == [
                *inspect.signature(portable_member).parameters
            ]


def test_objects_are_shared_without_os_memfd_create(run_script, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    run_script("""
        import os
        vars(os).pop("memfd_create", None)
        from runtime.objects.segments import Segment
        segment = Segment.write([b"x" * 300_000], [])
        assert segment.read()[0] == b"x" * 300_000 and not os.get_inheritable(segment.fd)
        assert os.readlink(f"/dev/fd/{segment.fd}").startswith("/memfd:nestune-object")
    """)


def test_tasks_actors_and_objects(run_script, tmp_path, temporary_directory):
    (tmp_path / "model.py").write_text("VERSION = 1")
    result = run_script("""
        import contextlib, os, select, subprocess, sys, time, psutil, runtime as ray
        from runtime.exceptions import *
        assert not hasattr(select, "epoll")
        ray.init(num_cpus=2, object_store_memory="3MB")

        def raises_error(error, ref):
            try:
                ray.get(ref)
            except error:
                return True

        @ray.remote(max_calls=1)
        def inspect_worker():
            loaded = "colorsys" in sys.modules
            import colorsys, model
            print("hello")
            bytearray(b"x") * (80 << 20)
            assert ray.peak_memory() > 70 << 20
            assert psutil.Process().cmdline() != psutil.Process().parent().cmdline()
            return loaded, model.VERSION, subprocess.Popen(["sleep", "600"], start_new_session=True).pid

        ref = inspect_worker.remote()
        with open("model.py", "w") as file:
            file.write("VERSION = 2")
        loaded, version, orphan_pid = ray.get(ref)
        assert (loaded, version) == (False, 1)
        with contextlib.suppress(psutil.NoSuchProcess):
            assert psutil.Process(orphan_pid).status() == psutil.STATUS_ZOMBIE

        @ray.remote(max_restarts=1)
        class Echo:
            def echo(self, value):
                return value
            def inheritable(self, *values):
                return [fd for fd in range(999) if os.path.exists(f"/dev/fd/{fd}") and os.get_inheritable(fd)]

        actor = Echo.remote()
        # More than the socket's buffer, the store and the limit of 256 descriptors can hold.
        values = [os.urandom(size) for size in (10, 9_000, 29_000, 200_000) * 5 + (4_000_000,)]
        assert ray.get([actor.echo.remote(value) for value in values]) == values
        refs = [ray.put(values[3]) for _ in range(300)]
        assert ray.get(refs) == [values[3]] * 300
        assert ray.get(actor.inheritable.remote(*refs)) == [0, 1, 2]
        [run] = [run for run in ray.live_runs() if run["driver"]["pid"] == os.getpid()]
        assert run["store"]["on_disk"] > 0
        ray.kill(actor)
        assert raises_error(RayActorError, actor.echo.remote(1))

        sleep = ray.remote(max_calls=1)(lambda: time.sleep(600))
        assert raises_error(TaskTimeoutError, sleep.options(timeout=0.1).remote())
        inbox = ray.Inbox()
        starting = sleep.options(inbox=inbox).remote()
        assert inbox.get().kind == "started"
        ray.cancel(starting)
        assert raises_error(TaskCancelledError, starting)
    """)
    assert result.stdout.endswith(") hello\n") and not result.stderr
    assert not os.listdir(temporary_directory)


def test_task_is_charged_for_heap_but_not_mapped_objects(run_script):
    run_script("""
        import pickle, time, runtime as ray

        class Mapped:
            def __reduce_ex__(self, protocol):
                return memoryview, (pickle.PickleBuffer(bytearray(150 << 20)),)

        @ray.remote(memory="100MB", max_retries=0)
        def use(data):
            sum(data[::4096])
            time.sleep(0.5)
            open("read", "w").close()
            own = bytearray(b"x") * (150 << 20)
            time.sleep(600)

        try:
            ray.get(use.remote(Mapped()))
        except ray.exceptions.OutOfMemoryError:
            open("read").close()
    """)


def test_interrupted_send_leaves_no_partial_frame(run_script):
    run_script("""
        import signal, socket, time
        from threading import Thread, get_ident
        from runtime.protocol import wire
        from runtime.protocol.messages import CONSOLE_DECODER, WriteOutput

        sender, receiver = socket.socketpair()
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        main, received = get_ident(), []

        def read():
            receiver.recv(1, socket.MSG_PEEK)  # The sender has begun, and can't finish before this reads.
            signal.pthread_kill(main, signal.SIGUSR1)
            time.sleep(0.05)
            received.append(wire.receive_first_message(receiver, CONSOLE_DECODER))

        reader = Thread(target=read)
        reader.start()
        try:
            wire.send(sender, [WriteOutput("stdout", "x" * 29_000)])
        except KeyboardInterrupt:
            sender.close()
            reader.join()
        assert received == [WriteOutput("stdout", "x" * 29_000)]
    """)


@pytest.mark.parametrize("victim", ["driver", "node", "template", "worker"])
def test_killing_any_process_leaves_no_orphans_or_files(
    launch_script, wait_until, temporary_directory, victim
):
    driver = launch_script("""
        import json, subprocess, time, runtime as ray

        @ray.remote
        class Busy:
            def leave_orphans(self):
                popen_options = {"no marker": {"env": {}}, "own session": {"start_new_session": True}}
                command = "trap '' TERM; /bin/sleep 600 >/dev/null & echo $!"
                return {
                    name: int(subprocess.check_output(command, shell=True, **options))
                    for name, options in popen_options.items()
                }

            def work(self):
                time.sleep(600)

        busy = Busy.remote()
        pids = ray.get(busy.leave_orphans.remote())
        ref = busy.work.remote()
        print(json.dumps(pids | {process["role"]: process["pid"] for process in ray.state()["processes"]}), flush=True)
        ray.get(ref)
    """)
    pids = json.loads(driver.stdout.readline())
    os.kill(pids[victim], signal.SIGKILL)
    assert driver.wait() != 0
    wait_until(lambda: not any(map(is_running, pids.values())))
    assert not os.listdir(temporary_directory)


def test_nested_fit_resumes_after_driver_is_killed(run_script, launch_script, wait_until, tmp_path):
    source = """
        import os, sys, time, runtime as ray, tuner as tune
        directory = os.getcwd()

        def train(config):
            with open(f"{directory}/started", "a") as file:
                file.write(str(config["x"]))
            if config["x"] == 2 and sys.argv[1] == "hang":
                time.sleep(600)
            tune.report({"score": config["x"] * 10})

        @ray.remote
        def search():
            results = tune.Tuner(
                train,
                param_space={"x": tune.grid_search([1, 2])},
                tune_config=tune.TuneConfig(max_concurrent_trials=1),
                run_config=tune.RunConfig(name="nested", storage_path=directory, resume=True, verbose=0),
            ).fit()
            return [result.metrics["score"] for result in results]

        print(ray.get(search.remote()))
    """
    started = tmp_path / "started"
    driver = launch_script(source, "hang")
    wait_until(lambda: started.exists() and started.read_text() == "12", 60)
    descendant_pids = [child.pid for child in psutil.Process(driver.pid).children(recursive=True)]
    driver.kill()
    wait_until(lambda: not any(map(is_running, descendant_pids)))
    assert run_script(source, "finish").stdout.splitlines()[-1] == "[10, 20]"
    assert started.read_text() == "122"
