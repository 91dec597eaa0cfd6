"""The scheduler alone, with simulated machines: `python benchmarks/scheduler_scale.py [MACHINES [TASKS]]`.

All tasks are queued first. Then they finish in random order, with one placement for each, and after every
1,000th a machine is lost and another joins. No process or socket is involved, so this is an upper bound.
"""

import gc
import random
import resource
import sys
import time
from itertools import count

from runtime.protocol.messages import PutObject, SubmitTask, UpdateReferences
from runtime.protocol.program import Program
from runtime.protocol.records import (
    CPU,
    MEMORY,
    UNIT,
    CallSite,
    ResourceRequest,
    TaskOptions,
    Value,
    ValueKind,
)
from runtime.scheduler import events
from runtime.scheduler.core import Scheduler
from runtime.scheduler.instructions import Send, StartAttempt

CPUS_PER_MACHINE = 16
DRIVER_ID, FUNCTION_ID = 1, 2
SITE, EMPTY_VALUE = CallSite("", 0), Value(ValueKind.RETURNED)


def simulate_run(machine_count, task_count):
    """Return the CPU seconds to submit the tasks, and to run them."""
    scheduler, ids, generator = Scheduler(), count(10), random.Random(0)
    running_attempt_ids, result_count = [], 0

    def send_event(event):
        nonlocal result_count
        for instruction in scheduler.handle_event(event):
            if type(instruction) is StartAttempt:
                send_event(events.AttemptStarted(instruction.attempt_id, next(ids), 0))
                running_attempt_ids.append(instruction.attempt_id)
            elif type(instruction) is Send:
                send_event(
                    events.ClientMessage(DRIVER_ID, UpdateReferences([], [instruction.message.object_id]))
                )
                result_count += 1

    def add_machine():
        send_event(events.MachineAdded(next(ids), {CPU: CPUS_PER_MACHINE * UNIT, MEMORY: 1 << 36}, []))

    send_event(events.ClusterStatus(can_scale_up=False))
    send_event(
        events.ClientMessage(DRIVER_ID, PutObject(FUNCTION_ID, EMPTY_VALUE, SITE, "function", Program("f")))
    )
    for _ in range(machine_count):
        add_machine()
    options, start_time = TaskOptions("f", ResourceRequest(UNIT), max_retries=-1), time.process_time()
    for _ in range(task_count):
        send_event(
            events.ClientMessage(
                DRIVER_ID, SubmitTask(next(ids), FUNCTION_ID, options, EMPTY_VALUE, (), SITE)
            )
        )
        send_event(events.PlacementRequested())
    submitted_time = time.process_time()
    while running_attempt_ids:
        index = generator.randrange(len(running_attempt_ids))
        running_attempt_ids[index], running_attempt_ids[-1] = (
            running_attempt_ids[-1],
            running_attempt_ids[index],
        )
        if attempt := scheduler.attempts.by_id.get(running_attempt_ids.pop()):
            send_event(events.ClockAdvanced(scheduler.timers.now + 1e-4))
            send_event(events.AttemptFinished(attempt.id, [EMPTY_VALUE]))
            send_event(events.ResourcesReleased(attempt.id))
            if result_count % 1000 == 0:
                send_event(events.MachineLost(attempt.allocation.machine_id, [], "simulated"))
                add_machine()
            if scheduler.needs_placement:
                send_event(events.PlacementRequested())
    assert result_count == task_count and not scheduler.tasks.by_id
    return submitted_time - start_time, time.process_time() - submitted_time


def main(max_machines=1000, max_tasks=1_000_000):
    gc.set_threshold(20_000, 20, 20)  # As in the node.
    print(f"{'machines':>8} {'tasks':>9} {'submit':>9} {'run':>9} {'tasks/s':>8} {'peak':>8}")
    sizes = [
        (max(1, max_machines // 100), max_tasks // 10),
        (max_machines, max_tasks // 10),
        (max_machines, max_tasks),
    ]
    for machine_count, task_count in sizes:
        durations = simulate_run(machine_count, task_count)
        columns = [f"{seconds / task_count * 1e6:6.1f} us" for seconds in durations]
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        rate = task_count / sum(durations)
        print(f"{machine_count:8} {task_count:9}", *columns, f"{rate:8.0f} {peak_mb:5} MB", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
