"""NESTUNE_LOG."""

import re
import stat

SOURCE = """
    import logging, runtime as ray
    logging.basicConfig(level=logging.DEBUG)

    @ray.remote(runtime_env={"env_vars": {"TOKEN": "secret-value"}})
    def train(password):
        ray.get_logger("trial").debug("in the worker")

    ray.get(train.remote("secret-argument"))
    ray.get_logger("fit").debug("in the driver")
"""


def test_debug_log_has_every_process_and_no_user_data(run_script, tmp_path):
    completed = run_script(SOURCE, env={"NESTUNE_LOG": "debug", "API_KEY": "secret-key"})
    log_path = tmp_path / "nestune.log"
    text = log_path.read_text()
    for expected in ("SubmitTask", "name='train'", "StartAttempt", "in the worker", "in the driver"):
        assert expected in text
    assert "secret" not in text
    assert text.count("in the worker") == 1
    assert stat.S_IMODE(log_path.stat().st_mode) == 0o600
    assert completed.stderr == f"nestune: Logging to {log_path}.\n"


def test_nothing_is_logged_by_default(run_script, tmp_path):
    assert run_script(SOURCE).stderr == ""
    assert not (tmp_path / "nestune.log").exists()


def test_debug_log_of_a_hang_lists_the_unfinished_tasks(run_script, tmp_path):
    source = """
        import pathlib, time, runtime as ray

        @ray.remote
        def load():
            time.sleep(600)

        @ray.remote
        def train():
            ray.get(load.remote())

        ref = train.remote()
        while not all(text in pathlib.Path("nestune.log").read_text() for text in (") is running", ") is blocked")):
            time.sleep(0.1)
    """
    run_script(source, env={"NESTUNE_LOG": "debug"})
    summary = (tmp_path / "nestune.log").read_text().rpartition("Unfinished tasks and actors: 2\n")[2]
    assert re.search(r"^  train \(pid \d+, submitted at \S+:\d+\) is blocked", summary, re.MULTILINE)
    assert re.search(r"^  load \(pid \d+, submitted at \S+:\d+\) is running", summary, re.MULTILINE)
