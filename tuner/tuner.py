"""The Tuner: the entry point that connects a fit to its display and its results."""

import os
import time
import warnings
from contextlib import closing
from typing import Any

import runtime
from tuner.controller.fit import Fit
from tuner.controller.reevaluating import plan_reevaluation
from tuner.core import records as r
from tuner.core.config import RunConfig, TuneConfig
from tuner.core.rules import ResumeOptions
from tuner.errors import TuneError, format_suggestion
from tuner.results.reevaluation import Reevaluation, summarize_reevaluation
from tuner.storage import directories
from tuner.storage.config_codec import ConfigCodec
from tuner.storage.journal import JOURNAL_FILE, JournalReader, get_format1_python_version, has_journal
from tuner.storage.options import read_option
from tuner.storage.reading import read_experiment
from tuner.storage.remote_paths import fetch_directory
from tuner.ui.observers import create_observers
from tuner.ui.result_rendering import ResultGrid
from tuner.worker.child_channel import ADDRESS_VARIABLE
from tuner.worker.trainable import bind_trainable


class Tuner:
    """A search over `param_space`. `fit()` runs it, in the driver, a task, a trial or a thread.

    Args:
        trainable: A function of the config, a `Trainable` subclass, or the result of `with_parameters`,
            `with_resources`, `command` or `make_distributed`.
        param_space: A dict of constants and search spaces, which may be nested.
        tune_config: The objective, searcher, scheduler and budget.
        run_config: Storage, stopping, resuming and output.
    """

    def __init__(
        self,
        trainable: Any,
        param_space: Any = None,
        *,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
        **unknown_options: Any,
    ) -> None:
        for name in unknown_options:
            owners = [c.__name__ for c in (TuneConfig, RunConfig) if name in c.__dataclass_fields__]
            hint = format_suggestion(name, ["param_space", "tune_config", "run_config"])
            hint = " The search space is param_space=." if name == "config" else hint
            hint = f" It belongs to {owners[0]}." if owners else hint
            raise TypeError(f"Tuner has no option {name!r}.{hint}")
        for name, config, expected_type in (
            ("tune_config", tune_config, TuneConfig),
            ("run_config", run_config, RunConfig),
        ):
            if config is not None and not isinstance(config, expected_type):
                raise TypeError(f"{name} must be a tune.{expected_type.__name__}, got {config!r}.")
        self._trainable = bind_trainable(trainable)
        self._trainable.check_signature()
        self._space = param_space
        self._tune_config = tune_config or TuneConfig()
        self._run_config = run_config or RunConfig()
        self._restore_target: tuple[str, ResumeOptions] | None = None
        self._results: ResultGrid | None = None

    def fit(self) -> ResultGrid:
        """Run the trials and return their results, failed ones included. Ctrl-C returns those so far."""
        if ADDRESS_VARIABLE in os.environ and "LOCAL_RANK" in os.environ and not runtime.in_worker():
            raise TuneError(
                "A trial has started this script again as one of its ranks, as Lightning's strategy='ddp' does, so "
                "that rank would train another config. Wrap the trainable in "
                "tune.make_distributed(trainable, num_processes=N), or use strategy='ddp_spawn'."
            )
        self._tune_config.check()
        self._run_config.check()
        fit = Fit(
            self._trainable,
            self._space,
            self._tune_config,
            self._run_config,
            self._restore_target,
            create_observers,
        )
        try:
            fit.run()
        finally:
            if fit.state:
                self._results = ResultGrid(fit.state)
        return self.get_results()

    def get_results(self) -> ResultGrid:
        """Return the results of the last `fit()`, or those that a restored experiment has so far."""
        if self._results is not None:
            return self._results
        if not self._restore_target:
            raise RuntimeError("This Tuner has no results yet. Call fit(), or use Tuner.restore().")
        directory, codec = self._restore_target[0], None
        if not directories.is_owned_by_other_user(directory):
            codec = ConfigCodec(self._space)
            codec.format1_python_version = get_format1_python_version(JournalReader(directory))
        return ResultGrid(read_experiment(directory, codec))

    def reevaluate_best_configs(
        self, num_configs: int = 3, num_seeds: int = 5, *, seed_key: str | None = "seed"
    ) -> Reevaluation:
        """Train the best configs again to full length over fresh seeds, and rank them by their means.

        Each trial's random generators get a new seed, and so does the parameter `seed_key` if configs have it.
        The outcome is stored with the experiment, and a second call runs only the trials that are missing.
        """
        state = self.get_results().state
        tune_config, run_config = plan_reevaluation(
            state,
            self._tune_config,
            self._run_config,
            num_configs=num_configs,
            num_seeds=num_seeds,
            seed_key=seed_key,
        )
        with closing(directories.lock_for_resume(state.path)) as journal:
            if state.reevaluation_directory != run_config.name:
                journal.append_after_recovery([record := r.Reevaluated(time.time(), str(run_config.name))])
                state.apply_record(record)
            results = Tuner(
                self._trainable, self._space, tune_config=tune_config, run_config=run_config
            ).fit()
        reevaluation = summarize_reevaluation(state, results.state)
        if run_config.verbose != 0 and not runtime.in_worker():
            print(reevaluation)
        return reevaluation

    @staticmethod
    def can_restore(path: str | os.PathLike[str]) -> bool:
        """Return whether `path` is the directory of an experiment."""
        directory = fetch_directory(os.fspath(path), only=JOURNAL_FILE)
        return has_journal(directory) and os.path.getsize(f"{directory}/{JOURNAL_FILE}") > 0

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        *,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> Tuner:
        """Return a Tuner that continues the experiment in `path`. It unpickles the options that are not given.

        Args:
            path: The experiment's own directory.
            trainable: The trainable, which is not stored.
            resume_unfinished: Whether unfinished trials continue. Otherwise they are abandoned.
            resume_errored: Continues failed trials from their checkpoints.
            restart_errored: Runs failed trials again from the start.
            param_space: Replaces the stored search space.
            tune_config: Replaces the stored TuneConfig.
            run_config: Replaces the stored RunConfig.
        """
        directory = fetch_directory(os.fspath(path))
        if not cls.can_restore(directory):
            raise TuneError(
                f"{directory} holds no experiment. Give its own directory: storage_path and name, joined."
            )
        if resume_errored and restart_errored:
            raise ValueError("Set resume_errored (from the last checkpoint) or restart_errored, not both.")
        if (newest_run := directories.find_newest_run(directory)) != directory:
            warnings.warn(f"Restoring {directory}, but its name has a newer run: {newest_run}.", stacklevel=2)
        options = {"param_space": param_space, "tune_config": tune_config, "run_config": run_config}
        # Another user's experiment is restored for its results only: `fit` refuses it.
        if not directories.is_owned_by_other_user(directory):
            options = {name: read_option(directory, name) if v is None else v for name, v in options.items()}
        tuner = cls(trainable, **options)
        tuner._restore_target = (directory, ResumeOptions(resume_unfinished, resume_errored, restart_errored))
        return tuner
