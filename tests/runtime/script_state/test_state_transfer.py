"""What the differential tests can't show: failures, reused workers, seeds and costs."""

import pytest


@pytest.fixture
def write_modules(tmp_path):
    def write_modules(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)

    return write_modules


def test_value_that_was_not_sent_fails_by_name(run_script, write_modules):
    write_modules(database="CONNECTION, ROWS, OPTIONS = None, [], {}")
    run_script("""
        import pickle, sqlite3, threading, database, pytest, runtime as ray
        from runtime.exceptions import ScriptStateError
        database.CONNECTION = sqlite3.connect(":memory:")
        database.ROWS = list(range(100_000))
        database.OPTIONS["lock"] = threading.Lock()
        LOCK, TABLE = threading.Lock(), list(range(100_000))

        def check_error(function, *arguments, match):
            with pytest.raises(ScriptStateError, match=match):
                ray.get(ray.remote(function).remote(*arguments))

        check_error(lambda: database.CONNECTION.execute("select 1"), match="database.CONNECTION .* can't be pickled")
        check_error(lambda: database.OPTIONS["lock"].acquire(), match="member of database.OPTIONS")
        check_error(lambda name: len(getattr(database, name)), "ROWS", match="database.ROWS .* was not sent")
        check_error(lambda name: globals()[name][0], "TABLE", match="global 'TABLE' .* with_parameters")
        with pytest.raises(TypeError, match="the global 'LOCK'"):
            ray.remote(lambda: LOCK.acquire()).remote()
    """)


def test_reused_worker_gives_each_function_its_own_state(run_script, write_modules):
    write_modules(settings="EPOCHS = 1\nCACHE = []")
    run_script("""
        import logging, os, sys, warnings, settings, runtime as ray
        ray.init(num_cpus=1)
        WIDTH = 8

        class Net:
            def get_width(self):
                return WIDTH

        def read_state():
            settings.CACHE.append(None)
            is_strict = warnings.filters[0][0] == "error"
            state = settings.EPOCHS, Net().get_width(), sys.modules["__main__"].WIDTH, logging.root.level, is_strict
            return state, os.getpid(), len(settings.CACHE)

        first, second = ray.remote(read_state), ray.remote(read_state)
        results = [ray.get(first.remote())]
        settings.EPOCHS, WIDTH = 50, 16
        logging.root.setLevel(logging.DEBUG)
        warnings.simplefilter("error")
        results += [ray.get(function.remote()) for function in (second, first, second)]
        states, pids, cache_sizes = zip(*results)
        assert states == ((1, 8, 8, logging.WARNING, False), (50, 16, 16, logging.DEBUG, True)) * 2, states
        assert len(set(pids)) == 1 and cache_sizes == (1, 2, 3, 4), results
    """)


def test_remote_function_may_submit_its_local_function(run_script):
    run_script("""
        import runtime as ray

        @ray.remote
        def search(index):
            class Net:
                width = index
            return ray.get(ray.remote(lambda: Net.width).remote())

        assert ray.get(search.remote(8)) == 8
    """)


def test_recursive_function_keeps_the_state_of_its_first_call_and_inherits_the_environment(run_script):
    run_script("""
        import os, runtime as ray
        WIDTH = 1

        @ray.remote
        def recurse(depth, sets_variable=False):
            global WIDTH
            if not depth:
                return WIDTH, os.environ.get("LEVEL")
            if sets_variable:
                os.environ["LEVEL"] = "assigned"
            else:
                WIDTH += 1
            return ray.get(recurse.options(max_calls=1).remote(depth - 1))

        isolated = recurse.options(max_calls=1)
        assert ray.get(isolated.remote(3)) == (1, None)
        assert ray.get(isolated.remote(2, sets_variable=True))[1] == "assigned"
        assert ray.get(isolated.options(runtime_env={"env_vars": {"LEVEL": "option"}}).remote(2))[1] == "option"
    """)


def test_function_argument_brings_its_current_globals(run_script):
    run_script("""
        import pickle, runtime as ray
        SCALE = 1

        def get_scale():
            return SCALE

        call = ray.remote(lambda function: pickle.loads(pickle.dumps(function))())
        assert ray.get(call.remote(get_scale)) == 1
        SCALE = 2
        assert ray.get(call.remote(get_scale)) == 2
    """)


def test_unseeded_generators_differ_between_trials_and_follow_the_seed(run_script, write_modules):
    write_modules(utils="import numpy, random\nNUMPY, PYTHON = numpy.random.default_rng(), random.Random()")
    run_script("""
        import numpy as np, utils, runtime as ray, tuner as tune
        from random import Random, random
        generator, legacy_generator = np.random.default_rng(), np.random.RandomState()
        samplers = {"train": Random()}

        def train(config):
            draws = [random(), np.random.rand(), generator.random(), generator.spawn(1)[0].random()]
            draws += [legacy_generator.rand(), samplers["train"].random()]
            return {"draws": [*draws, utils.NUMPY.random(), utils.PYTHON.random()]}

        def draw(seed):
            tune_config, run_config = tune.TuneConfig(num_samples=2, seed=seed), tune.RunConfig(verbose=0)
            results = tune.Tuner(train, tune_config=tune_config, run_config=run_config).fit()
            return [value for result in results for value in result.metrics["draws"]]

        @ray.remote
        def draw_in_seeded_task():
            ray.seed_generators(0)
            return draw(None)

        draws = draw(None) + draw(0) + draw(1) + ray.get(draw_in_seeded_task.remote())
        assert len(set(draws)) == len(draws) == 64, draws
        assert draw(0) == draws[16:32]
    """)


def test_threads_exit_handlers_and_finalizers_see_script_state(run_script, write_modules):
    write_modules(settings="OUTPUT = 'default'")
    run_script("""
        import atexit, os, threading, settings, runtime as ray
        settings.OUTPUT = "custom"

        def save(suffix):
            open(f"{settings.OUTPUT}.{suffix}", "w").close()

        class Writer:
            def __del__(self):
                save("finalizer")

        @ray.remote(max_calls=1)
        def train():
            atexit.register(save, "handler")
            threading.Thread(target=lambda: (threading.main_thread().join(), save("thread"))).start()
            settings.WRITER = Writer()

        ray.get(train.remote())
        assert {"custom.thread", "custom.handler", "custom.finalizer"} <= set(os.listdir()), os.listdir()
    """)


def test_seed_applies_to_library_imported_later(run_script):
    run_script("""
        import runtime as ray

        @ray.remote(max_calls=1)
        def draw():
            ray.seed_generators(1)
            import numpy
            return numpy.random.rand()

        assert ray.get(draw.remote()) == 0.417022004702574
    """)


def test_unchanged_data_is_not_loaded_again_and_mapped_files_are_not_copied(run_script, write_modules):
    write_modules(
        data="""
import numpy as np

class Table:
    is_copy = False
    def __init__(self):
        self.rows = [str(index) for index in range(100_000)]
    def __setstate__(self, state):
        vars(self).update(state, is_copy=True)

TABLE, FEATURES = Table(), np.load("features.npy", mmap_mode="r")
"""
    )
    run_script("""
        import numpy as np, runtime as ray
        np.save("features.npy", np.ones(2_000_000))
        import data
        read = lambda: (data.TABLE.is_copy, data.TABLE.rows[0], data.FEATURES.filename is not None)
        unchanged = ray.remote(read)
        assert ray.get(unchanged.remote()) == (False, "0", True)
        assert ray.state()["store"]["in_memory"] < data.FEATURES.nbytes / 4
        data.TABLE.rows[0] = "changed"
        assert ray.get(ray.remote(read).remote()) == (True, "changed", True)
    """)


def test_only_used_references_are_kept_alive(run_script, write_modules):
    write_modules(shared="REFERENCE = None")
    run_script("""
        import gc, shared, runtime as ray
        gc.disable()
        shared.REFERENCE, unused_reference = ray.put("used"), ray.put("unused")
        read = ray.remote(lambda: ray.get(shared.REFERENCE))
        assert ray.get(read.remote()) == "used"
        shared.REFERENCE = unused_reference = None
        assert ray.get(read.options(max_calls=1).remote()) == "used"
        assert [entry["kind"] for entry in ray.state()["objects"]].count("put") == 1
    """)


def test_unused_global_that_fails_to_load_is_no_error(run_script):
    run_script("""
        import runtime as ray

        class Broken:
            def __reduce__(self):
                return int, ("not a number",)

        broken, WIDTH = Broken(), 8
        assert ray.get(ray.remote(lambda: WIDTH).remote()) == 8
    """)


def test_edited_module_keeps_script_values_until_reloaded(run_script, write_modules):
    write_modules(model="EPOCHS = 1\ndef describe(width=8): return 'old', EPOCHS, width")
    process = run_script("""
        import importlib, pathlib, model, runtime as ray
        describe = lambda: ray.get(ray.remote(lambda: model.describe()).remote())
        assert describe() == ("old", 1, 8)
        pathlib.Path("model.py").write_text("EPOCHS = 20\\ndef describe(width=8, depth=2): return 'new', EPOCHS, width")
        assert describe() == ("new", 1, 8)
        importlib.reload(model)
        assert describe() == ("new", 20, 8)
    """)
    assert process.stderr.count("importlib.reload(model)") == 1


def test_detected_device_follows_the_workers_gpus(run_script, write_modules):
    write_modules(
        settings="""
import os

class cuda:
    is_available = lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"])

USE_CUDA, EPOCHS = cuda.is_available(), 1
DEVICE = "cuda" if USE_CUDA else "cpu"
"""
    )
    source = """
        import settings, runtime as ray
        ray.init(num_gpus=1)
        settings.EPOCHS = 50
        read = ray.remote(lambda: (settings.DEVICE, settings.USE_CUDA, settings.EPOCHS))
        assert ray.get(read.remote()) == ("cpu", False, 50)
        assert ray.get(read.options(num_gpus=1).remote()) == ("cuda", True, 50)
    """
    run_script(source, env={"CUDA_VISIBLE_DEVICES": "0"})


def test_module_that_submits_at_import_is_sent_by_value(run_script, write_modules):
    write_modules(
        experiment="""
import runtime as ray
print("imported")

class Net:
    width = 8

def get_width():
    return Net.width

assert ray.get(ray.remote(get_width).remote()) == 8
"""
    )
    process = run_script("""
        import runtime as ray
        from experiment import get_width
        assert ray.get(ray.remote(get_width).options(max_calls=1).remote()) == 8
    """)
    assert process.stdout.count("imported") == 1


def test_forkserver_children_do_not_repeat_imports(run_script, write_modules, tmp_path):
    write_modules(data="with open('imports.txt', 'a') as file: file.write('x')")
    run_script("""
        import multiprocessing, pathlib, data, runtime as ray
        from multiprocessing import get_context

        def square(x):
            return x * x

        def count_imports(method_name):
            path = pathlib.Path("imports.txt")
            initial_count = len(path.read_text())
            for _ in range(3):
                with getattr(get_context("forkserver"), method_name)(1) as pool:
                    assert pool.map(square, [3]) == [9]
            return len(path.read_text()) - initial_count

        def count_imports_with_standby():
            return multiprocessing.Pool and count_imports("Pool")

        # Where the code doesn't show that it starts processes, one new interpreter repeats the imports.
        assert ray.get(ray.remote(count_imports).options(max_calls=1).remote("Pool")) == 1
        import_count = ray.get(ray.remote(count_imports_with_standby).options(max_calls=1).remote())
        assert import_count == (0 if ray.system.CAN_FORK else 1)
    """)


def test_actor_may_call_super_with_its_own_name(run_script):
    run_script("""
        import runtime as ray

        class Base:
            def __init__(self, width):
                self.width = width

        @ray.remote(num_cpus=0)
        class Model(Base):
            def __init__(self, width):
                super(Model, self).__init__(width)

            def get_total_width(self):
                half = self.width // 2
                return self.width + (half and ray.get(Model.remote(half).get_total_width.remote()))

        assert ray.get(Model.remote(2).get_total_width.remote()) == 3
    """)


def test_setup_hook_is_validated_and_may_be_a_name(run_script, write_modules):
    write_modules(hooks="import os\ndef configure(): os.environ['CALLS'] = os.getenv('CALLS', '') + 'x'")
    run_script("""
        import os, pytest, runtime as ray
        with pytest.raises(TypeError, match="worker_process_setup_hook"):
            ray.init(runtime_env={"worker_process_setup_hook": 1})
        ray.init(num_cpus=1, runtime_env={"worker_process_setup_hook": "hooks.configure"})
        assert [ray.get(ray.remote(lambda: os.environ["CALLS"]).remote()) for _ in range(2)] == ["x", "x"]
    """)
