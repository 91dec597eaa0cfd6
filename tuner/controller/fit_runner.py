"""Runs the trials of one fit: restores the experiment, connects its observers, and starts the event loop."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from tuner.controller.callbacks import CallbackRunner
from tuner.controller.concurrency_limit import ConcurrencyLimitUpdater
from tuner.controller.fit_loop import FitLoop
from tuner.controller.launcher import Launcher
from tuner.controller.observers import ObserverFactory
from tuner.controller.pbt_log import PbtLogWriter
from tuner.controller.periodic_timer import PeriodicTimer
from tuner.controller.plan import Plan
from tuner.controller.searcher_saver import SearcherSaver, restore_searcher
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.restore import ExperimentRestorer, JournalSummary
from tuner.core.rules import ResumeOptions
from tuner.core.schedulers import PopulationBasedTraining
from tuner.core.state import ExperimentState
from tuner.errors import TuneError
from tuner.results.gc_pause import pause_gc
from tuner.storage import directories
from tuner.storage.journal import JournalWriter, reread_records
from tuner.storage.nested_fits import record_nested_fit
from tuner.storage.requests import Request, RequestInbox
from tuner.storage.trial_log import read_unrecorded_reports
from tuner.worker import session as sessions

TICK_INTERVAL_S = 0.5


def run_trials(
    plan: Plan,
    launcher: Launcher,
    journal: JournalWriter,
    state: ExperimentState,
    summary: JournalSummary,
    fit: r.FitStarted,
    resume_options: ResumeOptions,
    create_observers: ObserverFactory,
) -> None:
    """Replay the journal that `summary` describes into the empty `state`, then run `fit` to its end."""
    fit.scope, fit.stop_limits = plan.tune.scope, plan.stop_limits
    experiment, policy_setup = plan.create_experiment(state, fit)
    restorer = ExperimentRestorer(experiment, policy_setup.policy, plan.codec, summary, resume_options)
    if summary.created:
        restore_searcher(plan.search, state.path, summary.searcher_saved)
        with pause_gc():
            restorer.replay_journal(reread_records(state.path), plan.search.exclude_trial)
        directories.check_trial_directories(state)
    fit.total = plan.search.total
    instructions = restorer.begin_fit(fit, read_unrecorded_reports)

    if sessions.current_session and fit.parent:
        record_nested_fit(sessions.current_session.assignment.directory, state.path)
    callbacks = CallbackRunner(plan.run.callbacks, state) if plan.run.callbacks else None
    limit_updater = ConcurrencyLimitUpdater(launcher, plan.max_concurrent, plan.search.is_adaptive)
    loop = FitLoop(experiment, policy_setup, journal, launcher, limit_updater, callbacks)
    if callbacks:
        callbacks.set_up(plan.run.stop)
    with ExitStack() as stack:
        observers = list(create_observers(state, plan.run, summary.used_s))
        if plan.search.has_saved_state:
            observers.append(SearcherSaver(plan.search, loop, summary.searcher_saved))
        if isinstance(plan.scheduler, PopulationBasedTraining) and plan.scheduler.log_config:
            observers.append(PbtLogWriter(state))
        for observer in observers:
            stack.push(partial(_close_observer, observer.close))
        loop.observers = observers
        requests = RequestInbox(state.path)
        stack.callback(requests.close)

        def run_periodic_work() -> None:
            for request_id, request in requests.receive_requests():
                loop.call_soon(partial(_serve_request, loop, requests, request_id, request))
            for observer in observers:
                observer.tick()

        stack.callback(PeriodicTimer("fit", run_periodic_work, TICK_INTERVAL_S).stop)
        try:
            loop.run(instructions)
        finally:
            if callbacks:
                callbacks.close()
        if loop.disk_failure:
            raise TuneError(
                f"The fit stopped because a disk is full ({loop.disk_failure.summary:.300}). Its results in "
                f"{state.path} are intact. Free some space, then continue with RunConfig(resume=True) or "
                "Tuner.restore()."
            )
        directories.write_summary(state)
    if loop.received_sigterm:
        raise SystemExit(128 + signal.SIGTERM)


def _close_observer(close: Callable[[bool], None], exception_type: object, *_: object) -> None:
    close(exception_type is not None)


def _serve_request(loop: FitLoop, requests: RequestInbox, request_id: str, request: Request) -> None:
    """Execute a request of the command line, on the event loop."""
    trial, reply = loop.experiment.state.trials_by_id.get(request.trial or ""), ""
    if request.action == "priority":
        loop.set_priority(request.priority)
    elif request.action == "why" and trial:
        reply = loop.explain_wait(trial)
    elif request.action == "stop" and trial:
        loop.send_event(e.StopRequested(time.time(), trial, "requested"))
    elif request.action == "stop" and request.trial is None:
        loop.send_event(e.HaltRequested(time.time(), "requested"))
    requests.send_reply(request_id, reply)
