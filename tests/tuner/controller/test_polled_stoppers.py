"""Stoppers that are polled while no trial reports."""

import time

import pytest

import runtime
import tuner as tune
from runtime.exceptions import DeadlockError
from tuner.controller import plan, policy_thread
from tuner.stopper import CombinedStopper, TimeoutStopper


@pytest.fixture(autouse=True)
def _shorten_poll_interval(monkeypatch):
    monkeypatch.setattr(policy_thread, "POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(plan, "GRACE_PERIOD_S", 0)


def create_deadlocked_trainable():
    def train(config):
        runtime.get(runtime.remote(lambda: 0).options(resources={"licence": 1}).remote())

    return tune.with_resources(train, {"licence": 1})


def test_polling_does_not_hide_deadlock(fit):
    assert isinstance(fit(create_deadlocked_trainable(), stop=tune.Stopper())[0].error, DeadlockError)


def test_timeout_stopper_prevents_deadlock_error(fit):
    results = fit(create_deadlocked_trainable(), stop=CombinedStopper(TimeoutStopper(2)))
    assert results.state.end_reason == "stop_all" and not results.errors


def test_single_true_stop_all_ends_idle_fit(fit):
    class Once(tune.Stopper):
        call_count = 0

        def stop_all(self):
            self.call_count += 1
            return self.call_count == 10

    assert fit(lambda config: time.sleep(100), stop=Once())[0].stop_reason == "stop_all"


def test_stop_all_exception_ends_idle_fit(fit):
    class Broken(tune.Stopper):
        call_count = 0

        def stop_all(self):
            self.call_count += 1
            return 1 / (10 - self.call_count) > 1

    with pytest.raises(ZeroDivisionError):
        fit(lambda config: time.sleep(100), stop=Broken())
