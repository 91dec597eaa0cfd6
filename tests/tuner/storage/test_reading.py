"""Reading a stored file with any content gives results or a clear error."""

import base64
import json
import math
import os
import pickle
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tuner as tune
from tuner.storage.journal import JournalReader, JournalWriter
from tuner.storage.nested_fits import list_nested_fits
from tuner.storage.requests import Request, RequestInbox, send_request

FIXTURE_DIRECTORY = Path(__file__).parent / "formats/format-1"
JOURNAL_BYTES = (FIXTURE_DIRECTORY / "journal.jsonl").read_bytes()
LINES = JOURNAL_BYTES.splitlines(keepends=True)
KILLED_JOURNAL = b"".join(LINES[:-2])  # Killed while its fifth trial ran.
UNFINISHED_TRIAL = next(FIXTURE_DIRECTORY.glob("*_00004_*")).name
UNEXPECTED_VALUES = [None, True, 0, -1, 2**63, 10**400, 1e300, math.nan, -math.inf, [], {}, [[]], {"a": {}}]
UNEXPECTED_VALUES += [
    "",
    "..",
    "../x",
    "/",
    "\0",
    "\ud800",
    "é" * 200,
    "x" * 300,
    "journal.jsonl",
    "checkpoint_000001",
    "ERROR",
]


def limit_examples(examples):
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck))


@pytest.fixture
def directory(tmp_path):
    return Path(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "run"))


def summarize_results(directory):
    results = tune.ResultGrid.from_path(directory)
    return results.state.end_reason, [
        (result.status, result.config, len(result.metrics)) for result in results
    ]


def iter_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iter_paths(value[key], (*path, key))


@st.composite
def mutate_lines(draw, lines):
    """Lines that are dropped, repeated, given an unexpected value, or damaged byte by byte."""
    lines = list(lines)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, len(lines) - 1))
        mutation = draw(st.sampled_from(["value"] * 5 + ["drop", "repeat", "bytes"]))
        if mutation == "drop":
            lines[index] = b""
        elif mutation == "repeat":
            lines.insert(draw(st.integers(0, len(lines))), lines[index])
        elif mutation == "bytes":
            cut = draw(st.integers(0, len(lines[index])))
            lines[index] = lines[index][:cut] + draw(st.binary(max_size=4)) + lines[index][cut + 2 :]
        else:
            with suppress(ValueError):
                container = root = [json.loads(lines[index])]
                *path, last = draw(st.sampled_from(list(iter_paths(root))[1:]))
                for key in path:
                    container = container[key]
                container[last] = draw(st.sampled_from(UNEXPECTED_VALUES))
                lines[index] = json.dumps(root[0]).encode() + b"\n"
    return b"".join(lines)


@limit_examples(200)
@given(journal=mutate_lines(LINES))
def test_damaged_journal_opens_or_raises_tune_error(directory, journal):
    (directory / "journal.jsonl").write_bytes(journal)
    try:
        results = tune.ResultGrid.from_path(directory)
    except tune.TuneError as error:
        assert "journal.jsonl" in str(error)
        return
    for result in results:
        paths = [result.path, *(saved.path for saved, _ in result.best_checkpoints)]
        assert all(os.path.normpath(path).startswith(f"{directory}/") for path in paths)
        assert isinstance(result.metrics, dict)


@limit_examples(60)
@given(data=st.data(), name=st.sampled_from(["result.json", "params.json"]))
def test_damaged_trial_files_do_not_affect_other_trials(directory, tmp_path, data, name):
    detached_trial = shutil.copytree(
        FIXTURE_DIRECTORY / UNFINISHED_TRIAL, tmp_path / "detached_trial", dirs_exist_ok=True
    )
    original = (
        (FIXTURE_DIRECTORY / UNFINISHED_TRIAL / name)
        .read_bytes()
        .replace(b'"_record":[1,1', b'"_record":[2,2')
    )
    (directory / "journal.jsonl").write_bytes(KILLED_JOURNAL)
    damaged = data.draw(mutate_lines([original]))
    for trial in (detached_trial, directory / UNFINISHED_TRIAL):
        (trial / name).write_bytes(damaged)
    assert summarize_results(directory)[1][:4] == summarize_results(FIXTURE_DIRECTORY)[1][:4]
    try:
        assert isinstance(tune.Result.from_path(detached_trial).config, dict)
    except tune.TuneError as error:
        assert "params.json is damaged" in str(error)


@limit_examples(100)
@given(data=mutate_lines([b'{"action":"priority","trial":"a","priority":1}']) | st.just(b"[" * 60_000))
def test_damaged_request_or_nested_fit_list_is_ignored(directory, data):
    (directory / UNFINISHED_TRIAL / ".nested-fits").write_bytes(data + b"\0")
    assert all(
        Path(path, "journal.jsonl").exists() for path in list_nested_fits(str(directory / UNFINISHED_TRIAL))
    )
    with closing(RequestInbox(str(directory))) as inbox:
        (directory / ".requests/0.ask").write_bytes(data)
        send_request(str(directory), Request("why", "last"))
        assert inbox.receive_requests()[-1][1] == Request("why", "last")


@pytest.mark.parametrize("depth", [200, 900, 100_000])
def test_deep_nesting_error_names_the_line(directory, depth):
    deep = b'"metrics":{"deep":' + b'{"a":' * depth + b"1" + b"}" * depth + b","
    (directory / "journal.jsonl").write_bytes(JOURNAL_BYTES.replace(b'"metrics":{', deep, 1))
    with pytest.raises(tune.TuneError, match=r"Line 5 of .* nested"):
        summarize_results(directory)


@pytest.mark.parametrize(
    "saved",
    [
        JOURNAL_BYTES.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + JOURNAL_BYTES,
        JOURNAL_BYTES[:-1],
        JOURNAL_BYTES.replace(b"\n", b"\n \n"),
    ],
    ids=["crlf", "bom", "no final newline", "blank lines"],
)
def test_journal_saved_by_editor_is_readable_and_appendable(directory, saved):
    (directory / "journal.jsonl").write_bytes(saved)
    assert summarize_results(directory) == summarize_results(FIXTURE_DIRECTORY)
    reader = JournalReader(str(directory))
    assert len(list(reader)) == len(LINES)
    with closing(JournalWriter(str(directory), new=False)) as journal:
        last = list(journal.recover())[-1]
        journal.append([last])
    assert list(reader) == [last] and len(list(JournalReader(str(directory)))) == len(LINES) + 1


@pytest.mark.parametrize("kind", ["pipe", "link"])
def test_pipes_and_links_out_of_the_directory_are_not_read(directory, tmp_path, kind):
    def replace_with_special_file(path):
        outside = shutil.move(path, tmp_path / path.name)
        os.mkfifo(path) if kind == "pipe" else path.symlink_to(outside)

    (directory / "journal.jsonl").write_bytes(KILLED_JOURNAL)
    log = directory / UNFINISHED_TRIAL / "result.json"
    log.write_bytes(log.read_bytes().replace(b'"_record":[1,1', b'"_record":[2,2'))
    assert len(tune.ResultGrid.from_path(directory).state.trials[4].history) == 2
    replace_with_special_file(log)
    assert len(tune.ResultGrid.from_path(directory).state.trials[4].history) == 1
    replace_with_special_file(directory / "journal.jsonl")
    with pytest.raises((tune.TuneError, FileNotFoundError), match=r"journal\.jsonl"):
        summarize_results(directory)


def test_journal_cannot_name_arbitrary_directory_as_checkpoint(directory):
    (directory / "journal.jsonl").write_bytes(JOURNAL_BYTES.replace(b'["checkpoint_000000"', b'["Documents"'))
    with pytest.raises(tune.TuneError, match=r"Line 5 of .*checkpoint"):
        summarize_results(directory)


def test_reading_results_unpickles_nothing(directory, tmp_path):
    class SideEffect:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = pickle.dumps(SideEffect())
    for name in (
        "tuner.pkl",
        *(
            f"{trial.name}/{file}.pkl"
            for trial in FIXTURE_DIRECTORY.glob("train_*")
            for file in ("params", "error")
        ),
    ):
        (directory / name).write_bytes(payload)
    pickled = b'"event":"added","pickled":"' + base64.b64encode(payload) + b'"'
    (directory / "journal.jsonl").write_bytes(JOURNAL_BYTES.replace(b'"event":"added"', pickled))
    results = tune.ResultGrid.from_path(directory)
    assert len(results.errors) == 1 and len(tune.load(directory)) == len(results.get_dataframe()) == 5
    assert tune.Result.from_path(results[3].path).config["rate"] == 4
    assert not (tmp_path / "ran").exists()
