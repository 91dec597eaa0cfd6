"""Each feature at a usual size and at ten times that, as a Markdown table.

Time and memory should grow no faster than the job. Each figure comes from a process of its own.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from measure import list_process_sizes, restrict_to_two_cpus

import runtime as ray
import tuner as tune
from tuner.schedulers import create_scheduler
from tuner.ui.cli.main import main as nestune


class Case(NamedTuple):
    function: Callable  # Takes the size, and may return a note.
    label: str
    size: int
    source_name: str | None  # The name of the benchmark whose experiment it opens.
    init_options: dict | None  # None if it needs no runtime.


CASES = {}
echo = ray.remote(lambda value: value)
retained_objects = []  # Alive until the memory has been measured.
start_time = time.perf_counter()


def register_case(label, size, name=None, **init_options):
    def register(function):
        case_name = name or function.__name__.removeprefix("run_")
        CASES[case_name] = Case(function, label, size, None, {"num_cpus": 2} | init_options)

    return register


def reset_start_time():
    """Exclude the preparation so far from the measured time."""
    global start_time
    start_time = time.perf_counter()


def format_utilization(work_seconds):
    return f"{work_seconds / (time.perf_counter() - start_time):.0%} busy"


def run_search(trainable, space=None, name=None, checkpoints=None, **options):
    results = tune.Tuner(
        trainable,
        param_space=space or {"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", **options),
        run_config=tune.RunConfig(name, verbose=0, checkpoint_config=checkpoints),
    ).fit()
    assert not results.num_errors, results.errors[0]
    return results


def train_trivially(config):
    return {"loss": config["x"]}


@register_case("Queued tasks, with mixed priorities and resources", 100_000, resources={"a": 1, "b": 2})
def run_queued(size):
    requests = [{}, {"a": 1}, {"b": 1}]
    variants = [
        echo.options(priority=priority, resources=request) for priority in range(5) for request in requests
    ]
    blocking_actor = (
        ray.remote(type("Gate", (), {})).options(num_cpus=2).remote()
    )  # Holds both CPUs until every task is queued.
    refs = [variant.remote(i) for i, variant in enumerate(random.Random(0).choices(variants, k=size))]
    del blocking_actor
    assert ray.get(refs)[-1] == size - 1


@register_case("Refs in a `wait` loop", 1000)
def run_wait(size):
    pending = [echo.remote(i) for i in range(size)]
    while pending:
        _, pending = ray.wait(pending)


@register_case("Actors, each called once", 100)
def run_actors(size):
    idle_class = ray.remote(type("IdleActor", (), {"ping": lambda self: 1}))
    retained_objects.extend(idle_class.remote() for _ in range(size))
    assert sum(ray.get([handle.ping.remote() for handle in retained_objects])) == size


@register_case("Levels of recursion", 19)
def run_recursion(size):
    @ray.remote
    def recurse(depth):
        return depth and 1 + ray.get(recurse.remote(depth - 1))

    assert ray.get(recurse.remote(size)) == size


# Each trial reads from every page.
@register_case("MB in a closure, for 50 trials", 100)
def run_closure(size):
    import numpy as np

    data = np.ones(size * 125_000)
    reset_start_time()
    run_search(lambda config: {"loss": data[::512].sum()}, num_samples=50)


@register_case("MB in `with_parameters`, for 50 trials", 100)
def run_parameters(size):
    import numpy as np

    data = np.ones(size * 125_000)
    reset_start_time()
    run_search(
        tune.with_parameters(lambda config, data: {"loss": data[::512].sum()}, data=data), num_samples=50
    )


@register_case("TPE trials of 0.1 s, with 5 parameters", 200)
def run_tpe(size):
    from searchers import OptunaSearch

    def train(config):
        time.sleep(0.1)
        return {"loss": sum(value**2 for value in config.values())}

    run_search(
        train, {name: tune.uniform(-1, 1) for name in "abcde"}, num_samples=size, search_alg=OptunaSearch()
    )
    return format_utilization(size * 0.1 / 2)


@register_case("Trials of up to 27 reports under ASHA, with `reuse_actors`", 500)
def run_asha(size):
    def train(config):
        for step in range(1, 28):
            tune.report({"loss": config["x"] + 1 / step})

    run_search(
        train, num_samples=size, scheduler=create_scheduler("asha", max_t=27), reuse_actors=True, seed=0
    )


@register_case("MB in each of PBT's 24 checkpoints", 10)
def run_pbt(size):
    def train(config):
        first = int(Path(start.path, "step").read_text()) if (start := tune.get_checkpoint()) else 0
        for step in range(first + 1, 7):
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "weights").write_bytes(bytes(size * 10**6))
                Path(directory, "step").write_text(str(step))
                tune.report({"loss": config["x"]}, checkpoint=tune.Checkpoint.from_directory(directory))

    options = {"perturbation_interval": 2, "hyperparam_mutations": {"x": tune.uniform(0, 1)}}
    scheduler = create_scheduler("pbt", time_attr="training_iteration", **options)
    run_search(
        train, checkpoints=tune.CheckpointConfig(num_to_keep=2), num_samples=4, scheduler=scheduler, seed=0
    )


@register_case("Trials that sleep 4 s, on 64 logical CPUs", 64, num_cpus=64)
def run_sleeping(size):
    run_search(lambda config: time.sleep(4) or {"loss": 0}, num_samples=size)
    return format_utilization(size * 4 / 64)


def train_keras_model(config):
    import keras
    import numpy as np

    keras.utils.set_random_seed(config["seed"])
    x = np.random.rand(1800, 64).astype("float32")
    layers = [keras.layers.Dense(config["width"], "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(keras.optimizers.Adam(config["lr"]), "sparse_categorical_crossentropy")
    history = model.fit(x, x[:, :10].argmax(1), 128, epochs=5, validation_split=0.2, verbose=0).history
    return {"loss": history["val_loss"][-1]}


def run_keras_grid(size):
    grid = {"width": [16, 32, 64, 128], "lr": [1e-3, 3e-3, 1e-2], "seed": list(range(size // 12))}
    run_search(train_keras_model, {name: tune.grid_search(values) for name, values in grid.items()})


KERAS_BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX"}
for backend, title in KERAS_BACKENDS.items():
    register_case(f"Keras trials on {title}", 24, backend)(run_keras_grid)


@register_case("Trivial trials, with `reuse_actors`", 10_000)
def run_trials(size):
    run_search(train_trivially, name="trials", num_samples=size, reuse_actors=True)


@register_case("Metrics in each of 2,000 reports", 50)
def run_metrics(size):
    def train(config):
        for _ in range(1000):
            tune.report({"loss": 0, **{f"m{i}": random.random() for i in range(size - 1)}})

    run_search(train, name="metrics", num_samples=2)


def make_method_reader(method):
    def read_experiment(path):
        import pandas  # noqa: F401

        results = tune.ResultGrid.from_path(path)
        reset_start_time()
        getattr(results, method)()

    return read_experiment


def make_command_reader(*arguments):
    def read_experiment(path):
        assert not nestune([arguments[0], path, *arguments[1:]])

    return read_experiment


READERS = {
    "restore": (
        "`Tuner.restore(...).fit()`",
        lambda path: retained_objects.append(tune.Tuner.restore(path, train_trivially).fit()),
    ),
    "load": ("`tune.load`", lambda path: retained_objects.append(tune.load(path))),
    "dataframe": ("`get_dataframe()`", make_method_reader("get_dataframe")),
    "history": ("`history()`", make_method_reader("history")),
    "status": ("`nestune status`", make_command_reader("status")),
    **{
        kind: (
            f"`nestune export` as .{kind}",
            make_command_reader("export", "--history", "-o", f"table.{kind}"),
        )
        for kind in ("csv", "json", "parquet", "xlsx")
    },
    "report": ("`nestune report`", make_command_reader("report", "-o", "report.html")),
}
for source, names in {"trials": READERS, "metrics": ["history", "csv", "parquet", "report"]}.items():
    CASES[source] = source_case = CASES.pop(source)  # Moved to the end, so that its readers follow it.
    for name in names:
        label, read = READERS[name]
        CASES[f"{source}.{name}"] = Case(
            lambda size, read=read, source=source: read(source), f"… {label}", source_case.size, source, None
        )


def run_case(name, size):
    case = CASES[name]
    if case.init_options:
        ray.init(**case.init_options)
    reset_start_time()
    note = case.function(size)
    Path("result.json").write_text(json.dumps([time.perf_counter() - start_time, note]))
    sys.stdin.read()


def measure_case(name, size, directory, python):
    """Return the time with its note, and the peak memory of all the processes, as text."""
    result_path = Path(directory, "result.json")
    result_path.unlink(missing_ok=True)
    env = os.environ | {"NESTUNE_STORAGE": directory, "KERAS_BACKEND": name, "TF_CPP_MIN_LOG_LEVEL": "3"}
    arguments = [python, os.path.abspath(__file__), name, "--run-size", str(size)]
    process = subprocess.Popen(
        arguments, env=env, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    peak, next_sample_time = 0, 0.0
    while not result_path.exists():
        if process.poll() is not None:
            return "failed", ""
        if (sample_time := time.monotonic()) > next_sample_time:
            peak = max(peak, sum(list_process_sizes(process.pid)))
            next_sample_time = sample_time + 50 * (
                time.monotonic() - sample_time
            )  # Sampling takes at most 2% of a CPU.
        time.sleep(0.05)
    # Samples can miss a short peak, which the kernel notes for each process.
    own_peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    peak = max(peak, sum(list_process_sizes(process.pid)), own_peak)
    process.communicate()
    seconds, note = json.loads(result_path.read_text())
    return f"{seconds:.{2 if seconds < 1 else 1}f} s" + (
        f" ({note})" if note else ""
    ), f"{peak / 1e6:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--keras", metavar="PYTHON", help="one with nestune, Keras, TensorFlow and JAX")
    parser.add_argument("--long", action="store_true", help="run Keras at ten times its size too")
    parser.add_argument("--quick", action="store_true", help="only the usual sizes")
    parser.add_argument("--run-size", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_size:
        return run_case(*options.names, options.run_size)
    if unknown := set(options.names) - set(CASES):
        parser.error(f"NAME must be one of {list(CASES)}, got {unknown.pop()!r}")
    selected_names = set(
        options.names or (name for name in CASES if options.keras or name not in KERAS_BACKENDS)
    )
    selected_names |= {CASES[name].source_name for name in selected_names}
    restrict_to_two_cpus()
    print("| Work | Usual size | Time | Memory | Ten times | Time | Memory |\n|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as usual_directory, tempfile.TemporaryDirectory() as large_directory:
        for name in filter(selected_names.__contains__, CASES):
            case, is_keras = CASES[name], name in KERAS_BACKENDS
            python = options.keras if is_keras and options.keras else sys.executable
            cells = [case.label]
            for size, directory in [(case.size, usual_directory), (10 * case.size, large_directory)]:
                if directory == large_directory and (options.quick or (is_keras and not options.long)):
                    cells += [""] * 3
                else:
                    cells += [
                        "" if case.source_name else f"{size:,}",
                        *measure_case(name, size, directory, python),
                    ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
