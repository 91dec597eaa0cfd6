"""The private working directory of a command's trial."""

import os
import time
from pathlib import Path

import pytest

import tuner as tune
from tuner.integration.command import workspace
from tuner.integration.command.workspace import Workspace


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, content in {
        "project/out/best.pt": "manual",
        "project/train.py": "",
        "data/offset": "10",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def create_workspace(project, shared_paths=()):
    trial_directory = project / "results/experiment/trial"
    trial_directory.mkdir(parents=True, exist_ok=True)
    created = Workspace(str(project), str(trial_directory), shared_paths)
    created.create(["python", "train.py"])
    return created


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in Path(directory).rglob("*") if not path.is_dir()
    )


def test_trials_read_inputs_and_only_their_own_outputs(run_fit, project):
    (project / "train.py").write_text(
        "import sys\n"
        "assert open('out/best.pt').read() == 'manual'\n"
        "open('out/best.pt', 'w').write(sys.argv[1])\n"
        "print('loss', int(open('out/best.pt').read()) + int(open('../data/offset').read()))\n"
    )
    results = run_fit(
        tune.command("python train.py {x}", {"loss": r"loss (.+)"}), {"x": tune.grid_search([1, 2, 3])}
    )
    assert [result.metrics["loss"] for result in results] == [11, 12, 13]
    assert (project / "out/best.pt").read_text() == "manual"
    assert list_files(f"{results[1].path}/workdir") == ["out/best.pt"]
    assert not os.path.exists(f"{results[1].path}/.workdir")


def test_attempt_after_kill_sees_its_outputs_and_current_inputs(project):
    (create_workspace(project).path / "out/last.pt").write_text("epoch 3")
    (project / "train.py").write_text("fixed")
    retry = create_workspace(project)
    assert [(retry.path / name).read_text() for name in ("out/last.pt", "train.py")] == ["epoch 3", "fixed"]
    retry.collect_outputs()
    assert list_files(project / "results/experiment/trial") == ["workdir/out/last.pt"]


@pytest.mark.parametrize("limit", ["_MAX_COPIED_MODEL_BYTES", "_MAX_DIRECTORY_ENTRIES"])
@pytest.mark.parametrize("shared_paths", [[], ["out"]])
def test_write_through_link_is_detected_unless_shared(project, monkeypatch, limit, shared_paths):
    monkeypatch.setattr(workspace, limit, 0)
    linked = create_workspace(project, shared_paths)
    assert linked.find_modified_shared_file() is None
    time.sleep(0.02)  # File times have the resolution of a kernel tick.
    (linked.path / "out/best.pt").write_text("trial")
    assert linked.find_modified_shared_file() == (None if shared_paths else str(project / "out/best.pt"))


@pytest.mark.parametrize("shared_paths", [[], ["../data"]])
def test_write_to_existing_sibling_directory_is_detected_unless_shared(project, shared_paths):
    (project / "train.py").write_text("save('../data/best.pt')")
    (project.parent / "unrelated").mkdir()
    linked = create_workspace(project, shared_paths)
    time.sleep(0.02)
    (project.parent / "unrelated/notes").write_text("another project")
    assert linked.find_modified_shared_file() is None
    (linked.path / "../data/best.pt").write_text("trial")
    expected = None if shared_paths else str(project.parent / "data/best.pt")
    assert linked.find_modified_shared_file() == expected
