"""Generator tasks: streaming, back-pressure, fixed and dynamic returns."""

import asyncio
import os
import time

import pytest
from remote_definitions import add, sleep

import runtime as ray
from runtime.api.generators import STREAM_WINDOW_BYTES

pytestmark = pytest.mark.usefixtures("two_cpus")
ITEM_BYTES = 1 << 20
WINDOW_ITEMS = STREAM_WINDOW_BYTES // ITEM_BYTES


def generate_items(count, directory):
    try:
        for index in range(count):
            (directory / f"item{index}").touch()
            yield bytes(ITEM_BYTES)
    finally:
        (directory / "closed").touch()


@ray.remote
class Producer:
    def generate(self, count, directory):
        yield from generate_items(count, directory)

    def ping(self):
        return True


@ray.remote
class AsyncProducer:
    async def generate(self, count, directory):
        try:
            for index in range(count):
                (directory / f"item{index}").touch()
                yield bytes(ITEM_BYTES)
        finally:
            (directory / "closed").touch()


def test_last_reference_raises_the_generators_error():
    @ray.remote
    def count():
        yield 1
        yield ray.put(2)
        raise KeyError("three")

    first, second, third = count.remote()
    assert (ray.get(first), ray.get(ray.get(second))) == (1, 2)
    with pytest.raises(KeyError, match="three"):
        ray.get(third)


def test_retried_generator_repeats_no_item():
    @ray.remote
    def count():
        for i in range(4):
            if i == 2 and not ray.get_runtime_context().attempt_number:
                os._exit(1)
            yield i

    assert ray.get(list(count.remote())) == [0, 1, 2, 3]


def test_await_future_and_async_iteration():
    @ray.remote
    def count():
        yield from range(3)

    async def main():
        return await asyncio.gather(add.remote(1), ray.put(2)), [await ref async for ref in count.remote()]

    assert asyncio.run(main()) == ([1, 2], [0, 1, 2])
    assert isinstance(add.remote(None).future().exception(), TypeError)


def test_wait_accepts_generators():
    @ray.remote
    def yield_once():
        yield 1
        time.sleep(600)

    stream, slow = yield_once.remote(), sleep.remote(600)
    assert ray.wait([slow, stream]) == ([stream], [slow])
    assert ray.get(next(stream)) == 1


@pytest.mark.parametrize("actor_class", [None, Producer, AsyncProducer], ids=["task", "actor", "async actor"])
def test_endless_generator_pauses_for_its_reader_and_ends_when_dropped(actor_class, tmp_path, wait_until):
    actor = actor_class and actor_class.remote()
    generator = (actor.generate if actor else ray.remote(generate_items)).remote(10**9, tmp_path)
    wait_until((tmp_path / f"item{WINDOW_ITEMS - 1}").exists)
    for read_count in range(1, 2 * WINDOW_ITEMS):
        assert len(ray.get(next(generator))) == ITEM_BYTES
        assert not (tmp_path / f"item{read_count + WINDOW_ITEMS + 1}").exists()
    del generator
    wait_until((tmp_path / "closed").exists)


def test_paused_generator_resumes_when_its_reader_waits_for_its_end(tmp_path):
    generator = ray.remote(generate_items).remote(WINDOW_ITEMS + 5, tmp_path)
    ray.get(generator.completed())
    assert len(list(generator)) == WINDOW_ITEMS + 5


def test_paused_generator_resumes_when_its_reader_waits_for_a_later_call(tmp_path):
    producer = Producer.remote()
    generator = producer.generate.remote(WINDOW_ITEMS + 5, tmp_path)
    assert ray.get(producer.ping.remote())
    assert len(list(generator)) == WINDOW_ITEMS + 5


def test_dropped_generator_continues_while_its_completion_is_held(tmp_path):
    ray.get(ray.remote(generate_items).remote(WINDOW_ITEMS + 5, tmp_path).completed())
    assert (tmp_path / f"item{WINDOW_ITEMS + 4}").exists()


def yield_two_then_raise():
    yield "head"
    yield "body"
    raise LookupError("no tail")


@pytest.mark.parametrize("num_returns", [3, "dynamic"])
def test_values_yielded_before_an_exception_stay_readable(num_returns):
    result = ray.remote(yield_two_then_raise).options(num_returns=num_returns).remote()
    head, body, tail = ray.get(result) if num_returns == "dynamic" else result
    assert ray.get([head, body]) == ["head", "body"]
    with pytest.raises(LookupError, match="no tail"):
        ray.get(tail)


def test_dynamic_returns_can_be_passed_to_a_task():
    @ray.remote(num_returns="dynamic")
    def count(limit):
        yield from range(limit)

    ref = count.remote(5)
    assert len(ray.get(ref)) == 5
    assert ray.get(ray.remote(lambda refs: sum(map(ray.get, refs))).remote(ref)) == 10
