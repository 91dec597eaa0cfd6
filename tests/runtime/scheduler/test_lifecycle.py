"""Arguments, cancellation, generators, timeouts and unhandled errors."""

import pytest
from scheduler_simulation import DRIVER, RAISED, Simulation, make_value

from runtime.protocol import messages
from runtime.protocol.records import STREAMING, RetryHints, make_failure
from runtime.scheduler import events
from runtime.scheduler.records import TaskState


@pytest.fixture
def simulation():
    return Simulation()


def get_interrupted_ids(simulation):
    return [send.message.task_id for send in simulation.pop_sent(messages.InterruptTask)]


def test_call_that_waits_for_its_arguments_delays_only_the_same_caller(simulation):
    actor, producer = simulation.create_ready_actor(), simulation.submit()
    first, second = simulation.call_actor(actor, dependencies=[producer]), simulation.call_actor(actor)
    other = simulation.call_actor(actor, simulation.get_client_id(producer))
    simulation.finish(producer)
    sent_ids = [send.message.assignment.task_id for send in simulation.pop_sent(messages.RunActorCall)]
    assert sent_ids == [other, first, second]


def test_long_dependency_chain_fails_and_is_freed_without_recursion(simulation):
    simulation.checks_invariants = False
    chain = [simulation.submit()]
    for _ in range(5000):
        chain.append(simulation.submit(dependencies=chain[-1:], references=chain[-1:]))
    simulation.crash(chain[0])
    assert not simulation.tasks
    simulation.drop_references(*chain)
    assert len(simulation.scheduler.objects.entries) == 2  # The function and its sources.
    assert len(simulation.unhandled_errors) == 1


def test_tasks_beyond_the_limit_are_refused_at_once(monkeypatch):
    monkeypatch.setattr("runtime.scheduler.lifecycle.MAX_UNFINISHED_TASKS", 3)
    simulation = Simulation(cpus=1)
    first, *_, refused = [simulation.submit() for _ in range(4)]
    assert simulation.get_error_type(refused) == "InfeasibleError"
    simulation.finish(first)
    assert simulation.submit() in simulation.tasks


def test_transition_that_is_not_in_the_table_raises(simulation):
    task = simulation.tasks[simulation.submit(cpus=2)]
    with pytest.raises(
        RuntimeError, match=r"Invalid transition of <task f .*: running> to the state running"
    ):
        simulation.scheduler.tasks.transition(task, TaskState.RUNNING)


def test_unreferenced_actor_is_killed_in_its_constructor_and_exits_normally_afterwards(simulation):
    starting, ready = simulation.create_actor(), simulation.create_ready_actor()
    simulation.drop_references(starting, ready)
    assert [stop.attempt_id for stop in simulation.stops] == [simulation.get_attempt(starting).id]
    assert [send.client_id for send in simulation.pop_sent(messages.ExitWorker)] == [
        simulation.get_client_id(ready)
    ]


@pytest.mark.parametrize("is_call", [False, True])
@pytest.mark.parametrize("result", [make_value(), RAISED])
def test_cancelled_task_neither_returns_nor_is_retried(simulation, is_call, result):
    task = (
        simulation.call_actor(simulation.create_ready_actor(), max_retries=1)
        if is_call
        else simulation.submit(max_retries=1)
    )
    simulation.cancel(task)
    simulation.finish(task, [result], RetryHints(retryable=result is RAISED))
    assert simulation.get_error_type(task) == "TaskCancelledError"


def test_cancelled_call_behind_a_running_call_fails_at_once(simulation):
    actor = simulation.create_ready_actor()
    running, pending = simulation.call_actor(actor), simulation.call_actor(actor)
    simulation.cancel(pending)
    assert simulation.get_error_type(pending) == "TaskCancelledError"
    simulation.finish(running)
    simulation.finish(pending)
    assert simulation.get_error_type(pending) == "TaskCancelledError"


@pytest.mark.parametrize("recursive", [True, False])
def test_cancelled_call_cancels_only_its_own_children(simulation, recursive):
    actor = simulation.create_ready_actor(max_concurrency=2)
    calls = [simulation.call_actor(actor) for _ in range(2)]
    children = [
        simulation.submit("child", simulation.get_client_id(actor), parent_call_id=call) for call in calls
    ]
    simulation.cancel(calls[0], recursive=recursive)
    assert get_interrupted_ids(simulation) == ([calls[0], children[0]] if recursive else [calls[0]])


def test_child_submitted_after_the_cancellation_is_cancelled_when_the_parent_ends(simulation):
    parent = simulation.submit("parent")
    simulation.cancel(parent)
    child = simulation.submit("child", simulation.get_client_id(parent))
    assert get_interrupted_ids(simulation) == [parent]
    simulation.finish(parent)
    assert get_interrupted_ids(simulation) == [child]


def test_abandoned_generator_is_cancelled_once_its_completion_is_unreferenced(simulation):
    generator = simulation.submit(num_returns=STREAMING)
    simulation.send_message(DRIVER, messages.CloseStream(generator))
    item_id = next(simulation.ids)
    simulation.send_message(
        simulation.get_client_id(generator), messages.YieldItem(generator, 0, make_value(), item_id)
    )
    assert item_id not in simulation.scheduler.objects.entries
    assert simulation.pop_sent(messages.StreamConsumed)[0].message.consumed_bytes > 1 << 60
    assert get_interrupted_ids(simulation) == []
    simulation.drop_references(generator)
    assert get_interrupted_ids(simulation) == [generator]


def test_retried_generator_starts_with_the_consumed_size(simulation):
    generator = simulation.submit(num_returns=STREAMING, max_retries=1)
    simulation.send_message(DRIVER, messages.StreamConsumed(generator, 500))
    simulation.crash(generator)
    assert simulation.scheduler.tasks.make_assignment(simulation.tasks[generator]).consumed_bytes == 500


def test_values_before_an_error_stay_valid_and_the_error_is_reported_once(simulation):
    task = simulation.submit(num_returns=3)
    simulation.finish(task, [make_value(), RAISED, RAISED])
    assert [simulation.scheduler.objects.get_value(task + index) for index in range(3)] == [
        make_value(),
        RAISED,
        RAISED,
    ]
    simulation.drop_references(task, task + 1)
    assert simulation.unhandled_errors == []
    simulation.drop_references(task + 2)
    assert simulation.unhandled_errors == [RAISED]


@pytest.mark.parametrize(
    ("steps", "report_count"),
    [
        ("drop raise", 1),
        ("raise drop", 1),
        ("drop crash", 1),
        ("raise", 0),
        ("raise get drop", 0),
        ("get raise drop", 0),
        ("cancel drop raise", 0),
    ],
)
def test_error_is_reported_only_if_it_is_dropped_unread(simulation, steps, report_count):
    task = simulation.submit()
    actions = {
        "raise": lambda: simulation.finish(task, [RAISED]),
        "crash": lambda: simulation.crash(task),
        "drop": lambda: simulation.drop_references(task),
        "get": lambda: simulation.send_message(DRIVER, messages.ErrorObserved([task])),
        "cancel": lambda: simulation.cancel(task),
    }
    for step in steps.split():
        actions[step]()
    assert len(simulation.unhandled_errors) == report_count


@pytest.mark.parametrize("call_count", [0, 3])
@pytest.mark.parametrize(("cause", "report_count"), [("constructor", 1), ("crash", 1), ("kill", 0)])
def test_unexpected_actor_death_is_reported_once(simulation, cause, call_count, report_count):
    actor = simulation.create_actor()
    simulation.drop_references(*[simulation.call_actor(actor) for _ in range(call_count)])
    if cause == "kill":
        simulation.send_message(DRIVER, messages.KillActor(actor, True))
    if cause == "constructor":
        simulation.finish(actor, [make_failure("ActorDiedError", "raised in its constructor")])
    else:
        simulation.crash(actor)
    assert len(simulation.unhandled_errors) == (report_count if call_count else 0)
    simulation.drop_references(actor)
    assert len(simulation.unhandled_errors) == report_count


def test_suspended_time_does_not_count_against_a_timeout(simulation):
    simulation.submit(timeout=2)
    simulation.send_event(events.ClockAdvanced(61, suspended_seconds=60))
    simulation.advance_time(0.9)
    assert not simulation.stops
    simulation.advance_time(0.2)
    assert simulation.stops


@pytest.mark.parametrize(("answer_seconds", "question_count"), [(60, 1), (0.05, 2)])
def test_only_late_answers_postpone_a_timeout(simulation, answer_seconds, question_count):
    task = simulation.submit(timeout=2, has_inbox=True)
    client_id = simulation.get_client_id(task)
    for request_id in range(1, question_count + 1):
        simulation.send_message(client_id, messages.SendToSubmitter(task, make_value(), 0, request_id))
        simulation.advance_time(answer_seconds)
        simulation.send_message(DRIVER, messages.AnswerQuestion(client_id, request_id, make_value(), 0))
    simulation.advance_time(1.89)
    assert not simulation.stops
    simulation.advance_time(0.02)
    assert simulation.stops


@pytest.mark.parametrize("crashes", [False, True])
def test_out_of_memory_on_a_shared_gpu_uses_no_retry(crashes):
    simulation = Simulation(gpus=1)
    task = simulation.submit(gpus=0.5)
    attempt = simulation.get_attempt(task)
    if crashes:
        cause = make_failure("WorkerCrashedError", "aborted")
        simulation.send_event(events.AttemptCrashed(attempt.id, cause, gpu_out_of_memory=True))
    else:
        simulation.send_event(
            events.AttemptFinished(attempt.id, [RAISED], RetryHints(gpu_out_of_memory=True))
        )
    assert simulation.tasks[task].state is TaskState.QUEUED
    assert simulation.tasks[task].request.gpus > attempt.request.gpus
