"""The live view in tmux and a real Jupyter kernel."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap

import pytest

SEARCH = """
    import os, time
    import runtime, tuner as tune

    directory = os.getcwd()

    def train(config):
        print("hello from", config["x"])
        tune.report({"loss": config["x"]})
        while config["x"] == 1 and not os.path.exists(f"{directory}/go"):
            time.sleep(0.02)

    def run_search(name):
        space = {"x": tune.grid_search([3, 2, 1]), "y": tune.choice(["[red]<b>\\x1b[2J"])}
        options = tune.TuneConfig(metric="loss", mode="min")
        return tune.Tuner(train, space, tune_config=options, run_config=tune.RunConfig(name, directory)).fit()

    runtime.init(num_cpus=2)
"""


@pytest.fixture
def run_in_terminal(tmp_path):
    """`run_in_terminal(source)` runs a script in tmux, and returns a function that reads the scrollback."""
    if not shutil.which("tmux"):
        pytest.skip("there is no tmux on PATH")
    with tempfile.TemporaryDirectory() as directory:
        tmux = ["tmux", "-u", "-f", os.devnull, "-S", f"{directory}/socket"]

        def run_in_terminal(source):
            (tmp_path / "script.py").write_text(textwrap.dedent(source))
            command = f"{shlex.quote(sys.executable)} script.py; echo exit $?; sleep 300"
            subprocess.run([*tmux, "new", "-d", "-x", "140", "-y", "16", "-c", tmp_path, command], check=True)
            return lambda: subprocess.check_output([*tmux, "capture-pane", "-p", "-J", "-S", "-"], text=True)

        yield run_in_terminal
        subprocess.run([*tmux, "kill-server"])


def test_view_stays_below_output_and_is_erased(run_in_terminal, wait_until, tmp_path):
    read_screen = run_in_terminal(f"""{SEARCH}
    import random
    print("\\n".join(f"line {{n}}" for n in range(30)))
    random.seed(1)
    run_search("watched")
    print("random is", "kept" if random.random() == random.Random(1).random() else "changed")""")
    expected_parts = [
        "hello from 1",
        "2/3 trials",
        "2 done  1 running  0 waiting  0 failed",
        "left",
        "Best so far: loss 1",
        "1/2 CPUs",
    ]
    live = wait_until(
        lambda: (content := read_screen()) and all(part in content for part in expected_parts) and content
    )
    assert r"y=[red]<b>\x1b[2J" in live and live.index("hello from 1") < live.index("2/3 trials")
    (tmp_path / "go").touch()
    final = wait_until(lambda: "exit 0" in (content := read_screen()) and content)
    assert "Best so far" not in final and "3 done of 3 trials" in final and "random is kept" in final
    assert final.count("hello from") == 3 and final.count("line ") == 30


def test_nested_fits_share_one_view(run_in_terminal, wait_until, tmp_path):
    read_screen = run_in_terminal(
        f"{SEARCH}\n    runtime.get([runtime.remote(run_search).remote(f'f{{n}}') for n in range(20)])"
    )
    wait_until(
        lambda: "0/20 fits" in (content := read_screen()) and "f0 " in content and "Best so far" in content
    )
    (tmp_path / "go").touch()
    final = wait_until(lambda: "exit 0" in (content := read_screen()) and content, 90)
    assert "20 nested fits" in final and "60 done" in final and "All fits" not in final


def test_view_does_not_suppress_deadlock_detection(run_in_terminal, wait_until):
    read_screen = run_in_terminal("""
        import runtime, tuner as tune

        @runtime.remote(resources={"licence": 1})
        class Holder:
            def ready(self): pass

        runtime.init(num_cpus=2, resources={"licence": 1})
        holder = Holder.remote()
        runtime.get(holder.ready.remote())
        tune.Tuner(tune.with_resources(lambda config: 1, {"licence": 1})).fit()
    """)
    wait_until(lambda: "DeadlockError" in (content := read_screen()) and "exit 1" in content)


def test_notebook_shows_one_updating_display_and_result_table(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=str(tmp_path))
    client, messages = manager.client(), []

    def record_message(message):
        messages.append((message["msg_type"], message["content"].get("data", {}).get("text/html", "")))
        if "2/3 trials" in messages[-1][1]:
            (tmp_path / "go").touch()

    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(
            textwrap.dedent(SEARCH) + "run_search('nb')", output_hook=record_message, timeout=120
        )
        assert reply["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert [kind for kind, _ in messages].count("display_data") == 1
    updates = [page for kind, page in messages if kind == "update_display_data"]
    [table] = [page for kind, page in messages if kind == "execute_result"]
    assert "<progress" in updates[0] and updates[-1] == ""
    assert table.count("<tr>") == 4 and "[red]&lt;b&gt;" in table and "lowest last loss" in table
