"""`nestune run`, and the sweep files that it reads."""

import itertools
import math
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import tuner as tune
from tuner.integration.sweep.document import SweepError
from tuner.integration.sweep.sweep import generate_configs, load_sweep
from tuner.ui.cli.main import main

SWEEP = """\
program: train.py
method: grid
name: study
storage_path: results
metric: {name: val_loss, goal: minimize}
parameters:
  lr:
    values: [0.001, 0.1]
  augment:
    value: true
"""


@pytest.fixture(autouse=True)
def _use_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("")


def load_text(content):
    Path("sweep.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_sweep("sweep.yaml")


def list_configs(content, max_count=300):
    sweep = load_text(content)
    return list(itertools.islice(generate_configs(sweep.param_space, sweep.tune_config), max_count))


@pytest.mark.parametrize(
    "content",
    [
        SWEEP.replace("0.001", "1e-3"),
        SWEEP.replace("0.001", "1.0E-03"),
        SWEEP.replace("\n", "\r\n"),
        SWEEP.encode("utf-8-sig"),
        SWEEP.encode("utf-16"),
        SWEEP.replace("grid", "Grid").replace("values", "Values").replace("minimize", "MINIMIZE"),
        SWEEP + "project: paper\nearly_terminate:\n",
    ],
)
def test_typed_variants_give_same_search(content):
    assert list_configs(content) == [{"lr": 0.001, "augment": True}, {"lr": 0.1, "augment": True}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("parameters", "paramters", "line 6: Unknown key 'paramters'. Did you mean 'parameters'"),
        ("values", "valuees", "line 8: .*Did you mean 'values'"),
        ("grid", "gird", "line 2: .*Did you mean 'grid'"),
        ("  augment", "  lr", "line 9: lr occurs twice"),
        ("    values", "\tvalues", "line 8: .*spaces, not tabs"),
        ("values: [0.001, 0.1]", "{min: 0.0, max: 1.0}", "line 7: lr: method: grid can't enumerate uniform"),
        ("values: [0.001, 0.1]", "{min: 3, max: 1}", "line 7: lr: min must not exceed max"),
        ("values: [0.001, 0.1]", "{min: 1, max: 3, q: 2}", "line 8: q has no effect"),
        ("value: true", "[1, 2]", "line 9: augment must be a mapping"),
        ("true", "!!python/object/apply:os.getcwd []", "line 10: Invalid YAML"),
        ("true", "&self [*self]", "refer to themselves"),
        ("train.py", "missing.py", "line 1: missing.py does not exist"),
        ("name: study", "command: [python, '${progam}']", "line 3: .*Did you mean 'program'"),
        ("name: study", "resources: {gpus: 1}", "line 3: .*Write 'gpu'"),
        ("name: study", "#" * 2**20, "larger than 1 MB"),
        (
            "name: study",
            "\n".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9 if n else 'x'}]" for n in range(30)),
            "expand",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_line_and_cause(old, new, message):
    with pytest.raises(SweepError, match=message):
        load_text(SWEEP.replace(old, new))


@pytest.mark.parametrize(
    ("definition", "lower", "upper", "median", "value_type"),
    [
        ("min: 1, max: 3", 1, 3, 2, int),
        ("min: 1, max: 3.0", 1, 3, 2, float),
        ("distribution: q_uniform, min: 0, max: 1, q: 0.1", 0, 1, 0.5, float),
        ("distribution: log_uniform, min: -4, max: 0", math.exp(-4), 1, math.exp(-2), float),
        ("distribution: log_uniform_values, min: 1e-4, max: 1", 1e-4, 1, 1e-2, float),
        ("distribution: inv_log_uniform, min: 0, max: 4", math.exp(-4), 1, math.exp(-2), float),
        ("distribution: inv_log_uniform_values, min: 0.01, max: 1", 0.01, 1, 0.1, float),
        ("distribution: q_log_uniform_values, min: 16, max: 256, q: 8", 16, 256, 64, int),
        ("distribution: q_log_uniform, min: 0, max: 6, q: 4", 0, 404, 20, int),
        ("distribution: normal, mu: 5, sigma: 0.1", 4, 6, 5, float),
        ("distribution: q_normal, mu: 50, sigma: 5, q: 2", 20, 80, 50, int),
        ("distribution: log_normal, mu: 2, sigma: 0.1", 4, 13, math.exp(2), float),
        ("distribution: beta, a: 5, b: 5", 0, 1, 0.5, float),
        ("values: [1, 9], probabilities: [0.1, 0.9]", 1, 9, 9, int),
    ],
)
def test_distribution_has_documented_range_and_median(definition, lower, upper, median, value_type):
    content = f"program: train.py\nmethod: random\nseed: 0\nparameters:\n net:\n  parameters:\n   x: {{{definition}}}"
    values = sorted(config["net"]["x"] for config in list_configs(content))
    assert lower <= values[0] and values[-1] <= upper and {type(value) for value in values} == {value_type}
    assert values[150] == pytest.approx(median, rel=0.5)


def test_run_cap_limits_grid():
    assert list_configs(SWEEP + "run_cap: 1") == [{"lr": 0.001, "augment": True}]


@pytest.mark.parametrize(
    ("macro", "expected"),
    [
        ("args", "--lr=0.001 --augment=True"),
        ("args_no_boolean_flags", "--lr=0.001 --augment"),
        ("args_no_hyphens", "lr=0.001 augment=true"),
        ("args_json", """'{"lr": 0.001, "augment": true}'"""),
        ("args_json_file", "TRIAL_DIR/params.json"),
    ],
)
def test_dry_run_expands_macros(macro, expected, capsys):
    load_text(
        SWEEP + f"command:\n- ${{env}}\n- ${{interpreter}}\n- ${{program}}\n- a; $(b) {{c}}\n- ${{{macro}}}"
    )
    assert main(["run", "sweep.yaml", "--dry-run"]) == 0
    assert capsys.readouterr().out.splitlines()[0].endswith(f"train.py 'a; $(b) {{c}}' {expected}")
    assert not Path("results").exists()


@pytest.mark.parametrize("options", ["min_iter: 3", "max_iter: 27, s: 2"])
def test_bayes_keeps_min_iter_and_labels_its_dry_run(options, capsys):
    sweep = load_text(SWEEP.replace("grid", "bayes") + f"early_terminate: {{type: hyperband, {options}}}")
    assert sweep.tune_config.search_alg.grace_period == 3
    assert main(["run", "sweep.yaml", "--dry-run"]) == 0 and "random samples" in capsys.readouterr().err


PROGRAMS = {
    "print": """
        import sys
        for epoch in (1, 2, 3):
            print(f"epoch {epoch}, best_val_loss: 9, val_loss: {float(sys.argv[1][5:]) / epoch}")
    """,
    "report": """
        import sys, tuner
        for epoch in (1, 2, 3):
            print("val_loss=9")
            tuner.report({"val_loss": float(sys.argv[1][5:]) / epoch})
    """,
    "wandb": """
        import wandb
        wandb.login()
        run = wandb.init(project="paper", config={"lr": 9})
        wandb.config.update({"lr": 8})
        for epoch in (1, 2, 3):
            print("val_loss=9")
            wandb.log({"train_loss": 1, "table": wandb.Table(["a"])})
            run.log({"val_loss": wandb.config.lr / epoch})
        wandb.finish()
    """,
}


@pytest.mark.parametrize("style", ["print", "report", *["wandb"] * bool(find_spec("wandb"))])
def test_sweep_reports_stops_early_and_resumes(style, running_runtime):
    Path("train.py").write_text(textwrap.dedent(PROGRAMS[style]))
    load_text(SWEEP + "early_terminate: {type: hyperband, min_iter: 1}\nmax_concurrent_trials: 1")
    histories = []
    for _ in range(2):
        assert main(["run", "sweep.yaml"]) == 0
        histories.append(tune.ResultGrid.from_path("results/study").history())
    assert list(histories[0]["val_loss"]) == [0.001, 0.001 / 2, 0.001 / 3, 0.1]
    assert histories[1].equals(histories[0])


def test_unlimited_sweep_ends_if_every_trial_fails(running_runtime, capsys):
    load_text("command: ['false', '${args}']\nmethod: random\nparameters: {x: {min: 0.0, max: 1.0}}")
    assert main(["run", "sweep.yaml"]) == 1
    assert "10 trials have failed and none has succeeded" in capsys.readouterr().err


@pytest.mark.parametrize(("resources", "expected_count"), [("", 1), ("resources: {cpu: 1}", 0)])
def test_trial_gets_a_gpu_by_default(resources, expected_count, run_script):
    Path("train.py").write_text(
        "import os; print(f'val_loss={len(os.environ[\"CUDA_VISIBLE_DEVICES\"].split())}')"
    )
    load_text(SWEEP + resources)
    run_script("""
        import runtime
        from tuner.ui.cli.main import main
        runtime.init(num_cpus=1, num_gpus=1)
        assert main(["run", "sweep.yaml"]) == 0
    """)
    assert list(tune.ResultGrid.from_path("results/study").history()["val_loss"]) == [expected_count] * 2
