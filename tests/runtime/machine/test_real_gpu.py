"""The GPU guarantees on a real GPU. Each test is a script, so that pytest's process never initializes CUDA."""

import importlib.util
import os
import textwrap

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]

PRELUDE = """
import os, signal, subprocess, sys, time
import torch
import runtime, tuner as tune

runtime.init(num_cpus=4, num_gpus=1)

def fill_gpu(ratio):
    return torch.ones(int(ratio * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")

def run_fit(train, values=(0,), resources={"gpu": 1}, stop=None, **tune_options):
    return tune.Tuner(
        tune.with_resources(train, resources),
        param_space={"value": tune.grid_search(list(values))},
        tune_config=tune.TuneConfig(**tune_options),
        run_config=tune.RunConfig(verbose=0, stop=stop),
    ).fit()

def get_metrics(results, key):
    assert not results.errors, results.errors[0]
    return [result.metrics[key] for result in results]
"""


@pytest.fixture
def run_gpu_script(run_script):
    """`run_gpu_script(source, *modules)` runs `source` after the prelude, or skips if a module is missing."""

    def run_gpu_script(source, *modules):
        if missing := [name for name in modules if not importlib.util.find_spec(name)]:
            pytest.skip(f"needs {missing}")
        return run_script(PRELUDE + textwrap.dedent(source))

    return run_gpu_script


def test_next_task_gets_freed_gpu_after_any_ending(run_gpu_script):
    run_gpu_script("""
        CHILD_SOURCE = (
            "import time, torch; size = int(0.7 * torch.cuda.mem_get_info()[1]);"
            "data = torch.ones(size, dtype=torch.uint8, device='cuda'); print(flush=True); time.sleep(600)"
        )

        @runtime.remote(num_gpus=1, max_retries=0)
        def fill_and_end(ending):
            if ending == "child":
                child = subprocess.Popen([sys.executable, "-c", CHILD_SOURCE], stdout=-1, start_new_session=True)
                return len(child.stdout.readline())
            data = fill_gpu(0.7)
            if ending == "raise":
                raise ValueError(ending)
            if ending == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            return int(data[-1])

        refs = [fill_and_end.remote(ending) for first in ("raise", "crash", "child") for ending in (first, "return")]
        assert runtime.get([*refs[1::2], refs[4]]) == [1] * 4
    """)


def test_nested_fits_that_stop_trials_early_never_run_out_of_memory(run_gpu_script):
    run_gpu_script("""
        def train(config):
            data = fill_gpu(0.7)
            while True:
                tune.report({"last": int(data[-1])})

        count_errors = runtime.remote(lambda: run_fit(train, range(2), stop={"training_iteration": 2}).num_errors)
        assert runtime.get([count_errors.remote() for _ in range(2)]) == [0, 0]
    """)


def test_task_exceeding_its_fraction_is_retried_alone(run_gpu_script):
    run_gpu_script("""
        @runtime.remote(num_gpus=0.5, max_retries=0)
        def train():
            data = fill_gpu(0.6)
            time.sleep(2)
            return runtime.get_runtime_context().attempt_number

        assert max(runtime.get([train.remote(), train.remote()])) == 1
    """)


def test_auto_packs_small_trials_retries_a_large_one_and_records_peaks(run_gpu_script):
    run_gpu_script("""
        def train(config):
            started_at, data = time.time(), fill_gpu(config["value"])
            for _ in range(60):
                time.sleep(0.05)
                tune.report({"interval": [started_at, time.time()], "size": len(data)})

        results = run_fit(train, [0.2, 0.2, 0.9, 0.2], {"gpu": "auto"})
        (_, first_end), (second_start, _), *_ = get_metrics(results, "interval")
        assert second_start < first_end
        for result in results:
            assert 0 <= result.peak_gpu_memory - result.metrics["size"] < 2 << 30, result.metrics
    """)


def test_script_cache_is_released_and_its_tensors_are_named_in_out_of_memory_error(run_gpu_script):
    run_gpu_script("""
        def train(config):
            return {"last": int(fill_gpu(config["value"])[-1])}

        fill_gpu(0.75)
        assert get_metrics(run_fit(train, [0.7]), "last") == [1]
        data = fill_gpu(0.75)
        small, large = run_fit(train, [0.1, 0.5])
        assert small.error is None and "The script itself holds" in str(large.error), large.error
    """)


def test_cuda_context_is_detected_without_nvml_process_list(run_gpu_script):
    run_gpu_script("""
        from runtime.machine.gpus.attribution import MemoryAttributor

        attributor = MemoryAttributor(os.getpid())
        assert torch.cuda.is_available() and attributor.attribute_memory({}, 100, 1.0).external_bytes == 100
        torch.ones(1, device="cuda")
        assert attributor.attribute_memory({}, 100, 1.0).driver_bytes == 100
    """)


def test_device_side_assert_fails_only_its_trial(run_gpu_script):
    run_gpu_script("""
        def train(config):
            return {"item": torch.arange(4.0, device="cuda")[torch.tensor([config["value"]], device="cuda")].item()}

        for reuse_actors in (False, True):
            assert run_fit(train, [0, 99, 1], reuse_actors=reuse_actors).num_errors == 1
    """)


def test_cuda_tensors_in_metrics_and_results_do_not_initialize_cuda_in_the_script(run_gpu_script):
    run_gpu_script("""
        def train(config):
            weight = torch.tensor(config["value"], device="cuda", requires_grad=True)
            tune.report({"loss": weight**2, "vector": torch.ones(3, device="cuda"), "half": weight.bfloat16()})

        assert get_metrics(run_fit(train, [2.0]), "loss") == [4.0]
        ref = runtime.remote(num_gpus=1)(lambda: torch.ones(9, device="cuda")).remote()
        describe = runtime.remote(lambda tensor: (tensor.device.type, tensor.sum().item()))
        refs = [describe.options(num_gpus=gpu_count).remote(ref) for gpu_count in (0, 1)]
        assert runtime.get(refs) == [("cpu", 9), ("cuda", 9)] and not torch.cuda.is_initialized()
    """)


def test_script_tensors_and_settings_apply_in_gpu_trial(run_gpu_script):
    run_gpu_script("""
        FEATURES = torch.ones(4, 8, device="cuda")
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        torch.set_default_device("cuda")

        def train(config):
            device = torch.nn.Linear(8, 2)(FEATURES).device.type
            return {"state": repr((device, torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark))}

        assert get_metrics(run_fit(train), "state") == [repr(("cuda", "high", True))]
    """)


def test_trial_without_gpu_request_names_with_resources(run_gpu_script):
    run_gpu_script("""
        [result] = run_fit(lambda config: torch.ones(1, device="cuda").item(), resources={"cpu": 1})
        assert "with_resources" in str(result.error), result.error
    """)


def test_evicted_actor_is_restored_on_the_gpu(run_gpu_script):
    run_gpu_script("""
        @runtime.remote(num_gpus=1, evictable=True)
        class Predictor:
            def __init__(self):
                self.model = torch.nn.Linear(8, 1).cuda()

            def predict(self):
                return self.model(torch.ones(8, device="cuda")).item()

        actors = [Predictor.remote() for _ in range(2)]
        outputs = [runtime.get(actor.predict.remote()) for actor in actors * 2]
        assert outputs[:2] == outputs[2:]
    """)


def test_data_loader_workers_with_pinned_memory_and_autocast_work(run_gpu_script):
    run_gpu_script("""
        def train(config):
            loader = torch.utils.data.DataLoader(torch.ones(8, 3, 8, 8), batch_size=4, num_workers=2, pin_memory=True)
            model = torch.nn.Conv2d(3, 8, 3).cuda()
            for images in loader:
                with torch.autocast("cuda"):
                    tune.report({"state": repr((images.is_pinned(), model(images.cuda()).dtype))})

        assert get_metrics(run_fit(train, resources={"gpu": 1, "cpu": 2}), "state") == ["(True, torch.float16)"]
    """)


def test_lightning_trains_on_the_gpu(run_gpu_script):
    source = """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                tune.report({"device": batch.device.type})
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        def train(config):
            trainer = lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))

        assert get_metrics(run_fit(train, range(2)), "device") == ["cuda"] * 2
    """
    run_gpu_script(source, "lightning")


def test_keras_uses_the_gpu_only_if_one_was_requested(run_gpu_script):
    source = """
        @runtime.remote(max_calls=1)
        def get_device():
            import keras
            return keras.ops.ones(1).device.type

        devices = [runtime.get(get_device.options(num_gpus=gpu_count).remote()) for gpu_count in (0, 1, 1, 0)]
        assert devices == ["cpu", "cuda", "cuda", "cpu"]
    """
    run_gpu_script(source, "keras")


def test_jax_trials_share_the_gpu_with_each_other_and_with_the_script(run_gpu_script):
    source = """
        import jax.numpy as jnp

        def train(config):
            return {"platform": (jnp.ones((64, 64)) @ jnp.ones((64, 64))).device.platform}

        assert get_metrics(run_fit(train, range(3), {"gpu": 0.25}), "platform") == ["gpu"] * 3
        assert train({}) == {"platform": "gpu"}  # Preallocates 75% of the GPU.
        assert get_metrics(run_fit(train), "platform") == ["gpu"]
    """
    run_gpu_script(source, "jax", "jax_plugins")
