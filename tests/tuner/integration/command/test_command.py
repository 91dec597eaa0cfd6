import json
import os
import re
import textwrap
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner as tune
from tuner import command
from tuner.integration.command.metric_parser import CommandError, MetricParser
from tuner.integration.command.template import CommandTemplate
from tuner.schedulers import ASHAScheduler

LOSS = {"loss": r"val_loss=(\S+)"}


@pytest.fixture
def write_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: (tmp_path / "train.py").write_text(textwrap.dedent(source))


def test_each_value_stays_one_argument(run_fit, write_program, tmp_path):
    write_program("""
        import json, os, sys
        json.dump([sys.argv[1:], os.environ["MODE"]], open("seen.json", "w"))
        print("val_loss=0.5", file=sys.stderr)
    """)
    text = "two words; $(touch made) 'q' {lr}"
    template = "MODE={text} python train.py --text {text} --lr={opt/lr:.1e} 'a {{b}}' '>' {trial_dir}"
    (result,) = run_fit(command(template, LOSS), {"text": text, "opt": {"lr": 0.01}, "_note": 1})
    arguments = ["--text", text, "--lr=1.0e-02", "a {b}", ">", result.path]
    assert json.loads(Path(result.path, "workdir/seen.json").read_text()) == [arguments, text]
    assert result.metrics["loss"] == 0.5
    assert not (tmp_path / "made").exists()


def test_asha_stops_the_script(run_fit, write_program):
    write_program("""
        import os, sys, time
        for epoch in range(4):
            print(f"pid={os.getpid()}")
            print(f"val_loss={sys.argv[1]}")
        time.sleep(600)
    """)
    results = run_fit(
        command("python train.py {x}", {"child": r"pid=(\d+)", **LOSS}),
        {"x": tune.grid_search([1, 2])},
        scheduler=ASHAScheduler(max_t=4),
        max_concurrent_trials=1,
        metric="loss",
        mode="min",
    )
    assert [result.metrics["training_iteration"] for result in results] == [4, 1]
    assert not any(psutil.pid_exists(result.metrics["child"]) for result in results)


def test_tuned_metric_delimits_reports_and_daemon_does_not_block(run_fit, write_program):
    write_program("""
        import subprocess, sys
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        sys.stdout.buffer.write(b"\\xff batch=1\\nbatch=2\\n")
        sys.stdout.buffer.write(b"\\x1b[1mval_loss=3\\x1b[0m\\r\\nbatch=4\\nval_loss=5")
    """)
    results = run_fit(command("python train.py", {"batch": r"batch=(\d)", **LOSS}), metric="loss", mode="min")
    assert results.history()[["batch", "loss"]].values.tolist() == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("template", "source", "message"),
    [
        (
            "python train.py {x}",
            "print('val_loss=1'); raise SystemExit('no data')",
            "(?s)The program exited with code 1: no data\n.*train.py 1",
        ),
        ("python train.py {x}", "print('loss 1')", "(?s)no match for 'loss'.*loss 1"),
        ("python train.py {x}", "import os; os.kill(os.getpid(), 9)", "signal 9"),
        ("python train.py {x}", "print('val_loss=high')", "'high', which is not a number"),
        ("./missing {x}", "", "can't be started"),
        ("python train.py {x}\0", "", "No program can receive"),
    ],
)
def test_error_names_cause(run_fit, write_program, template, source, message):
    write_program(source)
    (error,) = run_fit(command(template, LOSS), {"x": 1}).errors
    assert re.search(message, str(error))


@pytest.mark.parametrize(
    ("template", "metrics", "message"),
    [
        ("train > log.txt", LOSS, "without a shell"),
        ("cd src && train", LOSS, "without a shell"),
        ("train 2>/dev/null", LOSS, "without a shell"),
        ("train --data $HOME/data", LOSS, "without a shell"),
        ("train # the small one", LOSS, "without a shell"),
        ("python prepare.py\npython train.py", LOSS, "second command"),
        ("train \u2013lr 1", LOSS, "only looks like"),
        ("train {lr:99999999999}", LOSS, "placeholder"),
        (None, LOSS, "string or a list"),
        ("train", {"loss": rb"(\d)"}, "must be strings"),
        ("train 'open", LOSS, "can't be split"),
        ("train {", LOSS, "write two"),
        ("train {}", LOSS, "placeholder"),
        ("", LOSS, "no program"),
        ("train", {"loss": "loss"}, "0 groups"),
        ("train", {"loss": "("}, "not a regular expression"),
        ("train", r"loss=(\S+)", "dict"),
    ],
)
def test_malformed_command_is_rejected(template, metrics, message):
    with pytest.raises((ValueError, TypeError), match=message):
        command(template, metrics)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a=1, b=2.5.\na=3 b=4%\n", [(1, 2.5), (3, 4)]),
        ("b=2\na=1\nb=4\na=3\n", [(1, 2), (3, 4)]),
        ("a=1\na=1\nb=2\n", [(1, None), (1, 2)]),
        ("b=0\na=1 b=2\na=3 b=4\n", [(1, 2), (3, 4)]),
        ("a=1 b=2 a=3 b=4\n", [(1, 2), (3, 4)]),
        ("a=1 b=2\r\ra=1 b=2\ra=3 b=4\ra=3 b=4\na=3 b=4\n", [(1, 2), (3, 4), (3, 4)]),
        ("{a='0.5', b='7'}\r\n", [(0.5, 7)]),
        (f"a={'9' * 400} b=1\n", [(float("inf"), 1)]),
        ("a=1e-3 b=-inf\na=2\n", [(0.001, float("-inf")), (2, None)]),
    ],
)
def test_lines_become_reports(output, expected):
    parser = MetricParser({name: re.compile(rf"{name}=(\S+)") for name in "ab"}, "a")
    reports = [metrics for line in output.splitlines(keepends=True) for metrics in parser.parse_line(line)]
    assert [(m["a"], m.get("b")) for m in [*reports, parser.flush_pending()] if m] == expected


@pytest.mark.parametrize(
    ("template", "config", "message"),
    [
        ("train {y}", {"x": 1}, "has {y}"),
        ("train", {"x": 1}, "no effect"),
        ("train {x:.2f}", {"x": None}, "can't format None"),
        ("srun bash -lc 'train {x} | tee log'", {"x": "a; touch made"}, "would not stay one value"),
    ],
)
def test_mismatched_config_is_rejected(template, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        CommandTemplate(template).render(config, {})
        CommandTemplate(template).check_parameters_used(config)


def test_command_spans_continuation_lines():
    template = """sh -c 'train "$1" {lr}' \\ \r\n\tsh {name:>4} a#b"""
    arguments, _ = CommandTemplate(template).render({"lr": 1e-5, "name": "a b"}, {})
    assert arguments == ["sh", "-c", 'train "$1" 1e-05', "sh", " a b", "a#b"]


def join_pieces(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


@given(
    join_pieces(
        "train ", " ", "{x}", "{x:", "{", "}", "'", '"', "\\", "A=", "~", "!r", ".3f", "c", "99", "\0"
    ),
    st.text() | st.floats() | st.integers() | st.none(),
)
def test_values_never_change_argument_count(template, value):
    try:
        parsed = CommandTemplate(f"{template} {{x}}")
        (arguments, variables), (expected_arguments, expected_variables) = (
            parsed.render({"x": x}, {}) for x in (value, 1)
        )
    except ValueError as error:
        assert str(error).startswith("The command")
    else:
        assert len(arguments) == len(expected_arguments) and variables.keys() == expected_variables.keys()


@given(join_pieces("a=", "b=", "1", "-", ".", "e", "nan", ",", " ", "\r", "\n", "9" * 400))
def test_any_output_yields_numbers_or_command_error(output):
    parser = MetricParser({name: re.compile(rf"{name}=(\S+)?") for name in "ab"}, "a")
    try:
        reports = [
            metrics for line in output.splitlines(keepends=True) for metrics in parser.parse_line(line)
        ]
    except CommandError as error:
        assert "not a number" in str(error) and str(error).isprintable()
    else:
        assert all(float(value) == pytest.approx(value, nan_ok=True) for m in reports for value in m.values())


def test_only_shell_code_rejects_unsafe_values():
    assert CommandTemplate("bash train.sh -c {x}").render({"x": "a; b"}, {})[0][-1] == "a; b"
    for options in ("-c -e", "-eo pipefail -c", "-ce"):
        with pytest.raises(ValueError, match="shell's code"):
            CommandTemplate(f"bash {options} 'echo {{x}}'").render({"x": "a; b"}, {})


def test_tilde_expands_in_variable():
    assert CommandTemplate("OUT=~/x train").render({}, {})[1] == {"OUT": os.path.expanduser("~/x")}


CONFIG = {"lr": 0.1, "augment": True, "amp": False, "resume": None, "net": {"sizes": [8, 4]}, "_note": 1}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{args}", ["--lr=0.1", "--augment", "--net.sizes", "8", "4"]),
        ("{lr} {args}", ["0.1", "--augment", "--net.sizes", "8", "4"]),
        ("{args:hydra}", ["lr=0.1", "augment=true", "amp=false", "resume=null", "net.sizes=[8,4]"]),
        ("{net:hydra} {absent:argparse} {args}", ["net.sizes=[8,4]", "--lr=0.1", "--augment"]),
    ],
)
def test_args_placeholder_renders_parameters(template, expected):
    assert CommandTemplate(f"train {template}").render(CONFIG, {})[0][1:] == expected


def test_list_of_options_expands_only_outside_an_option_value():
    template = CommandTemplate("train {extra} --sizes {sizes}")
    assert template.render({"extra": ["--a", 1], "sizes": []}, {})[0] == [
        "train",
        "--a",
        "1",
        "--sizes",
        "[]",
    ]


@given(join_pieces("\\", "'", '"', "${x}", "true", "1", ",", " ", "[", "a").filter(str.isprintable))
def test_hydra_parses_rendered_string_unchanged(value):
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    [_, argument] = CommandTemplate("train {args:hydra}").render({"x": value}, {})[0]
    assert OmegaConf.create({"x": OverridesParser.create().parse_override(argument).value()}).x == value


@pytest.mark.parametrize(
    ("first_line", "message"),
    [
        (b"#!/bin/sh\r\n", "CRLF"),
        (b"#!/missing/sh\n", "/missing/sh"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order"),
        (b"", "#!/bin/sh"),
    ],
)
def test_invalid_interpreter_line_is_named(run_fit, write_program, first_line, message):
    Path("train.sh").write_bytes(first_line + b"echo val_loss=1\n")
    Path("train.sh").chmod(0o755)
    assert message in str(run_fit(command("./train.sh", LOSS))[0].error)


def test_output_is_stored_as_bytes(run_fit, write_program):
    Path("log").write_bytes(content := b"caf\xc3\xa9 caf\xe9\r\nval_loss=1\n")
    assert Path(run_fit(command("cat log", LOSS))[0].path, "stdout").read_bytes() == content


def test_unpassed_parameter_fails_a_program_that_calls_report(run_fit, write_program):
    write_program("import tuner; tuner.report({'loss': 1})")
    (result,) = run_fit(command("python train.py {lr}"), {"lr": 0.1, "width": 8})
    assert "the command has no {width}" in str(result.error)
