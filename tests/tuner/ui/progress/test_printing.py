"""What a user's script prints, loads and records."""

import json
import subprocess

SEARCH = """
    import sys
    import runtime, tuner as tune

    def train(config):
        if config["x"] % 2:
            raise ValueError("odd \\x1b[2J")
        return {"loss": -config["x"]}

    def run_search(verbose):
        return tune.Tuner(
            train,
            param_space={"x": tune.grid_search(range(4))},
            tune_config=tune.TuneConfig(metric="loss", mode="min"),
            run_config=tune.RunConfig(storage_path="results", verbose=verbose),
        ).fit().get_best_result().config

    runtime.init(num_cpus=2)
"""


def test_first_error_and_summary_are_printed(run_script):
    process = run_script(SEARCH + "\n    run_search(1)")
    assert process.stderr.count("Traceback") == 1 and 'raise ValueError("odd' in process.stderr
    assert "trial_task" not in process.stderr and "\x1b" not in process.stdout + process.stderr
    assert (
        "2 done, 2 failed of 4 trials" in process.stdout and "2 failed with ValueError: odd" in process.stdout
    )
    assert "Best, by the lowest last loss" in process.stdout and "with x=2" in process.stdout


def test_nested_fits_print_one_error_and_one_summary(run_script):
    process = run_script(
        SEARCH + "\n    runtime.get([runtime.remote(run_search).remote(1) for _ in range(10)])"
    )
    assert process.stdout == "" and process.stderr.count("Traceback") == 1
    assert "10 nested fits" in process.stderr and "20 done, 20 failed" in process.stderr
    assert "20 failed with ValueError: odd" in process.stderr


def test_killed_nested_fit_is_summarized(launch_script):
    process = launch_script(
        """
        import os, runtime, tuner as tune

        @runtime.remote(max_retries=0)
        def run_search():
            pid = os.getpid()
            tune.run(lambda config: os.kill(pid, 9))

        runtime.wait([run_search.remote()])
        input()
    """,
        stdin=subprocess.PIPE,
    )
    assert any(line.startswith("1 nested fit in ") for line in process.stderr)


def test_verbose_zero_applies_to_nested_fits(run_script):
    outer = "tune.Tuner(lambda config: run_search(1), run_config=tune.RunConfig(verbose=0)).fit()"
    process = run_script(f"{SEARCH}\n    assert not {outer}.errors")
    assert (process.stdout, process.stderr) == ("", "")


def test_trial_imports_no_display_or_logger(run_script):
    run_script("""
        import sys, tuner as tune
        prefixes = ("tuner.ui.progress.", "tuner.integration.loggers.", "tuner.ui.report", "tuner.ui.cli", "rich")
        train = lambda config: {"loaded": sorted(name for name in sys.modules if name.startswith(prefixes))}
        loaded = tune.Tuner(train).fit()[0].metrics["loaded"]
        assert not loaded, loaded
    """)


def test_pipe_receives_plain_progress_lines(launch_script):
    process = launch_script("""
        import time, tuner as tune, tuner.ui.progress.views
        tuner.ui.progress.views.MIN_LINE_INTERVAL_S = 0.1

        def train(config):
            tune.report({"loss": 0.25})
            time.sleep(600)

        tune.run(train, name="slow", metric="loss", mode="min")
    """)
    line = next(line for line in process.stdout if "Best so far: loss 0.25" in line)
    assert line.startswith("slow: 0/1 trials (1 running). ") and "In use: 1/" in line and "\x1b" not in line


def test_trial_name_is_escaped_in_forwarded_output(run_script):
    process = run_script("""
        import runtime, tuner as tune
        runtime.init(num_cpus=1)
        tune.run(lambda config: print("hello"), trial_name_creator=lambda trial: "a\\x1b[2J")
    """)
    assert "(a?[2J pid=" in process.stdout and "\x1b" not in process.stdout + process.stderr


def test_reporters_select_columns_or_replace_view(run_script):
    process = run_script("""
        import tuner as tune

        def run_search(reporter):
            space = {"a": tune.grid_search([1, 2]), "b": {"c": 7}}
            train = lambda config: {"up": config["a"], "hidden": 0}
            tune.run(train, config=space, progress_reporter=reporter)
            print("=====")

        class OnlyAtTheEnd(tune.CLIReporter):
            def should_report(self, trials, done=False):
                return done

        class CustomReporter(tune.ProgressReporter):
            def should_report(self, trials, done=False):
                return True

            def report(self, trials, done, *sys_info):
                print("own", done, [trial.status for trial in trials])

        reporter = tune.CLIReporter(parameter_columns={"b/c": "SEVEN"}, metric="up", mode="max")
        reporter.add_metric_column("up", "UP")
        for current_reporter in (reporter, OnlyAtTheEnd(metric_columns=["up"]), CustomReporter()):
            run_search(current_reporter)
    """)
    chosen, at_end, own, _ = process.stdout.split("=====")
    assert "SEVEN" in chosen and "UP" in chosen and "hidden" not in chosen + at_end
    assert "highest last up (2)" in chosen and at_end.count("Trials: ") == at_end.count("Trials: 2 done") == 1
    assert "own False ['PENDING']" in own and "own True ['TERMINATED', 'TERMINATED']" in own


def test_silent_fit_prints_nothing_imports_no_large_library_and_records_provenance(run_script, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@localhost"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    process = run_script(
        SEARCH + "\n    print(run_search(0), {'numpy', 'pandas', 'optuna', 'rich'} & set(sys.modules))"
    )
    assert (process.stdout, process.stderr) == ("{'x': 2} set()\n", "")
    [journal] = tmp_path.glob("results/*/journal.jsonl")
    fit = json.loads(journal.read_text().splitlines()[1])
    assert fit["git_commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert {"python", "numpy"} <= fit["versions"].keys()
