"""Turns trials into tasks of the runtime."""

import json
import os
from functools import partial
from typing import Any

import runtime
from tuner.core.configs import describe_config, is_json
from tuner.core.naming import derive_seed
from tuner.core.resources import PlacementGroupFactory, to_placement_group
from tuner.core.trial import Trial
from tuner.worker.messages import Assignment, TrialSetup, TrialTaskResult, encode_assignment
from tuner.worker.trainable import BoundTrainable
from tuner.worker.trial_task import trial_task

_MIN_TIMEOUT_S = 0.01


class Launcher:
    """Submits the tasks of one fit. Their events arrive in `inbox`."""

    def __init__(
        self,
        trainable: BoundTrainable,
        setup: TrialSetup,
        *,
        seed: int | None,
        priority: int | None,
        timeout_s: float | None,
        output_files: tuple[str, str],
    ) -> None:
        self.trainable = trainable
        self.setup = setup
        self.seed = seed
        self.priority = priority
        self.inbox = runtime.Inbox()
        self._function: Any = None
        self._parameters: tuple[Any, ...] = ()  # An argument of each task, under `reuse_actors`.
        self._timeout_s = timeout_s
        self._output_files = output_files
        self._resources = trainable.resources or to_placement_group({})

    @property
    def has_fixed_resources(self) -> bool:
        """Whether every trial requests the same resources."""
        return isinstance(self._resources, PlacementGroupFactory)

    @property
    def has_child_bundles(self) -> bool:
        """Whether every trial reserves bundles for the tasks and actors that it starts."""
        return isinstance(self._resources, PlacementGroupFactory) and len(self._resources.bundles) > 1

    def pin_function(self) -> Any:
        """Return the remote function. The first call pickles the trainable, and starts the runtime."""
        if self._function is not None:
            return self._function
        parameters = self.trainable.parameters
        if parameters and self.setup.reuse_token:
            # A reused process unpickles its function once, so its trials would share mutable parameters.
            self._parameters, parameters = (runtime.put(parameters),), {}
        trainable = BoundTrainable(self.trainable.code, parameters, None)
        options = {
            "name": trainable.__name__,
            "inbox": self.inbox,
            "max_retries": 0,
            "max_calls": 0 if self.setup.reuse_token else 1,
        }
        if isinstance(self._resources, PlacementGroupFactory):
            options.update(self._resources.get_task_options())
        if "SLURM_NTASKS" in os.environ or runtime.get_runtime_context().on_cluster:
            # Otherwise Lightning treats each trial as the batch job, and requeues the job on a signal.
            options["runtime_env"] = {"env_vars": {"SLURM_JOB_NAME": "bash"}}
        # The trainable is part of the function, so the runtime preloads its imports and stores it once.
        task: Any = partial(trial_task, trainable, self.setup)
        task.__name__ = trainable.__name__  # For the runtime's error messages.
        self._function = runtime.remote(task).options(**options).pinned()
        return self._function

    def count_concurrent_trials(self) -> int | None:
        """Return how many trials fit in the total resources, or None if that depends on their configs."""
        if not isinstance(self._resources, PlacementGroupFactory):
            return None
        totals = runtime.cluster_resources()
        return self._resources.count_concurrent_trials(totals) if totals else 1  # A cluster may be empty.

    def launch_trial(self, trial: Trial) -> runtime.ObjectRef[bytes | TrialTaskResult]:
        """Submit a task for `trial`."""
        assignment = self.create_assignment(trial)
        stdout, stderr = self._output_files
        options: dict[str, Any] = {
            "name": trial.name,
            "output": (f"{assignment.directory}/{stdout}", f"{assignment.directory}/{stderr}"),
        }
        if not self.has_fixed_resources:
            options.update(PlacementGroupFactory(assignment.bundles).get_task_options())
        if self.priority is not None:
            options["priority"] = self.priority
        if self._timeout_s is not None:
            options["timeout"] = max(self._timeout_s - assignment.elapsed_s, _MIN_TIMEOUT_S)
        ref: runtime.ObjectRef[bytes | TrialTaskResult] = (
            self.pin_function().options(**options).remote(encode_assignment(assignment), *self._parameters)
        )
        return ref

    def create_assignment(self, trial: Trial) -> Assignment:
        """Return the assignment for the next start of `trial`."""
        resources = self._resources
        if not isinstance(resources, PlacementGroupFactory):
            resources = to_placement_group(resources(trial.config))
        is_config_json = is_json(trial.config)
        assignment = Assignment(
            trial.trial_id,
            trial.name,
            runtime.files.home(trial.path),
            trial.config,
            json.dumps(trial.config if is_config_json else describe_config(trial.config)),
            is_config_json,
            resources.bundles,
            None if self.seed is None else derive_seed(self.seed, trial.index),
            trial.num_starts > 0,
            trial.num_reports,
            trial.num_checkpoints,
        )
        if checkpoint := trial.checkpoint:
            assignment.checkpoint = runtime.files.home(checkpoint.path)
            assignment.position = trial.checkpoint_position
            assignment.iteration, assignment.elapsed_s = checkpoint.iteration, checkpoint.elapsed_s
            if assignment.seed is not None:
                assignment.resume_seed = derive_seed(assignment.seed, assignment.position)
        elif initial_checkpoint := self.trainable.initial_checkpoint:
            assignment.checkpoint = runtime.files.home(initial_checkpoint.path)
            assignment.iteration = getattr(initial_checkpoint, "iteration", 0)
        return assignment
