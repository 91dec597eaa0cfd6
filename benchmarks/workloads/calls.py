import numpy as np
from peer import measure_rate, publish_metrics, ray, start_runtime


@ray.remote
def echo(value):
    return value


@ray.remote
class Echo:
    def echo(self, value):
        return value


def measure_sequential_calls(callee, count=3000):
    return measure_rate(count, lambda: [ray.get(callee.remote(i)) for i in range(count)])


def measure_batched_calls(callee, count=20_000):
    return measure_rate(count, lambda: ray.get([callee.remote(i) for i in range(count)]))


def measure_puts(array, count=10):
    return measure_rate(count * array.nbytes / 1e9, lambda: [bool(ray.put(array)) for _ in range(count)])


def measure_retained_puts(array, count=5):
    references = []
    return measure_rate(
        count * array.nbytes / 1e9, lambda: references.extend(ray.put(array) for _ in range(count))
    )


start_runtime()
actor, array = Echo.remote(), np.random.rand(25_000_000)
measure_batched_calls(echo, 500), measure_batched_calls(actor.echo, 500), measure_puts(array, 3)  # Warm up.
publish_metrics(
    task_rate=measure_sequential_calls(echo),
    task_batch_rate=measure_batched_calls(echo),
    call_rate=measure_sequential_calls(actor.echo),
    call_batch_rate=measure_batched_calls(actor.echo),
    put_rate=measure_puts(array),
    retained_put_rate=measure_retained_puts(array),
)
