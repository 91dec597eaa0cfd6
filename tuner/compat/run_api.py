"""`tune.run`: Ray's older way to start a search, with every option in one call."""

import contextlib
import copy
import dataclasses
import os
from typing import Any, cast

from tuner.core.config import OPTION_CLASSES, CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from tuner.errors import TuneError, format_suggestion
from tuner.results.analysis import ExperimentAnalysis
from tuner.storage.checkpoint import Checkpoint
from tuner.storage.reading import read_trial
from tuner.tuner import Tuner
from tuner.worker.trainable import bind_trainable, with_resources

_RESUME_MODES = {
    "AUTO": {},
    "AUTO+ERRORED": {"resume_errored": True},
    "AUTO+RESTART_ERRORED": {"restart_errored": True},
}
_OPTION_ALIASES = {
    "chdir_to_trial_dir": "chdir",
    "keep_checkpoints_num": "num_to_keep",
    "checkpoint_freq": "checkpoint_frequency",
}


def run(
    trainable: Any,
    name: str | None = None,
    *,
    config: Any = None,
    resources_per_trial: Any = None,
    raise_on_failed_trial: bool = True,
    restore: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ExperimentAnalysis:
    """Run a search. `options` are those of TuneConfig, RunConfig, FailureConfig and CheckpointConfig.

    `restore` is a checkpoint's directory, from which every new trial starts.
    """
    options = {
        _OPTION_ALIASES.get(option, option): value for option, value in options.items() if value is not None
    }
    if attribute := options.pop("checkpoint_score_attr", None):
        options["checkpoint_score_attribute"] = attribute.removeprefix("min-")
        options["checkpoint_score_order"] = "min" if attribute.startswith("min-") else "max"
    if isinstance(resume := options.get("resume"), str):
        if resume not in _RESUME_MODES:
            raise ValueError(f"resume must be True, False or one of {list(_RESUME_MODES)}, got {resume!r}.")
        options |= {"resume": True, **_RESUME_MODES[resume]}
    if isinstance(options.get("checkpoint_config"), dict):
        options.update(options.pop("checkpoint_config"))
    option_classes = {
        option: option_class
        for option_class in OPTION_CLASSES
        for option in option_class.__dataclass_fields__
    }
    class_options: dict[type, dict[str, Any]] = {option_class: {} for option_class in OPTION_CLASSES}
    for option, value in options.items():
        if option not in option_classes and option != "local_dir":
            raise TypeError(
                f"tune.run() has no option {option!r}.{format_suggestion(option, [*option_classes, 'config'])}"
            )
        class_options[option_classes.get(option, RunConfig)][option] = value
    for option, option_class in (("failure_config", FailureConfig), ("checkpoint_config", CheckpointConfig)):
        if class_options[option_class]:
            class_options[RunConfig][option] = dataclasses.replace(
                class_options[RunConfig].get(option) or option_class(), **class_options[option_class]
            )
    if resources_per_trial is not None:
        trainable = with_resources(trainable, resources_per_trial)
    if restore is not None:
        trainable = copy.copy(bind_trainable(trainable))
        trainable.initial_checkpoint = _find_checkpoint(os.path.abspath(os.path.expanduser(restore)))
    results = Tuner(
        trainable,
        param_space=config,
        tune_config=TuneConfig(**class_options[TuneConfig]),
        run_config=RunConfig(name, **class_options[RunConfig]),
    ).fit()
    failed_trials = [trial for trial in results.state.trials if trial.failure]
    if failed_trials and raise_on_failed_trial and results.state.end_reason != "interrupted":
        raise TuneError(
            f"{len(failed_trials)} of {len(results)} trials failed, the first being {failed_trials[0]}. "
            f"The results are in {results.experiment_path}; "
            "pass raise_on_failed_trial=False to have them returned."
        ) from results.errors[0]
    return ExperimentAnalysis(results)


def _find_checkpoint(path: str) -> Checkpoint:
    """Return the checkpoint in `path`, with its iteration if an experiment has recorded it."""
    if not os.path.isdir(path):
        raise ValueError(f"restore must be a checkpoint's directory, got {path!r}.")
    with contextlib.suppress(TuneError, OSError):
        if recorded := read_trial(os.path.dirname(path))[0].checkpoints.get(os.path.basename(path)):
            return cast(Checkpoint, recorded)
    return Checkpoint(path)
