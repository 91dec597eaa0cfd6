"""A Trainable class, run as if it were a function that reports each step."""

import atexit
from collections.abc import Mapping

from tuner.core.resources import PlacementGroupFactory
from tuner.worker.session import Session, TrialExit
from tuner.worker.trainable import BoundTrainable, Trainable, load_instance, save_instance

# Under reuse_actors, the object of this process's last trial, by its fit's reuse token.
_reusable_instances: dict[str, Trainable] = {}


def run_class(trainable: BoundTrainable, session: Session) -> None:
    """Step a new or reused instance until the trial must exit."""
    instance = _reuse_instance(session) or _create_instance(trainable, session)
    token = session.setup.reuse_token
    try:
        _run_steps(instance, trainable, session)
    except TrialExit:
        if token and type(instance).reset_config is not Trainable.reset_config:
            _reusable_instances[token] = instance
            atexit.unregister(_discard_reusable_instances)
            atexit.register(_discard_reusable_instances)
    finally:
        if not _reusable_instances:
            instance.cleanup()


def _run_steps(instance: Trainable, trainable: BoundTrainable, session: Session) -> None:
    if checkpoint := session.get_checkpoint():
        instance.iteration = session.iteration
        load_instance(instance, checkpoint.path)
    if trainable.can_save:
        session.save_function = lambda directory: save_instance(instance, directory, session.elapsed_s)
    session.restart_step_timer()
    while True:
        result = instance.step()
        if not isinstance(result, Mapping):
            raise ValueError(f"{trainable.__name__}.step() must return a dict of metrics, got {result!r}.")
        instance.iteration = session.iteration + 1
        session.report(result, None)


def _create_instance(trainable: BoundTrainable, session: Session) -> Trainable:
    # In two steps, so that `setup` can use the trial's attributes, whatever a subclass's __init__ takes.
    instance: Trainable = trainable.code.__new__(trainable.code)
    instance._setup_parameters = trainable.parameters
    _set_trial_attributes(instance, session)
    type(instance).__init__(instance, session.assignment.config)
    return instance


def _reuse_instance(session: Session) -> Trainable | None:
    if instance := _reusable_instances.pop(session.setup.reuse_token or "", None):
        _set_trial_attributes(instance, session)
        if instance.reset_config(session.assignment.config):
            return instance
        instance.cleanup()
    _discard_reusable_instances()
    return None


def _discard_reusable_instances() -> None:
    while _reusable_instances:
        _reusable_instances.popitem()[1].cleanup()


def _set_trial_attributes(instance: Trainable, session: Session) -> None:
    assignment = session.assignment
    instance.config = assignment.config
    instance.iteration = 0
    instance.trial_id = assignment.trial_id
    instance.trial_name = assignment.name
    instance.logdir = assignment.directory
    instance.trial_resources = PlacementGroupFactory(assignment.bundles)
