"""The fit's event loop: sends the runtime's events to the experiment, and executes its instructions."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import runtime
from runtime.exceptions import (
    InfeasibleError,
    ObjectLostError,
    RayError,
    RaySystemError,
    RayTaskError,
    TaskCancelledError,
    TaskTimeoutError,
)
from searchers.policy import Action
from tuner.controller import signals
from tuner.controller.callbacks import CallbackRunner
from tuner.controller.concurrency_limit import ConcurrencyLimitUpdater
from tuner.controller.debug_log import format_log_entry
from tuner.controller.failures import (
    describe_failure,
    is_disk_full,
    is_external_failure,
    is_sigterm_error,
    write_error_files,
)
from tuner.controller.launcher import Launcher
from tuner.controller.observers import FitObserver
from tuner.controller.periodic_timer import PeriodicTimer
from tuner.controller.plan import PolicySetup
from tuner.controller.policy_thread import PolicyThread
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.events import TaskOutcome
from tuner.core.experiment import Experiment, get_earliest_time
from tuner.core.trial import Trial
from tuner.storage.files import make_directory
from tuner.storage.journal import JournalWriter
from tuner.storage.trial_log import RESULT_FILE, read_unrecorded_reports
from tuner.worker.messages import (
    Assignment,
    AssignmentRequest,
    KillRequest,
    ReportAnswer,
    TrialTaskResult,
    UsesReplica,
    decode_message,
    decode_task_result,
    encode_answer,
)

# A batch system signals processes one by one, so a trial may die of SIGTERM just before its fit receives it.
SIGTERM_DELAY_S = 2.0
ABORT_TIMEOUT_S = 30.0
_POLICY_REPLY_WAIT_S = 0.002  # A reply within this time shares the journal write of the event that caused it.
_STANDBY_INTERVAL_S = 0.025  # The longest that a slow callback delays the event loop.
_PROGRESS_TIMEOUT_S = 1.0  # A timed wait tells the runtime's deadlock detection that progress is possible.
_MIN_SUSPENSION_S = 0.5

type TaskRef = runtime.ObjectRef[bytes | TrialTaskResult]


class FitLoop:
    """Runs one fit on the calling thread, which also runs the user's callbacks.

    While that thread is in a slow callback, a standby thread runs the loop. Callbacks thus keep their
    thread-local state, such as an active MLflow run, and block no trial.
    """

    def __init__(
        self,
        experiment: Experiment,
        policy_setup: PolicySetup,
        journal: JournalWriter,
        launcher: Launcher,
        limit_updater: ConcurrencyLimitUpdater,
        callbacks: CallbackRunner | None,
    ) -> None:
        self.experiment = experiment
        self.observers: list[FitObserver] = []
        self.disk_failure: r.Failure | None = None  # The failure that showed a disk to be full.
        self.received_sigterm = False  # Possibly too late to change the fit's end reason.

        self._policy_setup = policy_setup
        self._policy_thread: PolicyThread | None = None
        self._journal = journal
        self._launcher = launcher
        self._limit_updater = limit_updater
        self._callbacks = callbacks
        self._logger = runtime.get_logger("fit")
        self._is_logging = self._logger.isEnabledFor(logging.DEBUG)

        self._records: list[r.Record] = []
        self._effects: deque[e.LaunchTask | e.KillTask | e.AnswerReport] = deque()
        self._trials_by_ref: dict[TaskRef, Trial] = {}
        self._refs_by_trial: dict[Trial, TaskRef] = {}
        self._questions: dict[Trial, runtime.Event] = {}  # Reports that wait for their answer.
        self._replicated_trials: set[Trial] = set()  # They write to a remote replica of their directory.
        self._delayed_ends: deque[e.TaskEnded] = deque()  # Possibly by SIGTERM. `time` is when each is due.
        self._suspended_s = _get_suspended_seconds()

        self._posted_functions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_reading_inbox = False
        self._loop_lock = threading.Lock()  # Held by the thread that runs the loop.
        self._is_in_callbacks = False
        self._standby_error: BaseException | None = None

    def run(self, instructions: Iterable[e.Instruction]) -> None:
        """Execute the restore's remaining `instructions`, and run the fit to its end."""
        with signals.intercept_signals(self.interrupt), self._start_threads():
            try:
                self._queue_instructions(instructions)
                self.send_event(e.RestoreFinished(time.time()))
                self._execute_instructions()
                self._run_callbacks()
                while not self._is_finished():
                    self._run_iteration()
                    self._run_callbacks()
            except Exception:
                self._abort_fit()
                raise
            except BaseException:
                # It may have been raised between any two lines, so write nothing. A restore treats it as a kill.
                with contextlib.suppress(Exception):
                    self._kill_all_tasks()
                raise

    def call_soon(self, function: Callable[[], None]) -> None:
        """Run `function` on the event loop, between events. Safe in any thread and in a signal handler."""
        self._posted_functions.put(function)
        if self._is_reading_inbox:
            self._launcher.inbox.wake()

    def interrupt(self, reason: str) -> None:
        """Halt the fit. Safe in any thread and in a signal handler."""
        self.received_sigterm |= reason == "sigterm"
        self.call_soon(lambda: self.send_event(e.HaltRequested(time.time(), reason)))

    def send_event(self, event: e.Event) -> None:
        """On the event loop: pass `event` to the experiment, and queue the resulting instructions."""
        if self._is_logging:
            self._logger.debug("event %s", format_log_entry(event))
        self._queue_instructions(self.experiment.handle_event(event))

    def call_between_policy_calls(self, function: Callable[[], e.Event]) -> None:
        """On the event loop: run `function` after the pending policy calls, and send the event that it returns."""
        assert self._policy_thread
        self._policy_thread.submit(function, self.send_event)

    def set_priority(self, priority: int) -> None:
        """On the event loop: change the priority of the fit's current and future tasks."""
        self.send_event(r.Prioritized(time.time(), priority))
        self._launcher.priority = priority
        for ref in self._trials_by_ref:
            runtime.set_priority(ref, priority)

    def explain_wait(self, trial: Trial) -> str:
        """On the event loop: return what an unfinished trial is waiting for."""
        if ref := self._refs_by_trial.get(trial):
            return runtime.explain(ref)
        if trial.status != Trial.PENDING:
            return ""
        limit = self.experiment.max_concurrent
        if limit and len(self.experiment.launched_trials) >= limit:
            return f"It waits for a running trial to end: the fit runs at most {limit} at once."
        return "It waits behind an earlier trial, which waits for resources."

    # Waiting

    def _is_finished(self) -> bool:
        is_saving = self._is_policy_busy() and self.experiment.is_policy_enabled
        return self.experiment.is_finished and not is_saving

    def _is_policy_busy(self) -> bool:
        return bool(self._policy_thread and self._policy_thread.pending_count)

    def _run_iteration(self, max_timeout: float | None = None) -> None:
        """Wait for one event or posted function, and handle it."""
        timeout = self._get_timeout(max_timeout)
        task_event = self._wait_for_task_event(timeout) if self._trials_by_ref else None
        self._record_suspension()
        was_policy_busy = self._is_policy_busy()
        has_posts = self._run_posted_functions(0 if self._trials_by_ref else timeout)
        if task_event:
            self._handle_task_event(task_event)
        elif not has_posts:
            self._record_suspension()
            self.send_event(e.TimerExpired(time.time()))
        ends = self._delayed_ends
        while ends and (ends[0].time <= time.time() or self.experiment.halt_reason):
            self._end_task(ends.popleft())
        if self._policy_thread and not was_policy_busy:
            self._wait_for_quick_replies()
        # Unless a trial or a callback waits for them, events that arrive together share one journal write.
        if self._questions or self._callbacks or not self._launcher.inbox.pending:
            self._execute_instructions()

    def _get_timeout(self, max_timeout: float | None) -> float | None:
        """Return None whenever possible, since the runtime never reports a timed wait as a deadlock."""
        timeout = max_timeout
        deadline = self.experiment.next_deadline
        if self._delayed_ends:
            deadline = get_earliest_time(deadline, self._delayed_ends[0].time)
        if deadline is not None:
            timeout = get_earliest_time(timeout, max(deadline - time.time(), 0.0))
        if self._policy_setup.stops_in_time or self._is_policy_busy():
            timeout = get_earliest_time(timeout, _PROGRESS_TIMEOUT_S)
        return timeout

    def _wait_for_task_event(self, timeout: float | None) -> runtime.Event | None:
        self._is_reading_inbox = True
        try:
            return self._launcher.inbox.get(timeout) if self._posted_functions.empty() else None
        finally:
            self._is_reading_inbox = False

    def _run_posted_functions(self, timeout: float | None) -> bool:
        """Run the posted functions, waiting up to `timeout` for the first. Return whether there were any."""
        if timeout == 0 and self._posted_functions.empty():
            return False
        try:
            function = self._posted_functions.get(timeout=timeout)
        except queue.Empty:
            return False
        function()
        for _ in range(self._posted_functions.qsize()):
            self._posted_functions.get()()
        return True

    def _wait_for_quick_replies(self) -> None:
        deadline = time.monotonic() + _POLICY_REPLY_WAIT_S
        while self._is_policy_busy() and not self._effects and (timeout := deadline - time.monotonic()) > 0:
            self._run_posted_functions(timeout)

    def _record_suspension(self) -> None:
        previous_s, self._suspended_s = self._suspended_s, _get_suspended_seconds()
        if self._suspended_s - previous_s >= _MIN_SUSPENSION_S:
            self.send_event(r.Suspended(time.time(), self._suspended_s - previous_s))

    # Threads

    @contextlib.contextmanager
    def _start_threads(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._policy_setup.is_instant:
                poll_function = self._poll_stopper if self._policy_setup.should_stop_all else None
                self._policy_thread = PolicyThread(self.call_soon, poll_function)
                stack.callback(self._policy_thread.close)
            if self._callbacks:
                self._loop_lock.acquire()
                stack.callback(
                    PeriodicTimer("standby", self._run_standby, _STANDBY_INTERVAL_S).stop, wait=False
                )
            yield

    def _poll_stopper(self) -> None:
        should_stop_all = self._policy_setup.should_stop_all
        if should_stop_all and not self.experiment.halt_reason and should_stop_all():
            self.interrupt("stop_all")

    def _run_callbacks(self) -> None:
        while (callbacks := self._callbacks) and callbacks.has_pending_jobs:
            self._is_in_callbacks = True
            self._loop_lock.release()
            try:
                callbacks.run_pending_jobs()
            finally:
                self._is_in_callbacks = False
                if not self._loop_lock.acquire(blocking=False):
                    self.call_soon(lambda: None)
                    self._loop_lock.acquire()
            if error := self._standby_error:
                raise error
            self._send_added_metrics(callbacks)

    def _run_standby(self) -> None:
        """Run the event loop for as long as the calling thread of `fit()` is in callbacks."""
        if self._standby_error or not self._loop_lock.acquire(blocking=False):
            return
        try:
            while self._is_in_callbacks and self._callbacks and not self._is_finished():
                self._send_added_metrics(self._callbacks)
                self._run_iteration(_PROGRESS_TIMEOUT_S)
        except BaseException as error:
            self._standby_error = error
        finally:
            self._loop_lock.release()

    def _send_added_metrics(self, callbacks: CallbackRunner) -> None:
        if callbacks.added_records:
            while callbacks.added_records:
                self.send_event(callbacks.added_records.popleft())
            self._execute_instructions()

    # Instructions

    def _queue_instructions(self, instructions: Iterable[e.Instruction]) -> None:
        """Call the policy now, and keep the other instructions for `_execute_instructions`."""
        remaining = deque(instructions)
        while remaining:
            instruction = remaining.popleft()
            if self._is_logging:
                self._logger.debug("decision %s", format_log_entry(instruction))
            if isinstance(instruction, r.BaseRecord):
                self._records.append(instruction)
            elif not isinstance(instruction, e.CallPolicy):
                self._effects.append(instruction)
            elif self._policy_thread:
                self._policy_thread.submit(
                    partial(instruction.execute, self._policy_setup.policy), self._send_reply
                )
            else:
                try:
                    reply = e.PolicyReplied(instruction.time, instruction.execute(self._policy_setup.policy))
                    if self._is_logging:
                        self._logger.debug("event %s", format_log_entry(reply))
                    remaining += self.experiment.handle_event(reply)
                except Exception:
                    # The state has these records already, so the journal must get them too.
                    self._records += [record for record in remaining if isinstance(record, r.BaseRecord)]
                    self._effects += [effect for effect in remaining if isinstance(effect, e.LaunchTask)]
                    raise

    def _send_reply(self, actions: Sequence[Action]) -> None:
        self.send_event(e.PolicyReplied(time.time(), actions))

    def _execute_instructions(self) -> None:
        """Write the journal first, so that a restore knows of every side effect."""
        records, self._records = self._records, []
        if self._is_continuing_report(records):
            self._execute_effect(self._effects.popleft())  # The trial runs while the journal is written.
        if records:
            self._journal.append(records)
            if self._callbacks:
                self._callbacks.enqueue_records(records)
        while self._effects:
            self._execute_effect(self._effects.popleft())
        for observer in self.observers if records else ():
            observer.handle_records(records)
        for record in records:
            if type(record) is r.Deleted:
                path = f"{self.experiment.state.trials_by_id[record.trial].path}/{record.directory}"
                self._run_after_callbacks(partial(runtime.files.remove, path))
            elif type(record) is r.Ended and record.reason not in ("completed", "excluded"):
                with contextlib.suppress(OSError):  # The trial may never have started.
                    make_directory(self.experiment.state.trials_by_id[record.trial].path)
        if self._trials_by_ref and (limits := self._limit_updater.poll_limits()):
            self.send_event(limits)
            self._execute_instructions()

    def _is_continuing_report(self, records: Sequence[r.Record]) -> bool:
        """Return whether the next effect only lets a trial continue after a report, which its own log has."""
        if self._callbacks or len(records) != 1 or type(records[0]) is not r.Reported or not self._effects:
            return False
        return type(effect := self._effects[0]) is e.AnswerReport and not effect.command

    def _execute_effect(self, effect: e.LaunchTask | e.KillTask | e.AnswerReport) -> None:
        trial = effect.trial
        if isinstance(effect, e.LaunchTask):
            ref = self._refs_by_trial[trial] = self._launcher.launch_trial(trial)
            self._trials_by_ref[ref] = trial
        elif isinstance(effect, e.KillTask):
            self._kill_task(trial)
        elif question := self._questions.pop(trial, None):
            answer = ReportAnswer(effect.command, effect.save_checkpoint)
            if self._callbacks and self._launcher.setup.awaits_callbacks:
                self._callbacks.enqueue_function(
                    partial(_answer_after_callbacks, question, trial, answer, self._callbacks)
                )
            else:
                question.answer(encode_answer(answer))

    def _run_after_callbacks(self, function: Callable[[], None]) -> None:
        if self._callbacks:
            self._callbacks.enqueue_function(function)
        else:
            function()

    def _kill_task(self, trial: Trial) -> None:
        if ref := self._refs_by_trial.get(trial):
            runtime.cancel(ref, force=True)

    def _kill_all_tasks(self) -> None:
        for ref in reversed(self._trials_by_ref):  # The queued ones first, or they would start.
            runtime.cancel(ref, force=True)

    # Events of tasks

    def _handle_task_event(self, event: runtime.Event) -> None:
        trial, now = self._trials_by_ref[event.ref], time.time()
        try:
            value = decode_message(event.value)
        except ObjectLostError:  # A large report stays on its machine until it is read. Its log may have it.
            self._read_unsent_reports(trial)
            return
        if event.kind == "started":
            self.send_event(
                r.Started(
                    now,
                    trial.trial_id,
                    value.cpus,
                    value.gpus,
                    value.queued_s,
                    value.barrier_s,
                    value.gpu_concurrency,
                )
            )
        elif event.kind == "ended":
            self._handle_task_end(
                e.TaskEnded(now, trial, TaskOutcome.KILLED, None, value.peak_memory, value.peak_gpu_memory)
            )
        elif isinstance(value, r.Reported):
            if awaits_answer := event.kind == "question":
                self._questions[trial] = event
            value.time = now
            self.send_event(e.ReportReceived(now, value, awaits_answer))
        elif isinstance(value, r.Saved):
            value.time = now
            self.send_event(value)
        elif isinstance(value, AssignmentRequest):
            self._questions.pop(trial, None)
            self._read_unsent_reports(trial)
            self._execute_instructions()
            event.answer(self._reassign_trial(trial))
        elif isinstance(value, UsesReplica):
            self._replicated_trials.add(trial)
        elif isinstance(value, KillRequest):
            self._kill_task(trial)

    def _reassign_trial(self, trial: Trial) -> Assignment | str | None:
        """Return the answer to an `AssignmentRequest`."""
        if trial.command == r.Command.STOP and trial in self._replicated_trials:
            return (
                f"Trial {trial} was killed after it was told to stop, on a machine that does not share "
                f"{trial.path}, so the files that it wrote last may be missing there. Its reports and "
                "checkpoints are complete. Run it again, or use a storage_path that the machines share."
            )
        self._replicated_trials.discard(trial)
        return None if trial.command else self._launcher.create_assignment(trial)

    def _read_unsent_reports(self, trial: Trial) -> None:
        """Send the reports that a killed process wrote to its log, but did not send."""
        runtime.files.pull(trial.path, only=f"*{RESULT_FILE}")
        for record in read_unrecorded_reports(trial)[0]:
            record.time = time.time()
            self.send_event(e.ReportReceived(record.time, record))

    def _handle_task_end(self, end: e.TaskEnded) -> None:
        trial = end.trial
        ref = self._refs_by_trial.pop(trial)
        del self._trials_by_ref[ref]
        self._questions.pop(trial, None)
        is_replicated = trial in self._replicated_trials  # Then a crash may have lost its last files.
        self._replicated_trials.discard(trial)
        runtime.files.pull(trial.path)
        try:
            result = decode_task_result(runtime.get(ref))
        except RayError as error:
            self._classify_error(end, error.with_traceback(None))
            end.is_external_failure = is_external_failure(error) and not is_replicated
            self._read_unsent_reports(trial)
            if is_sigterm_error(error) and not self.experiment.halt_reason:
                end.time += SIGTERM_DELAY_S
                self._delayed_ends.append(end)
            else:
                self._end_task(end)
            return
        end.outcome = TaskOutcome.COMPLETED if result.is_completed else TaskOutcome.EXITED
        try:
            if record := result.unsent_report:
                record.time = end.time
                self.send_event(e.ReportReceived(end.time, record))
                if self._callbacks:
                    self._execute_instructions()  # So that `on_trial_result` receives a running trial.
        finally:  # An invalid report must not leave a finished trial to run again.
            self._end_task(end)

    def _classify_error(self, end: e.TaskEnded, error: RayError) -> None:
        """Set the outcome and failure of `end`, or raise `error` if it affects every trial."""
        trial = end.trial
        # An exception from the trainable is its own failure, even if it is one of the runtime's errors.
        runtime_error = None if isinstance(error, RayTaskError) else error
        if isinstance(runtime_error, RaySystemError) or (
            isinstance(runtime_error, InfeasibleError) and self._launcher.has_fixed_resources
        ):
            self.send_event(e.HaltRequested(end.time, "aborted"))
            self.send_event(end)
            raise error
        if isinstance(runtime_error, TaskCancelledError) and (trial.command or self.experiment.halt_reason):
            return
        trial.exception = error
        end.failure = describe_failure(error, trial, self._launcher.setup.launch_dir)
        if isinstance(runtime_error, TaskTimeoutError):
            end.outcome = TaskOutcome.TIMED_OUT
        elif is_disk_full(end.failure, self.experiment.state.path):
            end.outcome = TaskOutcome.DISK_FULL
            self.disk_failure = end.failure
        else:
            end.outcome = TaskOutcome.FAILED

    def _end_task(self, end: e.TaskEnded) -> None:
        trial, failure_count = end.trial, end.trial.num_failures
        end.time = time.time()
        self.send_event(end)
        if trial.num_failures > failure_count and end.failure and trial.exception:
            write_error_files(trial, end.failure, trial.exception)
        if trial.exception and trial.status != Trial.ERROR:
            trial.exception = None

    def _abort_fit(self) -> None:
        """Leave no task running and the journal complete, as far as the cause of the exception allows."""
        self.observers, self._callbacks = [], None
        if self._policy_thread:
            self._policy_thread.close()
        with contextlib.suppress(Exception):
            self._kill_all_tasks()
        with contextlib.suppress(Exception):
            self._effects.clear()
            self.send_event(e.HaltRequested(time.time(), "aborted"))
            self._effects.clear()
            deadline = time.monotonic() + ABORT_TIMEOUT_S
            while self._trials_by_ref and (timeout := deadline - time.monotonic()) > 0:
                self._run_iteration(timeout)
        with contextlib.suppress(Exception):
            for trial in list(self.experiment.launched_trials.values()):
                self._read_unsent_reports(trial)
                self.send_event(e.TaskEnded(time.time(), trial, TaskOutcome.KILLED))
            self._effects.clear()
            self._execute_instructions()


def _answer_after_callbacks(
    question: runtime.Event, trial: Trial, answer: ReportAnswer, callbacks: CallbackRunner
) -> None:
    answer.save_checkpoint |= callbacks.has_requested_checkpoint(trial.trial_id)
    question.answer(encode_answer(answer))


def _get_suspended_seconds() -> float:
    return time.monotonic() - runtime.get_active_time()
