"""Which machines an adaptive cluster may retire."""

from scheduler_simulation import Simulation

from runtime.cluster.membership import Membership
from runtime.cluster.messages import DaskWorkers, ReportDemand
from runtime.scheduler import scaling


def test_retirable_machine_gets_no_task_until_dask_has_seen_that_it_is_needed():
    simulation = Simulation(cpus=1)
    simulation.add_machine(cpus=1)
    membership, workers = Membership(simulation.send_event, 10), DaskWorkers({"a": True, "b": True}, True)
    membership.machine_ids = {"a": 0, "b": 1}
    membership.update_workers(workers)
    simulation.send_event(membership.get_status())

    def update_demand(idle_seconds):
        queue, machines = simulation.scheduler.queue, simulation.scheduler.machines
        missing_count = scaling.count_missing_machines(queue, machines, simulation.now)
        needed_ids = scaling.get_needed_machine_ids(queue, machines)
        return membership.update_demand(needed_ids, missing_count, idle_seconds.__getitem__)

    first_task = simulation.submit()
    assert update_demand([0, 9]) == ReportDemand(0, ["b"])
    later_tasks = [simulation.submit() for _ in range(3)]
    simulation.advance_time(1)
    assert update_demand([9, 9]) == ReportDemand(2, [])
    for _ in range(3):
        assert simulation.get_running_task_ids() == [first_task]
        membership.update_workers(workers)
        simulation.place_tasks()
    assert simulation.get_running_task_ids() == [first_task, later_tasks[0]]
