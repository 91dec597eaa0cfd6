"""Runs one trial in the calling process."""

import dataclasses
import os
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from tuner.controller.plan import Plan
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.config import RunConfig, TuneConfig
from tuner.core.restore import ExperimentRestorer, JournalSummary
from tuner.core.rules import ResumeOptions
from tuner.core.state import ExperimentState
from tuner.results.result import Result
from tuner.storage import directories
from tuner.storage.checkpoint import Checkpoint, SavedCheckpoint
from tuner.worker.messages import ReportAnswer, decode_message, encode_answer
from tuner.worker.trainable import bind_trainable
from tuner.worker.trial_task import run_trial


class _DirectChannel:
    """Replaces the runtime between the trial and its experiment."""

    def __init__(self, restorer: ExperimentRestorer) -> None:
        self._restorer = restorer

    def send(self, message: Any, /) -> None:
        if isinstance(message := decode_message(message), r.Reported):
            message.time = time.time()
            self._restorer.send_event(e.ReportReceived(message.time, message))

    def ask(self, message: Any, /) -> bytes:
        self.send(message)
        return encode_answer(ReportAnswer())


def debug(
    trainable: Any,
    config: Any = None,
    *,
    stop: Mapping[str, float] | None = None,
    checkpoint: Checkpoint | None = None,
    seed: int | None = None,
    chdir: bool = True,
) -> Result:
    """Run one trial in this process, so that `breakpoint()` works and an exception reaches the caller.

    `config` may be a search space, whose first config is used. `seed` is the trial's own, as returned by
    `get_context().get_trial_seed()`.
    """
    if stop is not None and not isinstance(stop, Mapping):
        raise TypeError(f'debug(stop=...) takes a dict such as {{"training_iteration": 3}}, got {stop!r}.')
    bound_trainable, uid, now = bind_trainable(trainable), os.urandom(8).hex(), time.time()
    bound_trainable.check_signature()
    tune_config, run_config = TuneConfig(max_concurrent_trials=1), RunConfig(stop=stop, chdir=chdir)
    plan = Plan(bound_trainable, config, tune_config, run_config, seed=seed, uid=uid)
    path = f"{directories.get_storage_root()}/debug"
    with closing(directories.create_experiment(path, exact=False, token=uid, now=now)) as journal:
        name = os.path.basename(journal.directory)
        created = r.Created(
            now, r.FORMAT_VERSION, name, uid, bound_trainable.__name__, plan.search.description
        )
        state = ExperimentState(journal.directory, created, SavedCheckpoint)
        fit = r.FitStarted(now, os.uname().nodename, os.getpid(), format=r.FORMAT_VERSION)
        experiment, policy_setup = plan.create_experiment(state, fit)
        experiment.rules = dataclasses.replace(experiment.rules, max_trial_count=1)
        restorer = ExperimentRestorer(
            experiment, policy_setup.policy, plan.codec, JournalSummary(), ResumeOptions()
        )
        instructions = restorer.begin_fit(fit, lambda trial: ([], False))
        restorer.send_event(e.RestoreFinished(now))
        [trial] = state.trials
        launcher = plan.create_launcher(name, os.getcwd())
        assignment = launcher.create_assignment(trial)
        assignment.seed, assignment.checkpoint = seed, checkpoint.path if checkpoint else None
        restorer.send_event(r.Started(now, trial.trial_id))
        outcome = e.TaskOutcome.COMPLETED
        try:
            channel = _DirectChannel(restorer)
            channel.send(run_trial(bound_trainable, launcher.setup, assignment, channel).unsent_report)
        except BaseException:
            restorer.send_event(e.HaltRequested(time.time(), "aborted"))
            outcome = e.TaskOutcome.KILLED
            raise
        finally:
            restorer.send_event(e.TaskEnded(time.time(), trial, outcome))
            journal.append(
                [created, *(record for record in instructions if isinstance(record, r.BaseRecord))]
            )
    return Result(trial)
