"""Starting workers when the machine, a directory or a fork server fails."""

import pytest


def test_tasks_wait_for_descriptors_and_surplus_actors_fail(run_script):
    process = run_script("""
        import resource, time, runtime as ray
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        ray.init(num_cpus=40)
        task = ray.remote(lambda index: time.sleep(0.1) or index, max_calls=1, max_retries=0)
        assert ray.get([task.remote(index) for index in range(40)]) == list(range(40))
        Actor = ray.remote(type("Actor", (), {"ping": lambda self: 1}))
        actors = [Actor.remote() for _ in range(20)]
        try:
            ray.get([actor.ping.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            assert "ulimit" in str(error), error
        else:
            raise AssertionError
    """)
    assert process.stderr.count("Work waits until a process can be started") == 1


def test_tasks_wait_while_fork_fails(run_script, tmp_path):
    (tmp_path / "process_limit.py").write_text(
        "import errno, os\n"
        "def fork(real_fork=os.fork, errors=[errno.EAGAIN] * 3):\n"
        "    if errors:\n"
        "        raise OSError(errors.pop(), 'Resource temporarily unavailable')\n"
        "    return real_fork()\n"
        "os.fork = fork\n"
    )
    process = run_script("""
        import process_limit, runtime as ray
        task = ray.remote(abs, max_calls=1, max_retries=0)
        assert ray.get([task.remote(-index) for index in range(3)]) == [0, 1, 2]
    """)
    assert "Resource temporarily unavailable" in process.stderr


@pytest.mark.parametrize("max_calls", [0, 1])
def test_renamed_working_directory_harms_no_task(run_script, tmp_path, max_calls):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "input").write_text("data")
    source = f"""
        import os, pathlib, runtime as ray
        read_input = ray.remote(lambda: pathlib.Path("input").read_text(), max_calls={max_calls}).pinned()
        assert ray.get(read_input.remote()) == "data"
        os.rename("../project", "../renamed")
        assert ray.get([read_input.remote(), read_input.options(num_cpus=0.5).remote()]) == ["data"] * 2
    """
    run_script(source, cwd=tmp_path / "project")


def test_death_of_a_parent_fork_server_fails_only_running_attempts(run_script, tmp_path):
    (tmp_path / "model.py").write_text("")
    run_script("""
        import os, signal, time, psutil, runtime as ray

        @ray.remote(max_retries=1)
        def kill_root_server_once():
            import model
            if not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(psutil.Process().parent().ppid(), signal.SIGKILL)
                time.sleep(600)
            return "retried"

        assert ray.get(kill_root_server_once.remote()) == "retried"
    """)
