import subprocess
import sys
from pathlib import Path

import pytest


def run_program(program, *arguments):
    command = [sys.executable, Path(__file__).with_name(program), *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert not process.returncode, process.stdout + process.stderr
    return process.stdout


@pytest.mark.timeout(600)
def test_searches_survive_each_kind_of_fault():
    assert run_program(
        "fault_run.py", "--faults", "1", "--scenarios", "nested", "policies", "driver"
    ).startswith("Survived")


def test_short_soak_shows_no_growth():
    assert run_program("soak.py", "--trials", "200").endswith("Flat over 200 trials.\n")
