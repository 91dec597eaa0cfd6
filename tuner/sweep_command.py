"""`nestune run`."""

import itertools
import os
import shlex
import sys

import runtime
from searchers import CurveSearch
from tuner.integration.sweep.sweep import generate_configs, load_sweep
from tuner.tuner import Tuner
from tuner.ui.cli.output import print_text
from tuner.ui.text import print_message
from tuner.worker.trainable import with_resources

_DRY_RUN_COUNT = 10


def run_sweep(path: str, count: int | None, dry_run: bool, retry_failed: bool) -> int:
    """Run or resume the sweep file `path`. Return 1 if no trial succeeded, and 130 after Ctrl-C."""
    sweep = load_sweep(path, count, retry_failed)
    if dry_run:
        if isinstance(sweep.tune_config.search_alg, CurveSearch):
            print_message(
                "These are random samples: method: bayes chooses its values from results.", sys.stderr
            )
        for config in itertools.islice(
            generate_configs(sweep.param_space, sweep.tune_config), _DRY_RUN_COUNT
        ):
            arguments, variables = sweep.command.render(config, "TRIAL_DIR", "TRIAL_ID")
            print_text(
                " ".join(
                    [
                        *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
                        shlex.join(arguments),
                    ]
                )
            )
        return 0
    os.chdir(sweep.working_directory)
    trainable = sweep.trainable
    # A W&B file requests no resources, and its program expects to see a GPU.
    if trainable is sweep.command and runtime.cluster_resources().get("GPU"):
        trainable = with_resources(trainable, {"cpu": 1, "gpu": 1})
    results = Tuner(
        trainable, sweep.param_space, tune_config=sweep.tune_config, run_config=sweep.run_config
    ).fit()
    if results.num_errors:
        print_text(f"To run the failed trials again: nestune run {shlex.quote(path)} --retry-failed")
    return 130 if results.state.end_reason == "interrupted" else int(results.num_terminated == 0)
