import json
from types import SimpleNamespace

import pytest

from tuner.ui.cli.main import main


@pytest.fixture
def run_cli(capfd):
    """Runs the command in this process. `run_cli.json(...)` adds --json and reads the result."""

    def run_cli(*arguments, code=0):
        capfd.readouterr()
        try:
            exit_code = main(list(map(str, arguments)))
        except SystemExit as exit:
            exit_code = exit.code
        out, err = capfd.readouterr()
        assert exit_code == code, err
        assert code == 0 or err.count("\n") == 1
        return SimpleNamespace(out=out, err=err)

    def reject_constant(constant):
        raise ValueError(f"{constant} is not JSON")

    run_cli.json = lambda *arguments: json.loads(
        run_cli(*arguments, "--json").out, parse_constant=reject_constant
    )
    return run_cli
