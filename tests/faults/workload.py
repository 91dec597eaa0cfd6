"""The program that faults are injected into: seeded, resumable fits. Usage: STORAGE EVENT_LOG SCENARIO [ADDRESS]

It logs when each step starts and when its report is acknowledged. At its end it waits for stdin to close, so
that the idle run can be checked for leaks.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import runtime as ray
import tuner as tune
from searchers import OptunaSearch
from tuner.schedulers import ASHAScheduler, PopulationBasedTraining

TRIAL_COUNT, STEP_COUNT = 6, 4
PAYLOAD_BYTES = 300_000  # Enough for each fit to have an object in shared memory.
# The fits of "driver" run in a loop in the driver, and the others in tasks.
SCENARIOS = {
    "nested": ("plain", "gpu", "asha", "reused", "gpu-2"),
    "policies": ("optuna", "pbt", "class", "actor", "generator"),
    "driver": ("class", "pbt", "plain", "generator"),
    "cluster": ("plain", "asha", "actor", "generator"),
}


def log_event(*fields):
    with open(sys.argv[2], "a") as file:
        file.write(" ".join(map(str, fields)) + "\n")


def is_gpu_leased(directory):
    for path in Path(directory).glob("*.lease"):
        with open(path, "r+") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def compute_loss(x, step):
    time.sleep(0.03)
    return x / (step + 1)


@ray.remote(max_restarts=-1, max_task_retries=-1)
class LossActor:
    def compute_loss(self, x, step):
        return compute_loss(x, step)


@ray.remote(max_retries=-1)
def stream_losses(x, steps):
    for step in steps:
        yield compute_loss(x, step)


def generate_losses(fit_name, x, steps):
    if fit_name == "generator":
        return map(ray.get, stream_losses.remote(x, steps))
    if fit_name == "actor":
        actor = LossActor.remote()
        return (ray.get(actor.compute_loss.remote(x, step)) for step in steps)
    return (compute_loss(x, step) for step in steps)


def train(config, fit_name, payload):
    if fit_name.startswith("gpu"):
        import pynvml

        pynvml.allocate(12 * pynvml.GB, free_delay=0.02)  # Two of these exceed the GPU's memory.
        if is_gpu_leased(os.environ["NESTUNE_LEASES"]):
            log_event("leased")
    elif fit_name == "plain":
        subprocess.Popen(["sleep", "3600"], start_new_session=True)  # The runtime must kill it.
    checkpoint = tune.get_checkpoint()
    steps = range(int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 0, STEP_COUNT)
    losses = generate_losses(fit_name, config["x"], steps)
    for step in steps:
        log_event("step", fit_name, config["x"], step)
        metrics = {"step": step, "loss": next(losses) + payload[step]}
        with tempfile.TemporaryDirectory(dir=".") as directory:
            Path(directory, "step").write_text(str(step))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))
        log_event("acknowledged", fit_name, config["x"], step)


class ClassTrainable(tune.Trainable):
    def setup(self, config, fit_name, payload):
        self.last_step = -1

    def step(self):
        if self.last_step >= 0:  # Its report has returned, or this is a resume from its checkpoint.
            log_event("acknowledged", "class", self.config["x"], self.last_step)
        self.last_step = step = self.last_step + 1
        log_event("step", "class", self.config["x"], step)
        return {"step": step, "loss": compute_loss(self.config["x"], step), "done": step == STEP_COUNT - 1}

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "step").write_text(str(self.last_step))

    def load_checkpoint(self, checkpoint):
        self.last_step = int(Path(checkpoint, "step").read_text())


def get_search_options(fit_name):
    # Asynchronous policies repeat their decisions only if trials run one at a time.
    match fit_name:
        case "asha":
            return {"scheduler": ASHAScheduler(reduction_factor=2), "max_concurrent_trials": 1}
        case "optuna":
            import optuna

            sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=0)
            return {"search_alg": OptunaSearch(sampler=sampler), "max_concurrent_trials": 1}
        case "pbt":
            options = {
                "perturbation_interval": 2,
                "hyperparam_mutations": {"x": tune.uniform(0, 1)},
                "synch": True,
            }
            return {"scheduler": PopulationBasedTraining("training_iteration", **options)}
    return {"reuse_actors": fit_name == "reused"}


def run_fit(fit_name):
    is_class = fit_name == "class"
    trainable = tune.with_parameters(
        ClassTrainable if is_class else train, fit_name=fit_name, payload=bytes(PAYLOAD_BYTES)
    )
    seed = zlib.crc32(fit_name.encode())
    tuner = tune.Tuner(
        tune.with_resources(trainable, {"gpu": int(fit_name.startswith("gpu"))}),
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=TRIAL_COUNT, seed=seed, **get_search_options(fit_name)
        ),
        run_config=tune.RunConfig(
            name=fit_name,
            storage_path=sys.argv[1],
            resume=True,
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=-1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=int(is_class)),
        ),
    )
    try:
        return tuner.fit().state.end_reason
    except Exception as error:
        print(f"The fit raised {type(error).__name__}: {error}", file=sys.stderr)
        raise


if __name__ == "__main__":
    scenario = sys.argv[3]
    ray.init(sys.argv[4]) if scenario == "cluster" else ray.init(num_cpus=2)
    log_event("initialized")
    if scenario == "driver":
        end_reasons = list(map(run_fit, SCENARIOS[scenario]))
    else:
        remote_fit = ray.remote(max_retries=-1, retry_exceptions=[OSError, tune.TuneError])(run_fit)
        end_reasons = ray.get([remote_fit.remote(fit_name) for fit_name in SCENARIOS[scenario]])
    if set(end_reasons) != {"completed"}:
        sys.exit(f"The fits ended as {end_reasons}.")
    log_event("done")
    sys.stdin.read()
