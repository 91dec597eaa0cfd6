"""Fork servers repeat the script's imports, and preload nothing that a task could observe."""

import os
import subprocess
import sys
import textwrap

import pytest

import runtime as ray

_PID_HEADER = "import os\nPID = os.getpid()\n"


@pytest.fixture
def install_library(tmp_path, monkeypatch):
    """`install_library(name, source)` installs a module whose `PID` is that of the process that imported it."""
    directory = tmp_path / "site-packages"
    directory.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(directory))

    def install_library(name, source=""):
        path = directory / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(_PID_HEADER + textwrap.dedent(source))

    return install_library


@pytest.fixture
def write_module(tmp_path):
    """`write_module(name, source)` writes a user module. Each import appends its name to the file "imports"."""

    def write_module(name, source="", is_logged=True):
        path = tmp_path / f"{name}.py"
        path.parent.mkdir(exist_ok=True, parents=True)
        log_line = f"with open({str(tmp_path / 'imports')!r}, 'a') as _log: _log.write(__name__ + ' ')\n"
        path.write_text((log_line if is_logged else "") + textwrap.dedent(source))

    return write_module


@pytest.fixture
def read_import_log(tmp_path):
    return lambda: (tmp_path / "imports").read_text().split()


@pytest.fixture
def run_in_three_workers(run_script):
    """Runs `task(index)` in three fresh workers, one after another, and returns the results."""

    def run_in_three_workers(source):
        footer = (
            "\nprint([ray.get(ray.remote(task).options(max_calls=1).remote(index)) for index in range(3)])"
        )
        output = run_script("import os, sys, runtime as ray\n" + textwrap.dedent(source) + footer).stdout
        return eval(output.splitlines()[-1])

    return run_in_three_workers


def test_script_imports_are_replayed_once_and_in_order(write_module, read_import_log, run_script):
    # Starting this cycle at `second` would fail, and `sys.modules` lists `second` first.
    write_module("first", "import second\nfrom second import VALUE")
    write_module("second", "import first\nVALUE = 1\nprint('preparing')")
    write_module("plugins/extra")
    write_module("last", "import first")
    process = run_script("""
        import importlib, sys, first, runtime as ray
        importlib.import_module("plugins.extra")
        import last
        task = ray.remote(lambda: "plugins.extra" in sys.modules).options(max_calls=1)
        assert ray.get([task.remote() for _ in range(3)]) == [True] * 3
    """)
    assert read_import_log() == ["first", "second", "plugins.extra", "last"] * 2
    assert process.stdout.count("preparing") == 1


def test_library_imported_by_name_for_its_side_effect_is_replayed(install_library, run_in_three_workers):
    install_library("base", "SCALE = 1")
    install_library("patcher", "import base\nbase.SCALE = 2")
    source = """
        import base, importlib
        importlib.import_module("patch" + "er")
        def task(index):
            return base.SCALE
    """
    assert run_in_three_workers(source) == [2] * 3


def test_only_leading_imports_of_a_function_are_preloaded(install_library, run_in_three_workers):
    for name in ("leading", "in_callee", "late"):
        install_library(name)
    source = """
        def train(index):
            import in_callee
            print("started")
            import late
            return in_callee.PID, late.PID
        def task(index):
            import leading
            return [pid == os.getpid() for pid in (*train(index), leading.PID)]
    """
    assert run_in_three_workers(source) == [[False, True, False]] * 3


def test_leading_import_of_one_function_does_not_affect_another(
    install_library, write_module, read_import_log, run_script
):
    install_library("base", "SCALE = 1")
    install_library("patcher", "import base\nbase.SCALE = 2")
    write_module("data")
    run_script("""
        import base, data, runtime as ray

        def get_patched_scale():
            import patcher
            return base.SCALE

        functions = [get_patched_scale, lambda: base.SCALE] * 2
        assert [ray.get(ray.remote(function).remote()) for function in functions] == [2, 1, 2, 1]
    """)
    assert read_import_log() == ["data"] * 2


def test_nested_tasks_and_later_submissions_reuse_the_imports(write_module, read_import_log, run_script):
    write_module("data")
    write_module("model")
    run_script("""
        import data, runtime as ray

        @ray.remote(max_calls=1)
        def run_nested(depth):
            import model
            return depth and 1 + ray.get(run_nested.remote(depth - 1))

        assert ray.get(ray.remote(lambda: 0).remote()) == 0
        import model
        assert ray.get(run_nested.remote(2)) == 2
    """)
    assert read_import_log() == ["data", "data", "model", "model"]


@pytest.mark.parametrize("statement", ["os.environ['BACKEND'] = str(index)", "set_backend(index)"])
def test_import_after_environment_change_sees_the_change(install_library, run_in_three_workers, statement):
    install_library("backend", "NAME = os.environ.get('BACKEND')")
    source = f"""
        def set_backend(index):
            os.environ["BACKEND"] = str(index)
        def task(index):
            if index:
                {statement}
            import backend
            return backend.NAME
    """
    assert run_in_three_workers(source) == [None, "1", "2"]


def test_import_after_sys_path_change_sees_the_change(install_library, write_module, run_in_three_workers):
    install_library("shadowed", "ORIGIN = 'installed'")
    write_module("vendor/shadowed", "ORIGIN = 'vendor'")
    source = """
        def task(index):
            if index:
                sys.path.insert(0, "vendor")
            import shadowed
            return shadowed.ORIGIN
    """
    assert run_in_three_workers(source) == ["installed", "vendor", "vendor"]


def test_script_settings_prevail_over_those_of_replayed_modules(write_module, run_in_three_workers, tmp_path):
    write_module("defaults", "import os\nos.environ['MODE'] = 'module'\nopen('input').close()")
    (tmp_path / "input").touch()
    (tmp_path / "output").mkdir()
    source = """
        import defaults
        os.environ["MODE"] = "script"
        os.chdir("output")
        def task(index):
            return os.environ["MODE"], os.path.basename(os.getcwd())
    """
    assert run_in_three_workers(source) == [("script", "output")] * 3


def test_seed_set_by_a_leading_import_applies(write_module, run_in_three_workers):
    write_module("seeding", "import random\nrandom.seed(0)")
    write_module("model", "import seeding")
    source = """
        def task(index):
            import model, random
            return random.random()
    """
    assert run_in_three_workers(source) == [0.8444218515250481] * 3


def test_leading_user_module_is_preloaded_only_if_it_shares_no_state(
    install_library, write_module, run_in_three_workers
):
    install_library("framework")
    install_library("later")
    install_library("configured", "LEVEL = os.environ.get('LEVEL')")
    write_module("independent", _PID_HEADER)
    write_module("settings", "EPOCHS = 1")
    write_module("environment", "import os\nos.environ['LEVEL'] = 'high'")
    write_module("model", "import framework\nfrom settings import EPOCHS", is_logged=False)
    source = """
        import settings
        settings.EPOCHS = 50
        def task(index):
            import independent, model, later, environment, configured
            pids = independent.PID, model.framework.PID, later.PID
            return os.getpid() in pids, model.EPOCHS, configured.LEVEL
    """
    assert run_in_three_workers(source) == [(False, 50, "high")] * 3


def test_lazy_imports_of_a_library_are_preloaded_if_unobservable(install_library, run_in_three_workers):
    install_library("plain")
    install_library("configured", "os.environ.get('LEVEL')")
    install_library("drawing", "import random\nrandom.random()")
    install_library("named")
    install_library(
        "framework",
        """
        import importlib, random
        def load(name):
            import plain, configured, drawing
            return plain, configured, drawing, importlib.import_module(name)
        """,
    )
    source = """
        import framework
        def task(index):
            if index == 2:
                os.environ["LEVEL"] = "2"
            return [module.PID == os.getpid() for module in framework.load("named")]
    """
    expected = [[True] * 4, [False, True, True, True], [False, True, True, True]]
    assert run_in_three_workers(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "import socket\nPAIR = socket.socketpair()",
        "import mmap\nSHARED = mmap.mmap(-1, 10)",
        "import runtime\nruntime.init()\nREFERENCE = runtime.put(1)",
        "import runtime\nif runtime.in_worker() and os.getpgid(0) != os.getpid(): os._exit(9)",
    ],
    ids=["thread", "socket", "shared memory", "runtime call", "crash"],
)
def test_fork_unsafe_import_and_later_ones_run_in_the_worker(install_library, run_in_three_workers, source):
    install_library("earlier")
    install_library("unsafe", source)
    install_library("later")
    script = """
        import earlier, unsafe, later
        def task(index):
            return [module.PID == os.getpid() for module in (earlier, unsafe, later)]
    """
    assert run_in_three_workers(script) == [[False, True, True]] * 3


def test_failed_replay_of_a_user_module_fails_the_task_by_name(write_module, run_script, tmp_path):
    write_module("data", "open('input').close()")
    (tmp_path / "input").touch()
    run_script("""
        import os, data, runtime as ray
        os.remove("input")
        try:
            ray.get(ray.remote(lambda: 1).remote())
        except ImportError as error:
            assert "imported data" in str(error) and "FileNotFoundError" in str(error), error
        else:
            raise AssertionError
    """)


def test_module_that_submits_work_at_import_is_not_replayed(write_module, read_import_log, run_script):
    write_module("experiment", "import runtime as ray\nRESULT = ray.get(ray.remote(abs).remote(-1))")
    run_script("import experiment, runtime as ray\nassert ray.get(ray.remote(abs).remote(-2)) == 2")
    assert read_import_log() == ["experiment"]


def test_slow_repeated_import_is_reported_once_and_no_task_reruns(install_library, run_script):
    install_library(
        "slow", "import time\nend = time.thread_time() + 0.31\nwhile time.thread_time() < end: pass"
    )
    process = run_script("""
        import runtime as ray

        @ray.remote(max_calls=1)
        def task():
            print("started")
            import slow

        ray.get([task.remote() for _ in range(4)])
    """)
    assert process.stdout.count("started") == 4
    assert process.stderr.count("importing slow. To start faster") == 1


def test_upgraded_library_is_new_in_the_next_submission(install_library, run_script):
    install_library("versioned", "VERSION = 1")
    run_script("""
        import pathlib, runtime as ray

        def get_version():
            import versioned
            return versioned.VERSION

        assert ray.get(ray.remote(get_version).remote()) == 1
        pathlib.Path("site-packages/versioned.py").write_text("VERSION = 22")
        assert ray.get(ray.remote(get_version).remote()) == 22
    """)


def test_work_runs_the_source_as_of_its_submission(write_module, run_script):
    write_module("model", "VERSION = 1")
    write_module("plugins/extra", "VERSION = 1")
    run_script("""
        import importlib, os, pathlib, runtime as ray

        @ray.remote(max_calls=1)
        def get_versions():
            import model
            return model.VERSION, importlib.import_module("plugins.extra").VERSION

        pinned, nested = get_versions.pinned(), ray.remote(lambda: ray.get(get_versions.remote())).pinned()
        assert ray.get(get_versions.remote()) == (1, 1)
        pathlib.Path("model.py").write_text("VERSION = 2")
        os.rename("plugins", "moved")
        assert ray.get([pinned.remote(), nested.remote()]) == [(1, 1)] * 2
        os.mkdir("plugins")
        pathlib.Path("plugins/extra.py").write_text("VERSION = 3")
        assert ray.get(get_versions.remote()) == (2, 3)
    """)


def test_edit_reloads_sources_but_not_captured_values(write_module, run_script):
    write_module("model", "def get_version(): return 1")
    run_script("""
        import model, pathlib, time, runtime as ray
        captured = ["first"]
        call = ray.remote(lambda function: (function(), captured[0]))
        assert ray.get(call.remote(model.get_version)) == (1, "first")
        captured[0] = "second"
        pathlib.Path("model.py").write_text("def get_version(): return 2")
        time.sleep(0.1)  # The longest interval between checks for edits.
        assert ray.get(call.remote(model.get_version)) == (2, "first")
    """)


def test_editable_install_with_an_import_hook_is_snapshotted(
    install_library, write_module, run_script, tmp_path
):
    write_module("check-out/editable/__init__")
    write_module("check-out/editable/model", "VERSION = 1")
    install_library(
        "sitecustomize",
        f"""
        import importlib.machinery, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "editable":
                    return importlib.machinery.PathFinder.find_spec(name, [{str(tmp_path / "check-out")!r}])
        sys.meta_path.append(Finder)
        """,
    )
    run_script("""
        import pathlib, runtime as ray

        def get_version():
            print("started")
            from editable import model
            return model.VERSION

        pinned = ray.remote(get_version).pinned()
        pathlib.Path("check-out/editable/model.py").write_text("VERSION = 22")
        assert ray.get(pinned.remote()) == 1
    """)


def test_module_loaded_from_outside_sys_path_is_found(write_module, run_script):
    write_module("out-of-path/job", "def get_answer():\n    return 42")
    run_script("""
        import importlib.util, sys, types, runtime as ray
        spec = importlib.util.spec_from_file_location("plugins.job", "out-of-path/job.py")
        sys.modules["plugins"] = types.ModuleType("plugins")
        job = sys.modules["plugins.job"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(job)
        assert ray.get(ray.remote(job.get_answer).remote()) == 42
    """)


@pytest.mark.parametrize("portable", ["0", "1"])
def test_interpreter_flags_and_imports_apply_with_and_without_fork(write_module, tmp_path, portable):
    write_module("plugin")
    source = """if True:
        import plugin, sys, runtime as ray
        def describe():
            return sys.flags.optimize, sys.flags.dev_mode, sys.warnoptions, "plugin" in sys.modules
        sys.exit(ray.get(ray.remote(describe).remote()) != describe())
    """
    command = [sys.executable, "-O", "-W", "error", "-X", "dev", "-c", source]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NESTUNE_PORTABLE": portable}, check=True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazy_imports_stay_lazy_in_workers(install_library, run_script):
    install_library("backend", "NAME = os.environ.get('BACKEND')")
    source = """
        import os, sys, runtime as ray
        from backend import NAME

        @ray.remote(max_calls=1)
        def get_name(name):
            os.environ["BACKEND"] = name
            return NAME, sys.get_lazy_imports()

        assert [ray.get(get_name.remote(name)) for name in "ab"] == [("a", "all"), ("b", "all")]
    """
    run_script(source, env={"PYTHON_LAZY_IMPORTS": "all"})


def test_notebook_cells_keep_their_imports_and_order(write_module, read_import_log, run_script):
    write_module("first", "import second\nfrom second import VALUE")
    write_module("second", "import first\nVALUE = 1")
    run_script("""
        cells = ["from first import VALUE", "import runtime as ray", "ray.get(ray.remote(lambda: 1).remote())"]
        for index, cell in enumerate(cells):
            exec(compile(cell, f"<cell {index}>", "exec"))
    """)
    assert read_import_log() == ["first", "second"] * 2


def test_imports_of_other_test_modules_are_not_replayed(two_cpus):
    assert "hypothesis" in sys.modules
    assert not ray.get(ray.remote(lambda: "hypothesis" in sys.modules).remote())


def test_remote_function_is_shared_by_test_modules_outside_sys_path(tmp_path, run_script):
    (tmp_path / "shared_tasks.py").write_text("import runtime\nget_one = runtime.remote(lambda: 1)")
    (tmp_path / "suite").mkdir()
    for name in "ab":
        (tmp_path / f"suite/test_{name}.py").write_text(
            "import runtime, shared_tasks\ndef test_call(): assert runtime.get(shared_tasks.get_one.remote()) == 1"
        )
    run_script(
        "import sys, pytest; sys.exit(pytest.main(['--import-mode=importlib', '--rootdir=suite', 'suite']))",
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )


def test_runtime_loads_no_heavy_library(run_script):
    run_script("""
        import sys, runtime as ray, tuner
        heavy_names = {"numpy", "pandas", "optuna", "rich", "torch"}
        assert not heavy_names & set(sys.modules)
        assert not heavy_names & set(ray.get(ray.remote(lambda: list(sys.modules)).remote()))
        node_pid = next(process["pid"] for process in ray.state()["processes"] if process["role"] == "node")
        assert "numpy" not in open(f"/proc/{node_pid}/maps").read()
    """)


def test_fork_server_imports_while_the_driver_is_still_running(write_module, read_import_log, run_script):
    write_module("data")
    run_script("""
        import pathlib, time, data, runtime as ray
        ray.init(num_gpus=0)
        while pathlib.Path("imports").read_text().count("data") < 2:
            time.sleep(0.01)
        assert ray.get(ray.remote(lambda: data.__name__).remote()) == "data"
    """)
    assert read_import_log() == ["data"] * 2


def test_loading_the_scripts_state_imports_nothing(run_script):
    run_script("""
        import sys, runtime as ray, tuner as tune
        __import__("numpy")  # As Optuna does. One of its warning filters has a category of its own.

        def list_new_modules():
            from runtime.script_state.replay import replay
            return sys.modules.keys() - replay.inherited_module_names, "numpy" in sys.modules

        assert ray.get(ray.remote(list_new_modules).remote()) == (set(), False)
    """)


def test_handlers_and_filters_of_a_tool_do_not_import_it_in_workers(install_library, run_script):
    install_library("client", "import logging; logger = logging.getLogger('client')")
    install_library(
        "mlflow",
        """
        import logging
        class Formatter(logging.Formatter): pass
        class Filter(logging.Filter): pass
        handler = logging.StreamHandler()
        handler.setFormatter(Formatter())
        for name in ("mlflow", "client", "not_imported"):
            logging.getLogger(name).addHandler(handler)
        logging.getLogger("client").addFilter(Filter())
        """,
    )
    run_script("""
        import sys, client, runtime as ray
        __import__("mlflow")  # As MLflowLoggerCallback does.
        assert not ray.get(ray.remote(lambda: client.logger and "mlflow" in sys.modules).remote())
    """)


def test_warning_filter_applies_to_a_library_that_the_worker_imports_later(run_script):
    run_script("""
        import importlib, warnings, pytest, runtime as ray
        warnings.simplefilter("error", (FutureWarning, importlib.import_module("numpy.exceptions").ComplexWarning))
        warnings.simplefilter("ignore", (UserWarning, FutureWarning))

        def discard_imaginary_part():
            numpy = importlib.import_module("numpy")
            warnings.warn("another category")
            numpy.array([1j]).astype(float)

        with pytest.raises(RuntimeWarning, match="imaginary"):
            ray.get(ray.remote(discard_imaginary_part).remote())
    """)


def test_nested_fit_does_not_enlarge_the_fork_server_of_its_trials(run_script):
    run_script("""
        import sys, runtime as ray, tuner as tune

        @ray.remote
        def run_fit():
            tuner = tune.Tuner(lambda config: {"is_loaded": "tuner.controller" in sys.modules})
            return tuner.fit()[0].metrics["is_loaded"]

        assert ray.get(run_fit.remote()) is False
    """)
