"""Actors: ordering, lifetime, names, restarts, concurrency and eviction."""

import asyncio
import atexit
import enum
import os
import subprocess
import threading
import time

import psutil
import pytest
from remote_definitions import Log

import runtime as ray
from runtime.exceptions import (
    ActorDiedError,
    RayActorError,
    TaskCancelledError,
    TaskTimeoutError,
)


def test_calls_run_in_order_and_handles_can_be_passed(two_cpus):
    log = Log.remote(ray.put("first"))
    log.add.remote(ray.remote(lambda: time.sleep(0.1) or "slow").remote())
    assert ray.get(log.add.remote("quick")) == ["first", "slow", "quick"]
    assert ray.get(ray.remote(lambda handle: ray.get(handle.add.remote(4))).remote(log))[-1] == 4
    assert ray.get(log.get_pair.remote()) == ray.get(list(log.count.remote(2))) == [0, 1]
    assert ray.get(log.run.remote(lambda _: ray.get_runtime_context().current_actor)) == log


def test_invalid_actor_call_raises_in_the_caller(two_cpus):
    log = Log.remote()
    with pytest.raises(AttributeError, match="no method 'ad'"):
        log.ad.remote()
    with pytest.raises(TypeError, match="missing a required argument"):
        log.add.remote()
    with pytest.raises(TypeError, match=r"Log\.remote"):
        Log()
    with pytest.raises(ValueError, match="kill"):
        ray.cancel(log.run.remote(lambda _: time.sleep(600)), force=True)


def test_actor_exits_after_its_last_handle_and_call(two_cpus, wait_until, tmp_path):
    log = Log.remote()
    pid = ray.get(log.get_pid.remote())
    nested = ray.put([log])
    log.run.remote(lambda self: setattr(self, "file", open(tmp_path / "retained", "w")))  # noqa: SIM115
    del log
    last = ray.get(nested)[0].run.remote(lambda self: self.file.write("flushed"))
    del nested
    assert ray.get(last) == 7
    wait_until(lambda: not psutil.pid_exists(pid))
    assert (tmp_path / "retained").read_text() == "flushed"


def test_constructor_exception_is_in_actor_died_error(two_cpus):
    @ray.remote
    class Broken:
        def __init__(self):
            raise KeyError("no model")

        def f(self):
            pass

    with pytest.raises(ActorDiedError, match=r"(?s)Broken raised in its constructor.*no model"):
        ray.get(Broken.remote().f.remote())


def test_named_actor_lookup_and_reuse(two_cpus):
    log = Log.options(name="shared").remote("a")
    assert ray.get_actor("shared") == Log.options(name="shared", get_if_exists=True).remote() == log
    with pytest.raises(ValueError, match="already exists"):
        Log.options(name="shared").remote()
    with pytest.raises(ValueError, match="No live actor"):
        ray.get_actor("shared", namespace="other")
    ray.kill(log)
    Log.options(name="shared", lifetime="detached").remote("b")
    assert ray.get(ray.get_actor("shared").add.remote(1)) == ["b", 1]


def test_kill_fails_running_calls_and_ends_child_actors(two_cpus):
    parent = Log.remote()
    child = ray.get(parent.run.remote(lambda _: Log.remote()))
    running = parent.run.remote(lambda _: time.sleep(600))
    ray.kill(parent)
    with pytest.raises(RayActorError, match=r"kill\(\)"):
        ray.get(running)
    with pytest.raises(ActorDiedError, match="with its creator"):
        ray.get(child.run.remote(lambda _: time.sleep(600)))


def test_restart_fails_only_the_running_call(two_cpus):
    log = Log.options(max_restarts=1).remote("start")
    log.add.remote("lost")
    crash, after = log.run.remote(lambda _: os._exit(3)), log.add.remote("after")
    with pytest.raises(ActorDiedError, match="code 3"):
        ray.get(crash)
    assert ray.get(after) == ["start", "after"]
    log.run.remote(lambda _: os._exit(3))
    with pytest.raises(ActorDiedError):
        ray.get(log.add.remote(1))


def test_task_retries_and_exit_actor(two_cpus):
    log = Log.options(max_restarts=-1, max_task_retries=1).remote()
    assert ray.get(log.run.remote(lambda _: ray.get_runtime_context().attempt_number or os._exit(1))) == 1
    with pytest.raises(ActorDiedError, match="exit_actor"):
        ray.get(log.run.remote(lambda _: ray.actor.exit_actor()))


def test_call_timeout_restarts_the_actor(two_cpus):
    log = Log.options(max_restarts=1).remote()
    blocked, after = log.run.options(timeout=0.2).remote(lambda _: time.sleep(600)), log.add.remote(1)
    with pytest.raises(TaskTimeoutError):
        ray.get(blocked)
    assert ray.get(after) == [1]


def test_threaded_calls_overlap(two_cpus):
    log = Log.options(max_concurrency=3).remote()
    ray.get(log.run.remote(lambda self: setattr(self, "barrier", threading.Barrier(3))))
    assert sorted(ray.get([log.run.remote(lambda self: self.barrier.wait()) for _ in range(3)])) == [0, 1, 2]


def test_async_actor_interleaves_calls(two_cpus):
    @ray.remote
    class Gate:
        def __init__(self):
            self.opened = asyncio.Event()
            self.loop = asyncio.get_running_loop()

        async def pass_through(self, refs):
            await self.opened.wait()
            return await refs[0]

        def open(self):
            self.opened.set()

        async def count(self):
            for i in range(3):
                yield i

    gate = Gate.remote()
    cancelled_ref, *waiters = [gate.pass_through.remote([ray.put(i)]) for i in range(50)]
    ray.cancel(cancelled_ref)
    with pytest.raises(TaskCancelledError):
        ray.get(cancelled_ref)
    gate.open.remote()
    assert ray.get(waiters) == list(range(1, 50))
    assert ray.get(list(gate.count.remote())) == [0, 1, 2]


def test_eight_evictable_actors_share_four_slots(start_runtime):
    start_runtime(num_cpus=8, resources={"slot": 4})
    logs = [Log.options(resources={"slot": 1}, evictable=True).remote(i, [ray.put(i)]) for i in range(8)]
    pids = set()
    for round_index in range(3):
        results = ray.get(
            [ref for log in logs for ref in (log.add.remote(round_index), log.get_pid.remote())]
        )
        pids.update(results[1::2])
    assert [
        (i, ray.get(nested_refs[0]), round_indexes) for i, nested_refs, *round_indexes in results[::2]
    ] == [(i, i, [0, 1, 2]) for i in range(8)]
    assert len(pids) == 4 + 3 * 4


def test_unpicklable_actor_is_not_evicted_and_error_names_the_attribute(start_runtime):
    start_runtime(num_cpus=2, resources={"slot": 1})
    limited_class = Log.options(resources={"slot": 1}, evictable=True)
    first, second = limited_class.remote(), limited_class.remote()
    ray.get(first.run.remote(lambda self: setattr(self, "guard", threading.Lock())))
    with pytest.raises(ray.exceptions.DeadlockError, match="attribute 'guard'"):
        ray.get(second.add.remote(1))
    assert ray.get(first.add.remote(1)) == [1]


def test_str_enum_options_are_sent_as_plain_text(two_cpus):
    Role = enum.Enum("Role", {"SERVER": "SERVER"}, type=str)
    log = Log.options(name=Role.SERVER, runtime_env={"env_vars": {Role.SERVER: Role.SERVER}}).remote()
    assert ray.get_actor("SERVER") == ray.get_actor(Role.SERVER) == log
    assert ray.get(log.run.remote(lambda _: os.environ["SERVER"])) == "SERVER"
    with pytest.raises(TypeError, match="Give text"):
        ray.get_actor(["SERVER"])


def test_failed_constructor_argument_is_in_the_error(two_cpus):
    log = Log.remote(ray.remote(open).remote("missing.csv"))
    with pytest.raises(ActorDiedError, match=r"(?s)never started.*FileNotFoundError.*missing\.csv"):
        ray.get(log.add.remote(1))


def test_background_task_can_exit_its_actor(two_cpus):
    @ray.remote
    class SelfExiting:
        async def sleep_forever(self):
            async def exit_actor():
                ray.actor.exit_actor()

            self.task = asyncio.create_task(exit_actor())
            await asyncio.sleep(600)

    with pytest.raises(ActorDiedError, match="exit_actor"):
        ray.get(SelfExiting.remote().sleep_forever.remote())


def test_endless_thread_does_not_block_actor_exit_hooks(two_cpus, tmp_path):
    def start_thread(_):
        threading.Thread(target=time.sleep, args=[600]).start()
        atexit.register((tmp_path / "ended").touch)

    log = Log.options(num_cpus=2).remote()
    ray.get(log.run.remote(start_thread))
    log.__ray_terminate__.remote()
    assert ray.get(ray.remote((tmp_path / "ended").exists).remote())
    ray.shutdown()
    ray.kill(log)
    assert not ray.is_initialized()


def test_actor_dropped_during_its_start_releases_its_cpus(two_cpus):
    for index in range(40):
        log = Log.options(num_cpus=1).remote()
        time.sleep(index / 5000)
        del log
    assert ray.get(ray.remote(num_cpus=2)(lambda: "ran").remote()) == "ran"


def test_ray_call_runs_a_function_on_the_instance(two_cpus):
    log = Log.remote("a")
    assert ray.get(log.__ray_call__.remote(lambda self, suffix: self.entries[0] + suffix, suffix="b")) == "ab"


def test_list_named_actors_filters_by_namespace(two_cpus):
    handles = [
        Log.options(name="a").remote(),
        Log.options(name="b", namespace="other").remote(),
        Log.remote(),
    ]
    ray.get([handle.get_pid.remote() for handle in handles])
    assert ray.util.list_named_actors() == ["a"]
    assert {"name": "b", "namespace": "other"} in ray.util.list_named_actors(all_namespaces=True)


def test_actor_reaps_adopted_orphans_but_not_its_own_children(two_cpus, wait_until):
    def start_children(self):
        self.process = subprocess.Popen("exit 3", shell=True)
        self.forked_pid = os.fork() or os._exit(4)
        for _ in range(5):
            subprocess.run("sleep 0.01 &", shell=True)

    def get_exit_codes(self):
        return self.process.wait(), os.waitstatus_to_exitcode(os.waitpid(self.forked_pid, 0)[1])

    log = Log.remote()
    ray.get(log.run.remote(start_children))
    wait_until(lambda: len(psutil.Process(ray.get(log.get_pid.remote())).children()) == 2)
    assert ray.get(log.run.remote(get_exit_codes)) == (3, 4)
