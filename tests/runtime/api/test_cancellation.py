"""`cancel` always takes effect, on its own task and its descendants only."""

import asyncio
import signal
import time

import pytest
from remote_definitions import Log, add, sleep

import runtime as ray
from runtime import exceptions
from runtime.exceptions import (
    TaskCancelledError,
)

pytestmark = pytest.mark.usefixtures("two_cpus")


@pytest.mark.parametrize("force", [False, True])
def test_cancel_ends_running_queued_and_dependent_tasks(force, tmp_path, wait_until):
    running = sleep.options(num_cpus=2).remote(600, tmp_path / "started")
    queued = add.remote(1)
    dependent = add.remote(running)
    wait_until((tmp_path / "started").exists)
    ray.cancel(queued)
    ray.cancel(running, force=force)
    for ref in (running, queued, dependent):
        with pytest.raises(exceptions.TaskCancelledError):
            ray.get(ref)


def test_cancel_at_any_moment_affects_only_its_task():
    for delay in range(40):
        cancelled_ref = sleep.remote(600)
        time.sleep(delay / 20_000)
        ray.cancel(cancelled_ref)
        with pytest.raises(exceptions.TaskCancelledError):
            ray.get(cancelled_ref)
        assert ray.get(add.remote(delay)) == delay


def test_cancel_ends_descendants(tmp_path, wait_until):
    parent = ray.remote(lambda: ray.get(sleep.remote(600, tmp_path / "started"))).remote()
    wait_until((tmp_path / "started").exists)
    ray.cancel(parent)
    wait_until(lambda: not ray.state()["tasks"])


def test_cancel_ends_task_during_its_fork():
    sleep_forever = ray.remote(lambda _: time.sleep(600)).options(max_calls=1)
    for delay in range(20):
        cancelled_ref = sleep_forever.remote(bytes(200_000))
        time.sleep(delay / 5000)
        ray.cancel(cancelled_ref)
        with pytest.raises(exceptions.TaskCancelledError):
            ray.get(cancelled_ref)


def test_cancel_drops_queued_call_and_flags_running_call(two_cpus, wait_until, tmp_path):
    def wait_for_cancellation(_):
        (tmp_path / "started").touch()
        while not ray.get_runtime_context().is_canceled():
            time.sleep(0.01)
        return "partial"

    log = Log.remote()
    running, queued = log.run.remote(wait_for_cancellation), log.add.remote("never")
    wait_until((tmp_path / "started").exists)
    ray.cancel(queued)
    ray.cancel(running)
    for ref in (running, queued):
        with pytest.raises(TaskCancelledError):
            ray.get(ref)
    assert ray.get(log.add.remote(1)) == [1]


def test_cancel_takes_effect_inside_a_finalizer(tmp_path, wait_until):
    class SlowFinalizer:
        def __del__(self):
            (tmp_path / "started").touch()
            time.sleep(600)

    @ray.remote
    def drop_object_then_sleep():
        SlowFinalizer()
        time.sleep(600)

    ref = drop_object_then_sleep.remote()
    wait_until((tmp_path / "started").exists)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref)


def test_cancel_takes_effect_after_earlier_task_ignored_sigint(tmp_path, wait_until):
    @ray.remote
    def sleep_then_ignore_sigint(seconds):
        (tmp_path / f"started{seconds}").touch()
        time.sleep(seconds)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    ray.get(sleep_then_ignore_sigint.remote(0))
    ref = sleep_then_ignore_sigint.remote(600)
    wait_until((tmp_path / "started600").exists)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref)


def test_task_that_catches_the_interrupt_is_still_cancelled(tmp_path, wait_until):
    @ray.remote
    def return_partial_result():
        try:
            (tmp_path / "started").touch()
            time.sleep(600)
        except KeyboardInterrupt:
            return "partial"

    ref = return_partial_result.remote()
    wait_until((tmp_path / "started").exists)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref)


def test_cancel_of_actor_call_ends_its_child_tasks(tmp_path, wait_until):
    log = Log.remote()
    ref = log.run.remote(lambda _: ray.get(sleep.remote(600, tmp_path / "started")))
    wait_until((tmp_path / "started").exists)
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref)
    assert ray.get(log.add.remote(1)) == [1]


def test_async_calls_cancelled_before_their_first_step_finish():
    @ray.remote
    class Sleeper:
        async def sleep(self, seconds):
            await asyncio.sleep(seconds)

    sleeper = Sleeper.remote()
    ray.get(sleeper.sleep.remote(0))
    for _ in range(30):
        refs = [sleeper.sleep.remote(600) for _ in range(10)]
        for ref in refs:
            ray.cancel(ref)
        for ref in refs:
            with pytest.raises(TaskCancelledError):
                ray.get(ref)
