"""Tests of the runtime's API, run again with the tasks on two other machines."""

import gc
import importlib.util
import sys
from pathlib import Path

import pytest

import runtime
from runtime.api.session import session
from runtime.protocol.messages import CancelTask, KillActor

# Together these send every kind of message between machines. Those with other run options come last.
TEST_NAMES = """
    test_calls_run_in_order_and_handles_can_be_passed
    test_actor_exits_after_its_last_handle_and_call
    test_constructor_exception_is_in_actor_died_error
    test_named_actor_lookup_and_reuse
    test_kill_fails_running_calls_and_ends_child_actors
    test_restart_fails_only_the_running_call
    test_call_timeout_restarts_the_actor
    test_cancel_ends_descendants
    test_cancel_of_actor_call_ends_its_child_tasks
    test_consumers_queued_before_their_producer
    test_actor_waiting_for_itself_raises
    test_retried_generator_repeats_no_item
    test_paused_generator_resumes_when_its_reader_waits_for_its_end
    test_dropped_generator_continues_while_its_completion_is_held
    test_dynamic_returns_can_be_passed_to_a_task
    test_large_array_is_mapped_copy_on_write
    test_top_level_references_arrive_as_values_and_nested_ones_stay_references
    test_crash_is_retried_then_reported_with_signal_and_stderr
    test_inbox_receives_events_in_order_with_references
    test_names_that_are_not_utf8_reach_the_worker
    test_reference_inside_error_stays_alive
    test_objects_spill_past_the_limit_and_spill_files_are_deleted
    test_eight_evictable_actors_share_four_slots
""".split()  # noqa: SIM905

current_run_options = {}


def load_tests():
    """Yield the name and function of each test of the API and of errors."""
    directory = Path(__file__).parents[1]
    for path in [*directory.glob("api/test_*.py"), directory / "objects/test_errors.py"]:
        spec = importlib.util.spec_from_file_location(f"cluster_{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        apply_module_mark = getattr(module, "pytestmark", lambda test: test)
        yield from (
            (name, apply_module_mark(test)) for name, test in vars(module).items() if name in TEST_NAMES
        )


tests_by_name = dict(load_tests())
globals().update((name, tests_by_name[name]) for name in TEST_NAMES)


@pytest.fixture(scope="module")
def resize_worker(shared_cluster):
    """A function for `Client.run` that sets a worker's resources, until the end of this module."""

    def resize_worker(amounts, dask_worker):
        dask_worker.state.nthreads, dask_worker.state.total_resources = amounts.get("CPU", 1), amounts

    yield resize_worker
    shared_cluster.client.run(resize_worker, {})


@pytest.fixture
def start_runtime(cluster, resize_worker):
    """Divides the resources between the machines. A run is kept for the next test, since starting one is slow."""

    def start_runtime(num_cpus=2, resources=None, **options):
        run_options = {"num_cpus": num_cpus, "resources": resources, **options}
        if run_options == current_run_options and runtime.is_initialized():
            return
        runtime.shutdown()
        for index, address in enumerate(sorted(cluster.client.nthreads())):
            totals = {"CPU": min(num_cpus, 4), **(resources or {})}
            amounts = {name: (total + 1 - index) // 2 for name, total in totals.items()}

            cluster.client.run(resize_worker, amounts, workers=[address])
        runtime.init(cluster, **options)
        current_run_options.clear()
        current_run_options.update(run_options)

    yield start_runtime
    gc.collect()
    while runtime.is_initialized() and ((state := runtime.state())["tasks"] or state["actors"]):
        for actor in state["actors"]:
            session.client.connection.send(KillActor(int(actor["id"], 16), True))
        for task in state["tasks"]:
            session.client.connection.send(CancelTask(int(task["id"], 16), True, True))
