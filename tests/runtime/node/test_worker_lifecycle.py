"""Properties of every path through the worker state table."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.node.worker_lifecycle import (
    LIVE_STATES,
    TRANSITIONS,
    WorkerAction,
    WorkerEvent,
    WorkerLifecycle,
    WorkerState,
)


@given(st.lists(st.integers(0, 20), max_size=40))
def test_each_attempt_gets_one_outcome_and_resources_are_released_last(choices):
    lifecycle, counts = WorkerLifecycle(), Counter()

    def handle_event(event):
        for action in lifecycle.handle_event(event):
            if action is WorkerAction.KILL:
                assert counts[WorkerAction.REGISTER_PROCESS] and not counts[WorkerAction.CLEAN_UP]
            assert not counts[WorkerAction.RELEASE_RESOURCES]
            counts[action] += 1
        idle_count = counts[WorkerAction.ADD_TO_IDLE] - counts[WorkerAction.REMOVE_FROM_IDLE]
        assert idle_count == (lifecycle.state is WorkerState.IDLE)
        assert counts[WorkerAction.REPORT_RESULT] <= counts[WorkerAction.REPORT_START]

    for choice in choices:
        if events := list(TRANSITIONS[lifecycle.state]):
            handle_event(events[choice % len(events)])
    for event in (WorkerEvent.PROCESS_ENDED, WorkerEvent.CLEANED_UP, WorkerEvent.GPUS_RELEASED):
        if event in TRANSITIONS[lifecycle.state]:
            handle_event(event)
    assert lifecycle.state is WorkerState.RELEASED
    final_actions = WorkerAction.CLEAN_UP, WorkerAction.REPORT_OUTCOME, WorkerAction.RELEASE_RESOURCES
    assert [counts[action] for action in final_actions] == [1, 1, 1]
    assert counts[WorkerAction.WITHHOLD_RESULT] <= 1


def test_events_that_can_arrive_at_any_time_are_always_valid():
    for state in set(WorkerState) - {WorkerState.RELEASED}:
        assert {WorkerEvent.KILL_REQUESTED, WorkerEvent.EXIT_REQUESTED} <= TRANSITIONS[state].keys()
    for state in LIVE_STATES:
        assert {WorkerEvent.DISCONNECTED, WorkerEvent.PROCESS_ENDED} <= TRANSITIONS[state].keys()


def test_invalid_event_names_the_state():
    with pytest.raises(ValueError, match=r"forking.*task_finished"):
        WorkerLifecycle().handle_event(WorkerEvent.TASK_FINISHED)
