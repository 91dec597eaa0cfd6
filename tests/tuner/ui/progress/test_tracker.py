import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tuner as tune
from tuner.core import records as r
from tuner.core.state import ExperimentState
from tuner.storage.checkpoint import SavedCheckpoint
from tuner.ui import text
from tuner.ui.progress import summary
from tuner.ui.progress.tracker import ProgressTracker


def create_tracker(**fit):
    state = ExperimentState("/x", r.Created(0, 1, "x", "0" * 16, "train", {}), SavedCheckpoint)
    state.apply_record(r.FitStarted(0, **{"metric": "m", "mode": "min", **fit}))
    return state, ProgressTracker(state, row_count=3)


def add_trial(state, tracker, scores, end=None, group=None, failure=None, reason="completed"):
    trial_id = f"t{len(state.trials)}"
    records = [r.Added(0, trial_id, trial_id, trial_id, "", {}, group=group), r.Started(0, trial_id)]
    records += [r.Reported(0, trial_id, step, step, {"m": score}) for step, score in enumerate(scores, 1)]
    if end is not None:
        records.append(r.Ended(end, trial_id, "ERROR" if failure else "TERMINATED", reason, failure))
    for record in records:
        state.apply_record(record)
    tracker.handle_records(records)


@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from([0, 1, 2.5, -3, math.nan, math.inf, "x"]), max_size=2), st.booleans()
        )
    ),
    st.sampled_from(["min", "max"]),
    st.booleans(),
)
def test_find_best_matches_get_best_result(trials, mode, is_repeated):
    state, tracker = create_tracker(mode=mode)
    for index, (scores, has_ended) in enumerate(trials):
        add_trial(state, tracker, scores, 1 if has_ended else None, index // 2 if is_repeated else None)
        best = tracker.find_best()
        if index and best:
            assert best[0].trial_id == tune.ResultGrid(state).get_best_result().trial_id
        elif index and not is_repeated:
            with pytest.raises(RuntimeError):
                tune.ResultGrid(state).get_best_result()


def test_remaining_time_follows_rate_and_budget():
    state, tracker = create_tracker(total=10)
    assert tracker.get_progress(5).remaining_s is None
    add_trial(state, tracker, [1], end=10)
    add_trial(state, tracker, [1], end=20)
    assert [tracker.get_progress(now).remaining_s for now in (20, 25, 500)] == [80, 75, 71]
    assert tracker.get_progress(20).counts["waiting"] == 8
    state.fit.time_budget_s = 50
    assert tracker.get_progress(20).remaining_s == 30


def test_failures_are_grouped_ignoring_numbers():
    state, tracker = create_tracker()
    for message in ["no key", "needs 1.5 GiB at 0x7f", "needs 20 GiB at 0x3a"]:
        add_trial(state, tracker, [], end=1, failure=r.Failure("E", message))
    assert summary.describe_failures(state.trials) == [
        "2 failed with E: needs 1.5 GiB at 0x7f (first: trial t1)",
        "1 failed with E: no key (trial t0)",
    ]


def test_table_aligns_wide_characters():
    assert text.format_table([["名前", "n"], ["abcde", "1"]]).splitlines() == [
        "名前   n",
        "-----  -",
        "abcde  1",
    ]


def test_trials_that_a_scheduler_stopped_early_count_as_pruned():
    state, tracker = create_tracker(total=4)
    for scores, reason in [([3], "scheduler"), ([2, 1], "scheduler"), ([5], "completed"), ([4], "requested")]:
        add_trial(state, tracker, scores, end=1, reason=reason)
    tracker.handle_records(
        [r.Ended(1, "t3", "TERMINATED", "requested")]
    )  # As a reader that starts late does.
    progress = tracker.get_progress(2)
    assert summary.format_headline(progress).endswith("2 done, 1 pruned, 1 stopped of 4 trials.")
    assert progress.finished_count == 4
