"""`as_completed` and `map_unordered`."""

import time

import runtime as ray


def test_as_completed_yields_finished_tasks_first(two_cpus):
    refs = [ray.remote(time.sleep).remote(600), ray.put("ready")]
    assert next(ray.util.as_completed(refs, chunk_size=1)) == "ready"
    assert list(ray.util.as_completed(refs[1:], yield_obj_refs=True)) == refs[1:]


def test_map_unordered_limits_unfinished_tasks(two_cpus):
    items = iter(range(30))
    results = ray.util.map_unordered(ray.remote(lambda x: -x), items, backpressure_size=4, chunk_size=2)
    first_result = next(results)
    assert next(items) == 4
    assert sorted([first_result, *results]) == [-x for x in reversed(range(30)) if x != 4]
