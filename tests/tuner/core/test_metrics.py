"""The conversion of reports, and directory names."""

import builtins
import re

import pandas as pd
import pytest

from tuner import Trial
from tuner.core.metrics import flatten_dict, get_nested_value, to_plain_report
from tuner.core.naming import TrialNamer


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series({"sharpe": 1.5, "drawdown": -0.2}), {"sharpe": 1.5, "drawdown": -0.2}),
        (pd.Series([1, 2]), [1, 2]),
        (pd.Series([1], index=pd.MultiIndex.from_tuples([("a", "b")])), {"a/b": 1}),
        (pd.DataFrame({"profit": range(300)}), {"profit": list(range(300))}),
        (pd.DataFrame({"a": [1]}, index=pd.Index(["x"], name="name")), {"name": ["x"], "a": [1]}),
    ],
)
def test_pandas_values_keep_labels_and_values(value, expected):
    assert to_plain_report({"table": value}) == {"table": expected}


def test_table_that_would_lose_data_is_refused():
    with pytest.raises(ValueError, match="duplicate labels"):
        to_plain_report({"table": pd.Series([1, 2], index=["a", "a"])})
    with pytest.raises(ValueError, match="Convert it to a pandas"):
        to_plain_report({"table": type("Table", (), {"columns": ["a"], "shape": (1, 1)})()})


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict is new in Python 3.15")
def test_frozendict_is_treated_as_dict():
    config = {"model": builtins.frozendict(depth=2)}
    assert flatten_dict(config) == {"model/depth": 2} and get_nested_value(config, "model/depth") == 2
    assert to_plain_report(builtins.frozendict(config)) == {"model": {"depth": 2}}


def test_default_directory_name_needs_no_quoting():
    trial = Trial("abc", {}, "entraîner")
    name = TrialNamer("0" * 16, False).name_trial(trial, {"lr": 0.1, "名": "a b,(c)"}, 0)
    assert re.fullmatch(r"[A-Za-z0-9_.+-]+", name) and "_0_lr-0.1_" in name
    assert trial.experiment_tag == "0_lr=0.1,名=a b,(c)"
