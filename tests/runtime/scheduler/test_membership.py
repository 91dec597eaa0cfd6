"""Machines that join and leave a cluster."""

import pytest
from scheduler_simulation import Simulation

from runtime.scheduler.events import ClusterStatus, MachineSuspended
from runtime.scheduler.machines import Machine


def make_cluster(machine_count, cpus=1, can_scale_up=False):
    simulation = Simulation(cpus)
    simulation.send_event(ClusterStatus(can_scale_up))
    simulation.checks_invariants = machine_count < 10
    for _ in range(machine_count - 1):
        simulation.add_machine(cpus)
    return simulation


def get_machine_id(simulation, task_id):
    return simulation.get_attempt(task_id).allocation.machine_id


def test_task_waits_for_the_first_machine_with_a_notice():
    simulation = make_cluster(1, can_scale_up=True)
    simulation.lose_machine(0)
    task = simulation.submit()
    assert not simulation.run_stalled(5)
    assert simulation.notices == ["The task f waits for the cluster's first machine."]
    simulation.add_machine()
    assert simulation.get_running_task_ids() == [task]


def test_request_is_infeasible_only_once_the_cluster_cannot_scale_up():
    simulation = make_cluster(2, can_scale_up=True)
    task = simulation.submit(gpus=1)
    assert not simulation.run_stalled(5)
    assert (
        "waits for a machine with 1 GPU to join" in simulation.scheduler.describe_state()["tasks"][0]["why"]
    )
    simulation.send_event(ClusterStatus(can_scale_up=False))
    simulation.advance_time(0.5)
    assert simulation.get_error_type(task) == "InfeasibleError"


def test_stall_is_a_deadlock_only_if_the_cluster_cannot_scale_up():
    simulation = make_cluster(2, can_scale_up=True)
    for _ in range(2):
        simulation.create_ready_actor(cpus=1)
    simulation.create_actor(cpus=1)
    assert not simulation.run_stalled(5)
    assert "Waiting for another machine" in simulation.notices[0]
    assert "2 CPUs are held by 2 x actor A" in simulation.notices[0]
    simulation.send_event(ClusterStatus(can_scale_up=False))
    assert simulation.run_stalled()


@pytest.mark.parametrize(
    ("options", "start_count"), [({}, 1), ({"max_retries": 1}, 2), ({"has_inbox": True}, 4)]
)
def test_task_that_loses_its_machine_is_retried_a_bounded_number_of_times(options, start_count):
    simulation = make_cluster(6)
    task = simulation.submit(**options)
    while task in simulation.tasks:
        simulation.lose_machine(get_machine_id(simulation, task))
    assert len(simulation.started_task_ids) == start_count
    assert simulation.get_error_type(task) == "WorkerCrashedError"


def test_tasks_fill_one_machine_first_and_actors_without_cpus_are_spread():
    simulation = make_cluster(3, cpus=2)
    assert [get_machine_id(simulation, simulation.submit()) for _ in range(4)] == [0, 0, 1, 1]
    assert [get_machine_id(simulation, simulation.create_actor()) for _ in range(4)] == [0, 1, 2, 0]


@pytest.mark.parametrize("suspended_count", [0, 1])
def test_start_tests_a_constant_number_of_machines(monkeypatch, suspended_count):
    simulation = make_cluster(300 + suspended_count)
    for machine_id in range(suspended_count):  # It has free resources, and so stays the first candidate.
        simulation.send_event(MachineSuspended(machine_id, True))
    tasks = [simulation.submit() for _ in range(500)]
    calls, find_allocation = [], Machine.find_allocation
    monkeypatch.setattr(
        Machine, "find_allocation", lambda *args: calls.append(args) or find_allocation(*args)
    )
    for task in reversed(tasks[100:300]):
        simulation.finish(task)
    assert len(simulation.started_task_ids) == 500
    assert len(calls) <= 5 * 200
