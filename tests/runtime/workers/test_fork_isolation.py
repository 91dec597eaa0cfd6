"""Workers of one fork server share no offsets, exit handlers, generators or thread pools."""

import importlib.util
import os

import pytest


def skip_without(module_name):
    return pytest.mark.skipif(not importlib.util.find_spec(module_name), reason=f"needs {module_name}")


def test_files_and_exit_handlers_of_imported_modules_are_separate(run_script, tmp_path):
    (tmp_path / "table.txt").write_text("a\nb\n")
    (tmp_path / "resources.py").write_text(
        "import atexit, shutil, tempfile\n"
        "TABLE, LOG = open('table.txt'), open('log.txt', 'a')\n"
        "LOG.write('imported ')\n"
        "DIRECTORIES = tempfile.mkdtemp(), (_holder := tempfile.TemporaryDirectory()).name\n"
        "atexit.register(shutil.rmtree, DIRECTORIES[0])\n"
    )
    run_script("""
        import os, pathlib, tempfile, runtime as ray

        @ray.remote(max_calls=1)
        def use_resources():
            import resources
            resources.LOG.write("task ")
            assert all(map(os.path.isdir, resources.DIRECTORIES))
            os.own_directory = tempfile.TemporaryDirectory()  # Only its exit handler can remove it.
            return resources.TABLE.read(), resources.DIRECTORIES, os.own_directory.name

        for _ in range(3):
            text, directories, own_directory = ray.get(use_resources.remote())
            assert text == "a\\nb\\n" and not os.path.exists(own_directory)
        assert pathlib.Path("log.txt").read_text() == "imported task task task "
        ray.shutdown()
        assert not any(map(os.path.exists, directories))
    """)


def test_worker_exits_as_an_interpreter_would(run_script, tmp_path):
    (tmp_path / "state.py").write_text(
        "class Finalized:\n    def __del__(self, open=open): open('del', 'w').write('done')\n"
    )
    run_script("""
        import atexit, gzip, pathlib, threading, time, runtime as ray

        @ray.remote(max_calls=1)
        def leave_work_pending():
            atexit.register(pathlib.Path("atexit").write_text, "done")
            import state
            state.finalized = state.Finalized()
            state.file = open("buffer", "w")
            state.file.write("done")
            state.archive = gzip.open("archive", "wt")
            state.archive.write("done")
            threading.Thread(target=lambda: time.sleep(0.1) or pathlib.Path("thread").write_text("done")).start()

        ray.get(leave_work_pending.remote())
        for name in ("buffer", "atexit", "thread", "del"):
            assert pathlib.Path(name).read_text() == "done", name
        assert gzip.open("archive", "rt").read() == "done"
    """)


def test_objects_that_a_task_stores_in_a_preloaded_module_are_finalized(run_script, tmp_path):
    (tmp_path / "state.py").write_text(
        "OBJECTS = []\nclass Finalized:\n    def __del__(self): open('del', 'a').write('done')\n"
    )
    run_script("""
        import gzip, state, runtime as ray

        @ray.remote(max_calls=1)
        def write_archive():
            state.OBJECTS += gzip.open("archive", "wt"), state.Finalized()
            state.OBJECTS[0].write("done")

        ray.get(write_archive.remote())
        assert open("del").read() == "done"
        assert gzip.open("archive", "rt").read() == "done"
    """)


def test_library_generators_are_reseeded_unless_they_were_seeded(run_script, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "dice.py").write_text(
        "import random, numpy as np\n"
        "GENERATORS = [random, np.random, random.Random(), np.random.default_rng(), np.random.RandomState()]\n"
        "GENERATORS += [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]\n"
    )
    source = """
        import dice, runtime as ray
        draw = ray.remote(lambda: [float(generator.random()) for generator in dice.GENERATORS], max_calls=1)
        draws = ray.get([draw.remote() for _ in range(3)])
        assert [len(set(column)) for column in zip(*draws)] == [3] * 5 + [1] * 3
    """
    run_script(source, env={"PYTHONPATH": str(tmp_path / "site-packages")})


@skip_without("torch")
def test_parallel_torch_work_at_import_is_shared_and_safe_to_fork(run_script, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "data.py").write_text(
        "import os, torch, tqdm\n"
        "for _ in tqdm.trange(2): torch.ones(1 << 20).exp()\n"
        "def get_importer_pid(pid=os.getpid()): return pid\n"
    )
    run_script(f"""
        import os, runtime as ray

        @ray.remote(num_cpus=2, max_calls=1)
        def compute():
            import data, joblib, torch
            assert data.get_importer_pid() != os.getpid()
            assert torch.get_num_threads() == 2 and joblib.cpu_count() == {min(2, os.process_cpu_count())}
            assert torch.ones(1 << 20).log().sum() == 0
            return torch.rand(1).item()

        ray.init(num_cpus=2)
        assert len(set(ray.get([compute.remote(), compute.remote()]))) == 2
    """)


@skip_without("jax")
def test_jax_runtime_starts_after_the_fork_and_workers_share_compilations(run_script, tmp_path):
    (tmp_path / "data.py").write_text("import jax\nONES = jax.numpy.ones(3)")
    run_script("""
        import os, runtime as ray

        @ray.remote(max_calls=1)
        def count_cache_hits():
            import jax, data
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            assert jax.jit(lambda values: (2 * values).sum())(data.ONES).item() == 6
            return events.count("/jax/compilation_cache/cache_hits"), jax.config.jax_compilation_cache_dir

        (first_hits, directory), (second_hits, _) = (ray.get(count_cache_hits.remote()) for _ in range(2))
        assert (first_hits, second_hits) == (0, 1)
        assert os.stat(os.path.dirname(directory)).st_mode & 0o077 == 0
    """)


@pytest.mark.gpu
@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")
@skip_without("torch")
def test_module_that_initializes_cuda_is_imported_after_the_fork(run_script, tmp_path):
    source = "import os, torch\nassert {}\ndef is_preloaded(pid=os.getpid()): return pid != os.getpid()\n"
    (tmp_path / "host_data.py").write_text(source.format("torch.cuda.is_available()"))
    (tmp_path / "device_data.py").write_text(source.format("torch.ones(1, device='cuda')"))
    run_script("""
        import runtime as ray

        @ray.remote(num_gpus=1)
        def use_gpu():
            import host_data, device_data, torch
            return host_data.is_preloaded(), device_data.is_preloaded(), torch.ones(2, device="cuda").sum().item()

        assert ray.get([use_gpu.remote(), use_gpu.remote()]) == [(True, False, 2)] * 2
    """)
