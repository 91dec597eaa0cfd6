"""`runtime.util.ActorPool`."""

import time

import pytest

import runtime as ray
from runtime.exceptions import ActorDiedError
from runtime.util import ActorPool


@ray.remote
class Runner:
    def __init__(self, error=None):
        if error:
            raise error

    def run(self, function):
        return function(self)

    @ray.method(num_returns=2)
    def split_digits(self, number):
        return divmod(number, 10)


def return_value(actor, value):
    return actor.run.remote(lambda _: value)


def test_pool_larger_than_the_machine_finishes(two_cpus):
    pool = ActorPool([Runner.options(num_cpus=1).remote() for _ in range(5)])

    def double(actor, value):
        return actor.run.remote(lambda _: value * 2)

    assert list(pool.map(double, range(20))) == list(range(0, 40, 2))
    assert sorted(pool.map_unordered(double, range(3))) == [0, 2, 4]
    pool.submit(lambda actor, _: actor.run.remote(lambda _: time.sleep(600)), None)
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.05)
    assert pool.has_next()
    idle_actor = pool.pop_idle()
    pool.push(idle_actor)
    with pytest.raises(ValueError, match="already"):
        pool.push(idle_actor)


def test_map_yields_every_return_value(two_cpus):
    pool = ActorPool([Runner.remote()])
    assert list(pool.map(lambda actor, number: actor.split_digits.remote(number), [42, 17])) == [
        [4, 2],
        [1, 7],
    ]


def test_map_drops_uncollected_results(two_cpus):
    pool = ActorPool([Runner.remote()])
    for value in "abc":
        pool.submit(return_value, value)
    assert list(pool.map(return_value, [1, 2])) == [1, 2]


def test_has_free_counts_actors_that_are_still_starting(two_cpus):
    pool = ActorPool([Runner.remote() for _ in range(3)])
    for value in range(3):
        assert pool.has_free()
        pool.submit(return_value, value)
    assert [pool.get_next() for _ in range(3)] == [0, 1, 2]


def test_dead_actor_fails_one_call_and_leaves_the_pool(two_cpus):
    pool = ActorPool([Runner.remote(KeyError("no model"))])
    pool.submit(return_value, 0)
    with pytest.raises(ActorDiedError, match="no model"):
        pool.get_next()
    pool.push(Runner.remote())
    assert list(pool.map(return_value, range(5))) == [0, 1, 2, 3, 4]
