"""Ctrl-C always takes effect and leaves the run usable, and Ctrl-Z counts against no timeout."""

import os
import signal
import sys
import time

import pytest

import runtime as ray


def test_ctrl_c_at_any_moment_leaves_the_run_usable(run_script):
    run_script("""
        import random, signal, runtime as ray
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        echo = ray.remote(lambda x: x)
        ray.get(echo.remote(0))
        for i in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003))
                for _ in range(20):
                    ray.get([echo.remote("x" * size) for size in (1, 50_000)])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            assert ray.get(echo.remote(i), timeout=20) == i
    """)


def test_result_received_with_ctrl_c_is_not_lost(run_script):
    run_script("""
        import sys, time, pytest, runtime as ray

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "decode_chunks":
                raise KeyboardInterrupt

        sleep = ray.remote(num_cpus=0)(time.sleep)
        busy, ref = sleep.remote(600), sleep.remote(0.1)
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            ray.get(ref)
        ray.get(ref)
    """)


def test_ctrl_c_inside_a_finalizer_is_raised_after_it(run_script):
    completed = run_script("""
        import signal, time, pytest, runtime as ray

        class Interrupted:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)

        ray.init(num_cpus=1)
        with pytest.raises(KeyboardInterrupt):
            Interrupted()
            time.sleep(600)
    """)
    assert "Exception ignored" not in completed.stderr


def test_interrupted_get_in_a_notebook_says_how_to_cancel(two_cpus, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    ref = ray.remote(time.sleep).remote(600)

    def interrupt_read(frame, event, _):
        if event == "call" and frame.f_code.co_name == "read":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=r"continue.*runtime\.cancel\(ref\)"):
        sys.setprofile(interrupt_read)
        ray.get(ref)


@pytest.mark.parametrize("suspends_node", [False, True], ids=["driver", "whole job"])
def test_suspended_time_counts_against_no_timeout(launch_script, tmp_path, suspends_node):
    driver = launch_script("""
        import os, time, runtime as ray

        @ray.remote(timeout=3)
        def wait_for_file():
            open("started", "w").close()
            while not os.path.exists("resumed"):
                time.sleep(0.01)

        ray.init(num_cpus=1)
        print(*(process["pid"] for process in ray.state()["processes"] if process["role"] == "node"), flush=True)
        ref = wait_for_file.remote()
        while not os.path.exists("started"):
            time.sleep(0.01)
        start_time = ray.get_active_time()
        print("waiting", flush=True)
        ray.get(ref, timeout=3)
        assert ray.get_active_time() - start_time < 3
    """)
    node_pid = int(driver.stdout.readline())
    assert driver.stdout.readline() == "waiting\n"
    pids = [driver.pid, node_pid] if suspends_node else [driver.pid]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(3.5)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    time.sleep(0.2)  # A timeout that had expired would fire now.
    (tmp_path / "resumed").touch()
    assert driver.wait() == 0, driver.stderr.read()
