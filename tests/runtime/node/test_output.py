"""What workers print, and what the runtime prints about them."""


def test_worker_output_reaches_the_driver_and_output_files(run_script, tmp_path):
    completed = run_script("""
        import os, sys, runtime as ray
        @ray.remote(output=("logs/out", "logs/err"))
        def print_lines():
            print("héllo")
            os.write(2, b"bad \\xff bytes, no newline")
        ray.get(print_lines.remote())
        ray.shutdown()
        ray.init(log_to_driver=False)
        ray.get(print_lines.remote())
    """)
    assert completed.stdout.startswith("(print_lines pid=")
    assert completed.stdout.count("héllo\n") == completed.stderr.count("bytes, no newline\n") == 1
    assert (tmp_path / "logs/out").read_text() == "héllo\n" * 2


def test_output_survives_a_default_socket_timeout_and_an_unread_fifo(run_script):
    completed = run_script("""
        import os, socket, time, runtime as ray
        socket.setdefaulttimeout(0.001)
        os.mkfifo("fifo")
        ray.init(num_cpus=1)
        time.sleep(0.05)
        ray.get(ray.remote(print).options(output=("fifo", "errors")).remote("forwarded"))
    """)
    assert "forwarded" in completed.stdout


def test_only_errors_that_nobody_has_read_are_printed(run_script):
    completed = run_script("""
        import contextlib, runtime as ray

        @ray.remote
        def fail(label, *dependencies):
            raise OSError(label + " failed")

        @ray.remote
        class Journal:
            def write_entry(self, label):
                raise OSError(label + " failed")

            def ping(self):
                pass

        ray.init(num_cpus=1)
        journal = Journal.remote()
        fail.remote("dropped task")
        journal.write_entry.remote("dropped call")
        ray.wait([fail.remote("awaited task")])
        held_refs = ray.wait([fail.remote("held until exit")])
        with contextlib.suppress(OSError):
            ray.get([fail.remote("handled"), fail.remote("handled later")])
        with contextlib.suppress(OSError):
            ray.get(fail.remote("dependent", fail.remote("handled dependency")))
        ray.get(journal.ping.remote())
    """)
    for label in ("dropped task", "dropped call", "awaited task", "held until exit"):
        assert completed.stderr.count(f"OSError: {label} failed") == 1
    assert "OSError: handled" not in completed.stderr


def test_threads_killed_at_shutdown_are_named(run_script):
    completed = run_script("""
        import threading, time, runtime as ray

        def start_thread(name):
            threading.Thread(target=time.sleep, args=[600], name=name).start()

        actor = ray.remote(type("Uploader", (), {})).remote()
        ray.get(actor.__ray_call__.remote(lambda _: start_thread("upload")))
        ray.get(ray.remote(start_thread).remote("save"))
    """)
    assert "thread 'upload' was killed" in completed.stderr
    assert "thread 'save' was killed" in completed.stderr
