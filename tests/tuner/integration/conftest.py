from functools import partial

import pytest


@pytest.fixture
def run_fit(fit, tmp_path):
    """`fit`, with its results beside the files that a test creates in `tmp_path`."""
    return partial(fit, storage_path=tmp_path / "results")
