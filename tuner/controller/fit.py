"""One call of `Tuner.fit`: create or resume the experiment, run its trials, and close it."""

import os
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import runtime
import searchers
from tuner.controller import resuming
from tuner.controller.fit_runner import run_trials
from tuner.controller.inputs import get_input_name, is_change_allowed
from tuner.controller.nesting import get_fit_context
from tuner.controller.observers import FitObserver, ObserverFactory
from tuner.controller.plan import Plan
from tuner.core import records as r
from tuner.core.config import RunConfig, TuneConfig
from tuner.core.configs import describe_config
from tuner.core.metrics import to_plain_data
from tuner.core.naming import to_directory_name
from tuner.core.restore import JournalSummary
from tuner.core.rules import ResumeOptions
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.results.gc_pause import pause_gc
from tuner.storage import directories
from tuner.storage.checkpoint import SavedCheckpoint
from tuner.storage.checkpoint_store import delete_orphaned_checkpoints
from tuner.storage.config_codec import ConfigCodec
from tuner.storage.journal import JournalWriter, has_journal
from tuner.storage.options import pack_options, write_options
from tuner.storage.provenance import get_git_commit, get_package_versions
from tuner.worker.trainable import BoundTrainable

_FILE_CLOCK_TICK_S = 0.011


class Fit:
    """Runs one fit. `restore_target` is the directory and options that `Tuner.restore` was given."""

    def __init__(
        self,
        trainable: BoundTrainable,
        space: Any,
        tune_config: TuneConfig,
        run_config: RunConfig,
        restore_target: tuple[str, ResumeOptions] | None,
        create_observers: ObserverFactory,
    ) -> None:
        self._create_observers = create_observers
        self._trainable, self._space = trainable, space
        self._tune_config, self._run_config = tune_config, run_config
        self._start_time = time.time()
        self._context = get_fit_context(
            lambda: f"{trainable.__name__}{searchers.describe(space)}", run_config.name
        )
        root = directories.get_storage_root(run_config.storage_path)
        name = run_config.name or to_directory_name(trainable.__name__, 100)
        self._requested_path = os.path.normpath(f"{root}/{name}")
        self._codec = ConfigCodec(space)
        self._inputs = resuming.collect_inputs(
            trainable, space, tune_config, self._codec, self._context.launch_directory
        )
        self._stored_path, self._resume_options = restore_target or self._find_stored_experiment()
        self._stored = resuming.StoredExperiment(self._stored_path or self._requested_path)
        self.state: ExperimentState | None = None  # Set once it exists, even if `run` then raises.

    def run(self) -> ExperimentState:
        """Run the trials, and return the experiment's final state."""
        with ExitStack() as stack:
            journal, summary = None, JournalSummary()
            stored = self._stored
            if self._stored_path:
                runtime.files.pull(self._stored_path)
            if self._stored_path and has_journal(self._stored_path):
                journal = stack.enter_context(closing(directories.lock_for_resume(self._stored_path)))
                with pause_gc():
                    summary = JournalSummary(stored.scan_records(journal.recover()))
            # Packed before the plan is made, which starts the searcher and the scheduler.
            packed_options = pack_options(
                param_space=self._space, tune_config=self._tune_config, run_config=self._run_config
            )
            plan, created = self._plan_resume(stored, stored.created) if stored.created else self._plan_new()
            fit_started = self._create_fit_record(plan, stored)
            launcher = plan.create_launcher(created.name, self._context.launch_directory)
            if not stored.created:
                launcher.pin_function()  # First, so that a trainable that cannot be pickled leaves no directory.
            journal = journal or stack.enter_context(closing(self._create_experiment(created)))
            stack.callback(runtime.files.push, journal.directory)
            write_options(journal.directory, packed_options)
            if not stored.created:
                journal.append([created])
            state = ExperimentState(journal.directory, created, SavedCheckpoint)
            stack.callback(self._clean_up, state, journal, stored)
            create_observers = partial(self._start_observing, plan)
            run_trials(
                plan, launcher, journal, state, summary, fit_started, self._resume_options, create_observers
            )
        stored.warn_if_scores_are_stale(state)
        if plan.failure_config.fail_fast == "raise":
            for trial in state.trials_by_status[Trial.ERROR].values():
                if trial.exception:
                    raise trial.exception
        return state

    def _start_observing(
        self, plan: Plan, state: ExperimentState, run_config: RunConfig, budget_used_s: float
    ) -> Sequence[FitObserver]:
        """Create the observers, once the replay has restored `state`."""
        self.state = state
        self._stored.announce_resume(state, plan, self._inputs.code, run_config)
        return self._create_observers(state, run_config, budget_used_s)

    def _clean_up(
        self, state: ExperimentState, journal: JournalWriter, stored: resuming.StoredExperiment
    ) -> None:
        if self.state is None or not state.end_reason or journal.has_failed:
            return  # `state` may differ from the journal, and trials may still be writing.
        for trial in state.trials if stored.was_killed else stored.list_started_trials(state):
            # Only a trial whose process or fit was killed can have orphans.
            if stored.was_killed or trial.num_starts > 1 or trial.stop_reason != "completed":
                delete_orphaned_checkpoints(trial)
        if self._inputs.file_paths or self._inputs.directory_scans:
            # An input file that the caller edits next must be newer than the fit.
            time.sleep(_FILE_CLOCK_TICK_S)

    def _find_stored_experiment(self) -> tuple[str | None, ResumeOptions]:
        run_config, context = self._run_config, self._context
        if run_config.resume:
            options = ResumeOptions(True, run_config.resume_errored, run_config.restart_errored)
            return directories.find_newest_run(self._requested_path), options
        if context.is_retry and context.origin:
            for directory in directories.find_earlier_attempts(self._requested_path, context.origin):
                stored = resuming.StoredExperiment(directory)
                stored.read_journal()
                changed_keys = stored.find_changed_inputs(self._inputs)
                if all(is_change_allowed(key, run_config.allow_changed_inputs) for key in changed_keys):
                    # One of its failed trials may be what failed the task's earlier attempt.
                    return directory, ResumeOptions(errored=True)
                names = ", ".join(dict.fromkeys(map(get_input_name, changed_keys)))
                warnings.warn(
                    f"This retried task starts its fit afresh, because {directory} had other inputs: {names}.",
                    stacklevel=4,
                )
        return None, ResumeOptions()

    def _create_plan(self, seed: int | None, uid: str) -> Plan:
        plan = Plan(self._trainable, self._space, self._tune_config, self._run_config, seed=seed, uid=uid)
        plan.codec = self._codec
        return plan

    def _plan_new(self) -> tuple[Plan, r.Created]:
        uid, origin = os.urandom(8).hex(), self._context.origin
        seed = self._context.seed if self._tune_config.seed is None else self._tune_config.seed
        plan = self._create_plan(seed, uid)
        dated_path = directories.format_dated_path(self._requested_path, origin or uid, self._start_time)
        name = self._run_config.name or os.path.basename(dated_path)
        trainable_name, description = self._trainable.__name__, plan.search.description
        return plan, r.Created(
            self._start_time, r.FORMAT_VERSION, name, uid, trainable_name, description, seed, origin
        )

    def _plan_resume(self, stored: resuming.StoredExperiment, created: r.Created) -> tuple[Plan, r.Created]:
        plan = self._create_plan(created.seed, created.uid)
        stored.configure_codec(plan.codec, self._run_config.allow_changed_inputs)
        stored.check_compatible(plan, self._trainable, self._inputs, self._tune_config.seed, self._run_config)
        return plan, created

    def _create_experiment(self, created: r.Created) -> JournalWriter:
        if self._run_config.resume:
            return directories.create_resumable_experiment(self._requested_path)
        is_named = self._run_config.name is not None
        journal = directories.create_experiment(
            self._requested_path, exact=is_named, token=created.origin or created.uid, now=self._start_time
        )
        if is_named and journal.directory != self._requested_path and not runtime.in_worker():
            warnings.warn(
                f"{self._requested_path} holds an earlier run, so this one is stored in {journal.directory}, "
                "and the name now stands for it. To continue a run instead, use RunConfig(resume=True).",
                stacklevel=4,
            )
        return journal

    def _create_fit_record(self, plan: Plan, stored: resuming.StoredExperiment) -> r.FitStarted:
        tune_config, run_config, inputs = self._tune_config, self._run_config, self._inputs
        space_digest = resuming.compute_space_digest(plan, self._space, tune_config, run_config)
        adopted_count, excluded_ids = (
            stored.classify_trials(plan, space_digest) if stored.created else (0, [])
        )
        return r.FitStarted(
            time.time(),
            host=os.uname().nodename,
            pid=os.getpid(),
            num_samples=tune_config.num_samples,
            metric=plan.metric,
            mode=plan.mode,
            objectives=list(plan.search.objectives),
            tags=describe_config(run_config.tags or {}),
            parent=self._context.parent,
            priority=to_plain_data(tune_config.priority),
            time_budget_s=plan.time_budget_s,
            launch_dir=self._context.launch_directory,
            versions=get_package_versions(),
            git_commit=get_git_commit(self._context.launch_directory),
            output_files=run_config.get_output_files(),
            format=r.FORMAT_VERSION,
            space=plan.search.description,
            space_digest=space_digest,
            resume=bool(run_config.resume),
            inputs=stored.get_recorded_inputs(inputs),
            code=inputs.code,
            code_version=stored.get_code_version(inputs.code),
            adopted_count=adopted_count,
            excluded=excluded_ids,
        )
