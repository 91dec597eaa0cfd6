"""Nested tasks stay bounded, programs that terminate on Ray terminate, and a deadlock raises."""

import asyncio
import os
import threading
import time

import psutil
import pytest

import runtime as ray
from runtime.exceptions import (
    DeadlockError,
)
from runtime.util.queue import Queue

TOO_MANY_ACTORS = """
import runtime as ray
ray.init(num_cpus=8, resources={"device": 4})

@ray.remote(resources={"device": 1})
class Trainer:
    def ping(self):
        return "pong"

trainers = [Trainer.remote() for _ in range(8)]
ray.get([trainer.ping.remote() for trainer in trainers])
"""


@ray.remote
class Counter:
    count = 0

    def add(self, n):
        self.count += n
        return self.count

    def call(self, other):
        return ray.get(other.add.remote(1))


def test_recursion_on_one_cpu(start_runtime):
    start_runtime(num_cpus=1)

    @ray.remote
    def fibonacci(n):
        return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert ray.get(fibonacci.remote(9)) == 34


def test_many_parents_use_few_processes_though_children_queue_for_one_resource(start_runtime):
    start_runtime(num_cpus=2, resources={"device": 1})
    run_child = ray.remote(lambda: time.sleep(0.002)).options(resources={"device": 1}, max_calls=1)

    @ray.remote
    def run_parent():
        for _ in range(3):
            ray.get(run_child.remote())
        return os.getpid()

    assert len(set(ray.get([run_parent.remote() for _ in range(60)]))) <= 3


def test_await_releases_the_cpu(start_runtime):
    start_runtime(num_cpus=1)

    async def await_child():
        return await ray.remote(lambda: 7).remote()

    assert ray.get(ray.remote(lambda: asyncio.run(await_child())).remote()) == 7


@pytest.mark.parametrize("pause", [0, 0.06])
def test_barrier_with_more_tasks_than_cpus_completes(two_cpus, pause):
    @ray.remote
    def wait_at_barrier(counter):
        ray.get(counter.add.remote(1))
        while ray.get(counter.add.remote(0)) < 4:
            time.sleep(pause)
        return True

    counter = Counter.remote()
    assert all(ray.get([wait_at_barrier.remote(counter) for _ in range(4)]))


def test_consumers_queued_before_their_producer(two_cpus):
    @ray.remote
    def produce_or_consume(queue, produces):
        return [queue.put(i) for i in range(4)] if produces else queue.get()

    queue = Queue()
    *consumed, _ = ray.get([produce_or_consume.remote(queue, i == 4) for i in range(5)])
    assert sorted(consumed) == [0, 1, 2, 3]


def assert_explains_deadlock(text):
    assert "DeadlockError" in text
    assert "actor Trainer needs 1 of 'device'" in text
    assert "held by 4 x actor Trainer" in text
    assert "evictable=True" in text


def test_too_many_actors_in_a_script(run_script):
    assert_explains_deadlock(run_script(TOO_MANY_ACTORS, returncode=1).stderr)


def test_too_many_actors_in_a_notebook():
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    printed = []

    def run(code):
        def record_output(message):
            printed.append(message["content"].get("text", ""))

        return kernel.execute_interactive(code, timeout=120, output_hook=record_output)["content"]

    try:
        reply = run("import tqdm; bar = tqdm.tqdm(total=1)" + TOO_MANY_ACTORS)
        assert_explains_deadlock(reply["ename"] + reply["evalue"])
        run("del trainers; ray.get(ray.remote(lambda: print('from a worker')).remote()); ray.shutdown()")
        assert "from a worker" in "".join(printed)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_parent_holding_its_childs_limiter_raises(start_runtime):
    start_runtime(num_cpus=2, resources={"limiter": 1})
    limited = ray.remote(resources={"limiter": 1})

    @limited
    def run_child():
        pass

    @limited
    def run_parent():
        ray.get(run_child.remote())

    with pytest.raises(DeadlockError, match="Take limiter off run_parent"):
        ray.get(run_parent.remote())


def test_actor_waiting_for_itself_raises(two_cpus):
    counter = Counter.remote()
    with pytest.raises(DeadlockError, match="waits behind earlier calls"):
        ray.get(counter.call.remote(counter))


def test_no_deadlock_while_a_thread_could_kill_the_holder(two_cpus):
    holder = Counter.options(num_cpus=2).remote()
    threading.Timer(2.5, ray.kill, [holder]).start()
    assert ray.get(ray.remote(lambda: 1).remote()) == 1


def test_no_deadlock_when_only_a_cycle_references_the_holder(two_cpus):
    cycle = [Counter.options(num_cpus=2).remote()]
    cycle.append(cycle)
    ray.get(cycle[0].add.remote(1))
    del cycle
    assert ray.get(ray.remote(lambda: 1).remote()) == 1


def test_no_deadlock_in_a_wait_with_timeout(two_cpus):
    holder = Counter.options(num_cpus=2).remote()
    ref = ray.remote(lambda: 1).remote()
    assert ray.wait([ref], timeout=2.5) == ([], [ref])
    state = ray.state()
    assert "held by actor Counter" in state["tasks"][0]["why"]
    assert psutil.pid_exists(state["actors"][0]["pid"])
    assert state["actors"][0]["created_at"].startswith(__file__)
    del holder
    assert ray.get(ref) == 1


def test_idle_event_loop_gets_deadlock_error(two_cpus):
    holder = Counter.options(num_cpus=2).remote()

    async def main():
        await ray.remote(lambda: 1).remote()

    with pytest.raises(DeadlockError, match="held by actor Counter"):
        asyncio.run(main())

    async def kill_holder_later():
        asyncio.get_running_loop().call_later(2.5, ray.kill, holder)
        await main()

    asyncio.run(kill_holder_later())


def test_no_deadlock_while_a_forked_child_could_kill_the_holder(run_script):
    run_script("""
        import multiprocessing, time, runtime as ray
        ray.init(num_cpus=1)
        holder = ray.remote(type("Holder", (), {})).options(num_cpus=1).remote()
        multiprocessing.get_context("fork").Process(target=lambda: time.sleep(2.5) or ray.kill(holder)).start()
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
    """)
