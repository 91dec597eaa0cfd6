"""Order, reservations, bounded nesting, eviction and deadlock detection."""

import pytest
from scheduler_simulation import Simulation

from runtime.protocol import messages
from runtime.protocol.gpu_status import GpuStatus
from runtime.scheduler.events import GpusChanged
from runtime.scheduler.records import ActorPhase

MB = 1 << 20


def test_order_is_priority_then_older_root_deepest_first_then_submission():
    simulation = Simulation(cpus=1)
    parent = simulation.submit("parent")
    normal, urgent = simulation.submit("normal"), simulation.submit("urgent", priority=1)
    children = [simulation.submit("child", simulation.get_client_id(parent)) for _ in range(2)]
    simulation.set_waiting(parent)
    for task in (urgent, *children):
        assert simulation.get_running_task_ids() == [parent, task]
        simulation.finish(task)
    assert simulation.get_running_task_ids() == [parent, normal]


def test_children_inherit_priority():
    simulation = Simulation(cpus=1)
    parent = simulation.submit("parent", priority=5)
    simulation.submit("other", priority=4)
    child = simulation.submit("child", simulation.get_client_id(parent))
    simulation.set_waiting(parent)
    assert simulation.get_running_task_ids() == [parent, child]


def test_small_requests_do_not_starve_a_large_one():
    simulation = Simulation(cpus=2)
    first, second = simulation.submit("small"), simulation.submit("small")
    large = simulation.submit("large", cpus=2)
    simulation.submit("small")
    simulation.finish(first)
    assert simulation.get_running_task_ids() == [second]
    simulation.finish(second)
    assert simulation.get_running_task_ids() == [large]


def test_request_that_ending_tasks_cannot_satisfy_reserves_nothing():
    simulation = Simulation(cpus=2)
    actor = simulation.create_actor(cpus=1)
    simulation.submit("large", cpus=2)
    small = simulation.submit("small")
    assert simulation.get_running_task_ids() == [actor, small]


def test_task_that_waits_for_a_gpu_reserves_no_cpu():
    simulation = Simulation(cpus=2, gpus=1)
    first = simulation.submit("train", gpus=1)
    simulation.submit("evaluate", gpus=1)
    cpu_task = simulation.submit("preprocess")
    assert simulation.get_running_task_ids() == [first, cpu_task]


@pytest.mark.parametrize("excess_bytes", [1, 200 * MB])
def test_memory_request_that_fits_passes_a_similar_one_that_does_not(excess_bytes):
    simulation = Simulation(memory=2000 * MB)
    actor = simulation.create_ready_actor(memory=1200 * MB)
    simulation.submit(memory=800 * MB + excess_bytes)
    fitting = simulation.submit(memory=800 * MB)
    assert simulation.get_running_task_ids() == [actor, fitting]


def test_gpu_memory_request_that_fits_passes_a_similar_one_that_does_not():
    simulation = Simulation(gpus=1)
    simulation.send_event(GpusChanged(0, [GpuStatus("0", total_bytes=2000 * MB, external_bytes=1200 * MB)]))
    simulation.submit(gpu_memory=1000 * MB)
    fitting = simulation.submit(gpu_memory=600 * MB)
    assert simulation.get_running_task_ids() == [fitting]


def test_actor_is_evicted_for_a_memory_request_behind_similar_ones_that_cannot_fit():
    simulation = Simulation(memory=2000 * MB)
    simulation.create_ready_actor(name="Pinned", memory=1200 * MB)
    evictable = simulation.create_ready_actor(memory=700 * MB, evictable=True)
    for size in (1000, 1000, 1000, 600):
        simulation.submit(memory=size * MB)
    simulation.advance_time(0.1)
    assert simulation.tasks[evictable].actor.phase is ActorPhase.EVICTING


def test_distinct_memory_requests_share_few_scheduling_classes():
    simulation = Simulation(cpus=1, memory=2000 * MB)
    simulation.checks_invariants = False
    actor = simulation.create_ready_actor(memory=1200 * MB)
    sizes = [(600 + index * 7 % 400) * MB + index for index in range(2000)]
    tasks = {simulation.submit(memory=size): size for size in sizes}
    while running := [task for task in simulation.get_running_task_ids() if task != actor]:
        assert len(simulation.scheduler.queue.classes) < 30
        simulation.finish(running[0])
    assert simulation.started_task_ids[1:] == [task for task, size in tasks.items() if size <= 800 * MB]


def test_resumed_task_counts_as_blocked_for_50_ms():
    simulation = Simulation(cpus=1)
    parent = simulation.submit("parent")
    simulation.set_waiting(parent)
    simulation.set_waiting(parent, False)
    simulation.advance_time(0.049)
    assert simulation.machines[0].available.cpus > 0
    simulation.advance_time(0.002)
    assert simulation.machines[0].available.cpus == 0


def test_400_parents_start_two_at_a_time_while_their_children_queue_for_one_gpu():
    simulation = Simulation(cpus=2, gpus=1)
    simulation.checks_invariants = False
    parents = [simulation.submit("fit") for _ in range(400)]
    for parent in parents[:2]:
        simulation.submit("trial", simulation.get_client_id(parent), gpus=1)
        simulation.set_waiting(parent)
    simulation.advance_time(60)
    assert [task for task in simulation.get_running_task_ids() if task in parents] == parents[:2]


def test_kth_extra_instance_starts_after_k_times_50_ms():
    simulation = Simulation(cpus=2)
    parents = [simulation.submit("waiter") for _ in range(6)]
    simulation.set_waiting(parents[0])
    for k in (1, 2, 3):
        simulation.set_waiting(parents[k])
        simulation.advance_time(k * 0.05 - 0.001)
        assert len(simulation.get_running_task_ids()) == k + 1
        simulation.advance_time(0.012)
        assert len(simulation.get_running_task_ids()) == k + 2


def test_stall_starts_extra_instances_before_it_is_declared_a_deadlock():
    simulation = Simulation(cpus=1, limiter=1)
    simulation.set_waiting(simulation.submit("holder", cpus=0, custom=["limiter"]))
    parents = [simulation.submit("parent") for _ in range(2)]
    simulation.submit("child", simulation.get_client_id(parents[0]), custom=["limiter"])
    simulation.set_waiting(parents[0])
    assert not simulation.run_stalled()
    assert parents[1] in simulation.get_running_task_ids()


def test_parent_that_holds_what_its_child_requests_gets_deadlock_error():
    simulation = Simulation(cpus=2, limiter=1)
    parent = simulation.submit("parent", custom=["limiter"])
    simulation.submit("child", simulation.get_client_id(parent), custom=["limiter"])
    simulation.set_waiting(parent)
    [deadlock] = simulation.run_stalled()
    assert deadlock.client_id == simulation.get_client_id(parent)
    assert "task child needs 1 of 'limiter'" in deadlock.message.message
    assert "held by task parent (blocked)" in deadlock.message.message


def test_wait_for_an_externally_used_gpu_is_printed_once_and_is_no_deadlock():
    simulation = Simulation(gpus=1)
    simulation.send_event(
        GpusChanged(0, [GpuStatus("0", total_bytes=100, external_bytes=60, holder="pid 7")])
    )
    task = simulation.submit(gpus=1)
    assert not simulation.run_stalled(30)
    [notice] = simulation.notices
    assert "pid 7" in notice
    simulation.send_event(GpusChanged(0, [GpuStatus("0", total_bytes=100)]))
    simulation.place_tasks()
    assert simulation.get_running_task_ids() == [task]


def test_long_async_call_is_printed_once_and_is_no_deadlock():
    simulation = Simulation()
    simulation.call_actor(simulation.create_ready_actor(is_async=True))
    assert not simulation.run_stalled(30)
    [notice] = simulation.notices
    assert "call A.m has waited" in notice


def test_evictable_actors_are_evicted_no_more_than_the_calls_require():
    simulation = Simulation(cpus=8, gpus=4)
    actors = [simulation.create_actor(gpus=1, evictable=True) for _ in range(8)]
    for _ in range(3):
        calls = [simulation.call_actor(actor) for actor in actors]
        while any(call in simulation.tasks for call in calls):
            for attempt in list(simulation.attempts.values()):
                actor = attempt.task.actor
                if actor.phase is ActorPhase.EVICTING:
                    simulation.finish(attempt.task.id)
                elif actor.sent_calls:
                    simulation.finish(next(iter(actor.sent_calls)))
                else:
                    simulation.send_message(attempt.client_id, messages.ActorConstructed())
            simulation.advance_time(0.01)
    assert len(simulation.started_task_ids) == 4 + 3 * 4
