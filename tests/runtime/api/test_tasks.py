"""Submitting tasks, waiting for them, and the channel to their submitter."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from remote_definitions import add, sleep

import runtime as ray
from runtime import exceptions

pytestmark = pytest.mark.usefixtures("two_cpus")


@ray.remote()
def get_pid():
    return os.getpid()


def test_results_keep_their_order():
    assert ray.get([add.remote(i, b=1) for i in range(200)]) == list(range(1, 201))


def test_top_level_references_arrive_as_values_and_nested_ones_stay_references():
    @ray.remote
    def describe_call(direct, nested, named):
        return direct, type(nested[0]).__name__, ray.get(nested[0]), named

    assert ray.get(describe_call.remote(add.remote(1), [ray.put(2)], named=ray.put(3))) == (
        1,
        "ObjectRef",
        2,
        3,
    )


def test_num_returns_gives_one_reference_per_result():
    first, second = ray.remote(lambda: (1, 2)).options(num_returns=2).remote()
    assert ray.get([first, second]) == [1, 2]
    with pytest.raises(ValueError, match="num_returns=3, but returned 2"):
        ray.get(ray.remote(lambda: (1, 2)).options(num_returns=3).remote()[2])
    assert add.options(num_returns=0).remote(1) is None


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: add(1), TypeError, r"add\.remote"),
        (lambda: add.remote(), TypeError, "missing a required argument: 'a'"),
        (lambda: add.options(num_cpu=1), ValueError, "Did you mean 'num_cpus'"),
        (lambda: add.options(num_cpus=-1), ValueError, "num_cpus=-1"),
        (lambda: add.options(num_gpus=1.5), ValueError, "fraction of one GPU"),
        (lambda: add.options(memory=32), ValueError, '"32GB"'),
        (lambda: add.options(resources={"CPU": 1}), ValueError, "num_cpus="),
        (lambda: add.options(runtime_env={"pip": ["x"]}), ValueError, "only 'env_vars'"),
        (lambda: add.options(runtime_env={"env_vars": {"A": 1}}), TypeError, "only strings"),
        (lambda: add.options(accelerator_type="A100"), ValueError, "CUDA_VISIBLE_DEVICES"),
        (
            lambda: add.options(runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": "0"}}),
            ValueError,
            "num_gpus=",
        ),
        (lambda: ray.get(3), ValueError, "not int"),
        (lambda: ray.get([3]), ValueError, "holds a int"),
        (lambda: ray.wait([ray.put(1)] * 2), ValueError, "twice"),
        (lambda: ray.wait([ray.put(1)], num_returns=2), ValueError, "between 1 and"),
        (lambda: ray.init(), RuntimeError, "ignore_reinit_error"),
        (lambda: ray.init(local_mode=True), RuntimeError, "debug"),
        (lambda: ray.init(numcpus=1), ValueError, "Did you mean 'num_cpus'"),
    ],
)
def test_invalid_call_raises_in_the_caller(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()


def test_unpicklable_closure_error_names_the_variable():
    settings = {"guard": threading.Lock()}

    def train():
        return settings

    with pytest.raises(TypeError, match="the entry 'guard', in the variable 'settings' that train uses"):
        ray.remote(train).remote()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_cpus": 3}, "needs 3 CPUs, and this run has 2 CPUs"),
        ({"num_gpus": 64}, r"needs 64 GPUs.*init\(num_gpus"),
        ({"resources": {"licence": 1}}, r"init\(resources=\{'licence'"),
    ],
)
def test_an_impossible_request_raises(options, message):
    with pytest.raises(exceptions.InfeasibleError, match=message):
        ray.get(add.options(**options).remote(1))


def test_wait_preserves_order_and_timeout_error_gives_the_reason():
    slow, quick = sleep.remote(600), add.remote(1)
    assert ray.wait([slow, quick]) == ([quick], [slow])
    assert ray.wait([slow], timeout=0) == ([], [slow])
    with pytest.raises(exceptions.GetTimeoutError, match=r"task add needs 2 CPUs.*held by task sleep"):
        ray.get(add.options(num_cpus=2).remote(1), timeout=0.05)


def test_get_raises_first_error_without_waiting_for_other_tasks():
    with pytest.raises(TypeError, match="unsupported operand"):
        ray.get([sleep.remote(600), add.remote(None)])


@pytest.mark.parametrize(("max_calls", "processes"), [(0, 1), (1, 6), (2, 3)])
def test_max_calls_limits_tasks_per_process(max_calls, processes):
    assert len({ray.get(get_pid.options(max_calls=max_calls).remote()) for _ in range(6)}) == processes


def test_crash_is_retried_then_reported_with_signal_and_stderr(tmp_path):
    @ray.remote(max_retries=2)
    def crash():
        with open(tmp_path / "attempts", "a") as file:
            file.write(str(ray.get_runtime_context().attempt_number))
        os.write(2, b"last words\n")
        os.kill(os.getpid(), signal.SIGSEGV)

    with pytest.raises(exceptions.WorkerCrashedError, match=r"(?s)SIGSEGV.*last words") as error_info:
        ray.get(crash.remote())
    assert error_info.value.signal == signal.SIGSEGV
    assert (tmp_path / "attempts").read_text() == "012"


def test_only_listed_exceptions_are_retried():
    @ray.remote(retry_exceptions=[KeyError])
    def fail_twice(error):
        if (attempt := ray.get_runtime_context().attempt_number) < 2:
            raise error
        return attempt

    assert ray.get(fail_twice.remote(KeyError)) == 2
    with pytest.raises(OSError):
        ray.get(fail_twice.remote(OSError))


def test_timeout_kills_task_blocked_in_c_code():
    blocked = ray.remote(lambda: sum(range(10**14))).options(timeout="300ms")
    with pytest.raises(exceptions.TaskTimeoutError, match=r"0\.3 s"):
        ray.get(blocked.remote())


def test_many_threads_share_the_connection():
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda i: ray.get(add.remote(i)), range(400))) == list(range(400))


def test_inbox_receives_events_in_order_with_references():
    @ray.remote(max_calls=1)
    def exchange_messages():
        ray.send([ray.put("nested")])
        return ray.get(ray.ask("number?")[0]) + 1

    inbox = ray.Inbox()
    ref = exchange_messages.options(inbox=inbox).remote()
    started, message, question = inbox.get(), inbox.get(), inbox.get()
    assert (started.kind, started.value.cpus, question.value) == ("started", 1, "number?")
    question.answer([ray.put(41)])
    ended = inbox.get()
    assert (ended.kind, ended.ref, ray.get(ref, timeout=0)) == ("ended", ref, 42)
    assert ray.get(message.value[0]) == "nested"
    threading.Timer(0.05, inbox.wake).start()
    assert inbox.get() is None


def test_env_vars_are_merged_over_parent_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("FROM_DRIVER", "d")

    def read_variables():
        return [os.environ.get(name) for name in ("FROM_DRIVER", "A", "B", "OMP_NUM_THREADS")]

    child = ray.remote(read_variables).options(num_cpus=2, runtime_env={"env_vars": {"B": "child"}})
    parent = ray.remote(lambda: (read_variables(), ray.get(child.remote())))
    outer, inner = ray.get(parent.options(runtime_env={"env_vars": {"A": "a", "B": "parent"}}).remote())
    assert (outer, inner) == (["d", "a", "parent", "1"], ["d", "a", "child", "2"])


def test_runtime_context_reports_task_and_resources():
    @ray.remote(num_cpus=0.5, priority=3)
    def describe_call():
        context = ray.get_runtime_context()
        return (
            context.get_task_id(),
            context.get_assigned_resources(),
            context.priority,
            ray.available_resources(),
        )

    ref = describe_call.remote()
    task_id, assigned, priority, available = ray.get(ref)
    assert (task_id, assigned, priority, available["CPU"]) == (ref.hex(), {"CPU": 0.5}, 3, 1.5)
    assert ray.cluster_resources()["CPU"] == ray.nodes()[0]["Resources"]["CPU"] == 2
    assert ray.get_runtime_context().get_task_id() is None


def test_reference_from_earlier_run_raises_object_lost(start_runtime):
    old = ray.put(1)
    ray.shutdown()
    start_runtime(num_cpus=1)
    with pytest.raises(exceptions.ObjectLostError):
        ray.get(old)
    assert ray.get(add.remote(1)) == 1


def test_zero_timeout_wait_returns_every_finished_task(wait_until):
    refs = [add.remote(bytes(1000), b"") for _ in range(1000)]
    wait_until(
        lambda: not any(run["tasks"] for run in ray.live_runs() if run["driver"]["pid"] == os.getpid())
    )
    assert len(ray.wait(refs, num_returns=1000, timeout=0)[0]) == 1000


def test_signal_handler_can_call_get_during_get():
    busy, outer = sleep.remote(600), sleep.remote(0.3)
    previous = signal.signal(signal.SIGUSR1, lambda *_: ray.get(outer))
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    try:
        assert ray.get(outer) == 0.3
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not ray.wait([busy], timeout=0)[0]


def test_only_unfinished_ancestors_count_as_nesting():
    @ray.remote
    def submit_chain(n):
        return submit_chain.remote(n - 1) if n else "end"

    ref = submit_chain.remote(300)
    while isinstance(ref, ray.ObjectRef):
        ref = ray.get(ref)
    assert ref == "end"


@pytest.mark.parametrize(
    "mutate",
    [
        lambda pending, new: None,
        lambda pending, new: pending.append(new),
        lambda pending, new: pending.insert(0, new),
        lambda pending, new: pending.__iadd__([new]),
        lambda pending, new: pending.__setitem__(1, new),
        lambda pending, new: pending.pop(0),
        lambda pending, new: pending.reverse(),
    ],
)
def test_wait_accepts_its_own_pending_list_after_mutation(mutate):
    _, pending = ray.wait([ray.put(number) for number in range(5)])
    mutate(pending, ray.put("new"))
    expected, returned_refs = list(pending), []
    first = pending
    while pending:
        ready, pending = ray.wait(pending)
        returned_refs += ready
    assert returned_refs == expected == first
    assert type(pickle.loads(pickle.dumps(first))) is list


@pytest.mark.parametrize(
    "options",
    [{"output": ("a\0b", "errors")}, {"output": "ab"}, {"priority": 10**30}, {"num_cpus": 1e300}],
)
def test_option_that_the_node_cannot_use_raises_in_the_caller(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        add.options(**options)


def test_names_that_are_not_utf8_reach_the_worker():
    name = os.fsdecode(b"caf\xe9")
    get_name = ray.remote(lambda: ray.get_runtime_context().get_task_name())
    assert ray.get(get_name.options(name=name).remote()) == name


def test_cloudpickle_round_trips_a_closure():
    offset = 2
    assert ray.cloudpickle.loads(ray.cloudpickle.dumps(lambda x: x + offset))(1) == 3
