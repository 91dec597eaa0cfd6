import os
import shutil

import pytest

import tuner as tune
from tuner.core import records as r
from tuner.storage.journal import JournalWriter
from tuner.ui.report.page import write_page
from tuner.ui.report.study import Study


@pytest.fixture
def store_experiment(tmp_path):
    """`store_experiment(configs, scores)` writes an experiment's journal, two trials at a time, and opens it.

    A score is a number or report, a list of them that a scheduler ends,
    an exception, or None for a trial that is still waiting.
    """

    def store_experiment(
        configs, scores, *, name="search", metric="loss", mode="min", grid=(), gpus=False, space=None, **fit
    ):
        directory = tmp_path / "experiments" / name.replace("/", "_")
        directory.mkdir(parents=True)
        space = space or dict.fromkeys(grid, "grid_search([])")
        records = [
            r.Created(1e9, r.FORMAT_VERSION, name, "0" * 16, "train", space),
            r.FitStarted(1e9, total=len(configs), metric=metric, mode=mode, **fit),
        ]
        for index, (config, score) in enumerate(zip(configs, scores, strict=True)):
            trial_id, start = f"t{index:05d}", 1e9 + 1 + 10 * (index // 2)
            records.append(
                r.Added(start, trial_id, f"train_{trial_id}", trial_id, "", config, varied=list(config))
            )
            if score is None:
                continue
            gpu_ids = [f"GPU-{index % 2}a2b3c4d-0000"] if gpus else []
            records.append(r.Started(start, trial_id, 1, gpu_ids, 1.5, 1.0 if gpus and index > 1 else 0))
            if isinstance(score, Exception):
                failure = r.Failure(type(score).__name__, str(score), f"Traceback\n{score}")
                records.append(r.Ended(start + 2, trial_id, "ERROR", "error", failure))
                continue
            for step, value in enumerate(score if isinstance(score, list) else [score], 1):
                records.append(
                    r.Reported(
                        start + 1,
                        trial_id,
                        step,
                        step,
                        {"training_iteration": step}
                        | (value if isinstance(value, dict) else {metric: value}),
                    )
                )
            records.append(
                r.Ended(
                    start + 8, trial_id, "TERMINATED", "scheduler" if isinstance(score, list) else "completed"
                )
            )
        journal = JournalWriter(str(directory), new=True)
        journal.append(records)
        journal.close()
        return tune.ResultGrid.from_path(directory)

    return store_experiment


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """`open_report(results)` opens their report offline. Any request, dialog or error of the page fails the test."""
    context = browser.new_context(offline=True)
    problems = []

    def open_report(*results, width=1300, color_scheme="light"):
        path = tmp_path / "report.html"
        write_page(Study([grid.state for grid in results]), path)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=color_scheme)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#range")
        return page

    yield open_report
    context.close()
    assert problems == []
