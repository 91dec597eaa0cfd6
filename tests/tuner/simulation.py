"""Drives an Experiment with simulated tasks: no process, no file and no clock."""

from collections import deque

from tuner import RunConfig, Trial, TuneConfig
from tuner.controller.plan import Plan
from tuner.core import events as e
from tuner.core import records as r
from tuner.core.restore import ExperimentRestorer, JournalSummary
from tuner.core.rules import ResumeOptions
from tuner.core.state import ExperimentState
from tuner.storage.checkpoint import SavedCheckpoint
from tuner.worker.trainable import bind_trainable


class SimulatedTask:
    def __init__(self, trial):
        self.config = trial.config
        self.position = trial.checkpoint_position
        self.iteration = trial.checkpoint.iteration if trial.checkpoint else 0
        self.has_started = self.must_exit = self.is_killed = self.awaits_answer = self.must_save = False


class Simulation:
    """`measure(config, iteration)` returns a step's metrics. Each trial has `step_count` steps.

    With `delays_policy`, policy calls wait in `policy_calls` until `answer_policy_call`.
    """

    def __init__(
        self,
        space,
        tune=None,
        run=None,
        *,
        measure,
        step_count=3,
        checkpoint_interval=1,
        delays_policy=False,
        trainable=lambda config: None,
    ):
        self.space, self.tune, self.run = space, tune or TuneConfig(), run or RunConfig()
        self.measure, self.step_count, self.checkpoint_interval = measure, step_count, checkpoint_interval
        self.delays_policy, self.trainable = delays_policy, trainable
        self.now = 0.0
        self.executed_step_count = 0
        self.journal = [r.Created(0.0, r.FORMAT_VERSION, "simulated", "0123456789abcdef", "train", {})]
        self.start_fit()

    def start_fit(self, options=ResumeOptions(), **fit_fields):  # noqa: B008
        """Begin a fit. Running tasks are lost, as with a killed driver."""
        self.restore_fit(options, **fit_fields)
        self.send_event(e.RestoreFinished(self.now))

    def restore_fit(self, options=ResumeOptions(), **fit_fields):  # noqa: B008
        created = self.journal[0]
        trainable = bind_trainable(self.trainable)
        self.plan = plan = Plan(trainable, self.space, self.tune, self.run, seed=0, uid=created.uid)
        self.state = ExperimentState("/simulated", created, SavedCheckpoint)
        fit = r.FitStarted(
            self.now,
            num_samples=self.tune.num_samples,
            time_budget_s=plan.time_budget_s,
            stop_limits=plan.stop_limits,
            **fit_fields,
        )
        self.experiment, policy_setup = plan.create_experiment(self.state, fit)
        self.policy = policy_setup.policy
        self.tasks, self.policy_calls = {}, deque()
        restorer = ExperimentRestorer(
            self.experiment, self.policy, plan.codec, JournalSummary(self.journal), options
        )
        restorer.replay_journal(self.journal, plan.search.exclude_trial)
        self.execute_instructions(restorer.begin_fit(fit, lambda trial: ([], False)))

    def send_event(self, event):
        self.execute_instructions(self.experiment.handle_event(event))
        self.experiment.check_invariants()
        while self.policy_calls and not self.delays_policy:
            self.answer_policy_call()

    def answer_policy_call(self):
        self.send_event(e.PolicyReplied(self.now, self.policy_calls.popleft().execute(self.policy)))

    def execute_instructions(self, instructions):
        for instruction in instructions:
            match instruction:
                case e.LaunchTask(trial):
                    assert trial not in self.tasks
                    self.tasks[trial] = SimulatedTask(trial)
                case e.KillTask(trial):
                    self.tasks[trial].is_killed = True
                case e.AnswerReport(trial):
                    assert self.tasks[trial].awaits_answer
                    self.tasks[trial].awaits_answer = False
                    self.tasks[trial].must_exit = instruction.command is not None
                    self.tasks[trial].must_save = instruction.save_checkpoint
                case e.CallPolicy():
                    self.policy_calls.append(instruction)
                case _:
                    self.journal.append(instruction)

    def step_task(self, trial):
        """Make the trial's task send its next event."""
        task = self.tasks[trial]
        self.now += 1
        if task.is_killed or task.must_exit:
            return self.end_task(trial, e.TaskOutcome.KILLED if task.is_killed else e.TaskOutcome.EXITED)
        if not task.has_started:
            task.has_started = True
            return self.send_event(r.Started(self.now, trial.trial_id))
        if task.iteration >= self.step_count:
            return self.end_task(trial, e.TaskOutcome.COMPLETED)
        task.position += 1
        task.iteration += 1
        self.executed_step_count += 1
        try:
            metrics = self.measure(task.config, task.iteration)
        except ArithmeticError:
            return self.fail_task(trial)
        metrics = {**metrics, "training_iteration": task.iteration, "time_total_s": float(task.iteration)}
        if any(metrics.get(key, 0) >= limit for key, limit in self.plan.stop_limits.items()):
            metrics["done"] = True
        info = None
        if self.checkpoint_interval and task.iteration % self.checkpoint_interval == 0:
            info = r.CheckpointInfo(
                f"checkpoint_{trial.num_checkpoints:06d}", task.iteration, float(task.iteration)
            )
        record = r.Reported(
            self.now, trial.trial_id, trial.num_reports + 1, task.position, metrics, info, bool(info)
        )
        task.awaits_answer = True
        return self.send_event(e.ReportReceived(self.now, record, awaits_answer=True))

    def fail_task(self, trial):
        self.end_task(trial, e.TaskOutcome.FAILED, r.Failure("ArithmeticError", "simulated"))

    def end_task(self, trial, outcome, failure=None):
        del self.tasks[trial]
        self.send_event(e.TaskEnded(self.now, trial, outcome, failure))

    def get_runnable_trials(self, worker_count):
        """Return the trials whose tasks can send an event, on a machine with `worker_count` workers."""
        has_free_worker = sum(task.has_started for task in self.tasks.values()) < worker_count
        return [
            trial
            for trial, task in self.tasks.items()
            if task.is_killed or (not task.awaits_answer and (task.has_started or has_free_worker))
        ]

    def run_to_end(self, worker_count=2, max_event_count=100_000):
        """Step the tasks in turn until the fit has ended, and return the trials."""
        for event_index in range(max_event_count):
            if self.experiment.is_finished:
                return self.state.trials
            if self.policy_calls:
                self.answer_policy_call()
                continue
            trials = self.get_runnable_trials(worker_count)
            assert trials, "The fit hangs: no task can run, but it has not ended."
            self.step_task(trials[event_index % len(trials)])
        raise AssertionError(
            f"The fit never ends. Paused trials: {self.state.trials_by_status[Trial.PAUSED]}"
        )
