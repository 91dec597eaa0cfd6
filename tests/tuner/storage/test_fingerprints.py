"""Fingerprints change with any part of a value's content, and with nothing else."""

import argparse
import builtins
import collections
import dataclasses
import logging
import random
import threading
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tuner.storage.fingerprints import Fingerprinter


@dataclasses.dataclass(slots=True)
class Settings:
    width: int


def compute_fingerprints(values):
    return [Fingerprinter().compute_fingerprint(value) for value in values]


def assert_content_decides(create_values):
    first, second, changed = (compute_fingerprints(create_values(number)) for number in (1, 1, 2))
    assert first == second
    assert [index for index, pair in enumerate(zip(first, changed, strict=True)) if pair[0] == pair[1]] == []


def test_change_inside_any_value_changes_its_fingerprint():
    def create_values(number):
        values = np.ones((50, 50))
        values[25, 25] = number
        cycle = [number]
        cycle.append(cycle)
        return [
            values.T,
            values.astype("datetime64[s]"),
            values.tolist(),
            getattr(builtins, "frozendict", dict)(rows=[values]),
            pd.DataFrame(values),
            pd.Series(values.ravel()).astype(str).astype("category"),
            pd.Series(0, index=values.ravel()),
            pd.DataFrame({"file": [f"/data/{number}.png"]}),
            pd.Series(pd.to_datetime(values.ravel(), unit="s", utc=True)),
            pd.Series(pd.cut(values.ravel(), [0, 1, 2])),
            pd.Series([date(2020, number, 1)]),
            pd.Timestamp(2020, number, 1),
            sparse.coo_matrix(values),
            np.float32(number),
            np.dtype(f"f{4 * number}"),
            {str(number), "a"},
            f"/data/{number}",
            Path(f"data/{number}"),
            range(number),
            cycle,
            collections.deque([number]),
            argparse.Namespace(width=number),
            Settings(number),
            partial(max, number),
            lambda: number,
            10**5000 + number,
        ]

    assert_content_decides(create_values)


def test_change_inside_tensor_or_model_changes_its_fingerprint():
    torch = pytest.importorskip("torch")

    def create_values(number):
        tensor = torch.tensor([[1.0, number], [3, 4]])
        torch.manual_seed(number)
        return [
            tensor.bfloat16().requires_grad_().t(),
            tensor.to_sparse(),
            torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tensor), shuffle=True),
            torch.nn.Sequential(torch.nn.Linear(2, 2)),
            torch.nn.Dropout(number / 10),
        ]

    assert_content_decides(create_values)


def test_process_state_and_batch_job_paths_do_not_change_a_fingerprint(monkeypatch):
    def compute_for_job(job_id):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        handles = [threading.Lock(), logging.getLogger(job_id), random.Random(), np.random.default_rng()]
        return compute_fingerprints([handles, f"/scratch/{job_id}/data", dict.fromkeys(job_id, 1)])

    assert compute_for_job("12") == compute_for_job("21")
