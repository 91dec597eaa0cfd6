"""The options of a fit. They are validated on construction and again in `fit()`, since they are mutable."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, Literal, Self

import runtime
from tuner.core.callback import Callback, ProgressReporter
from tuner.core.schedulers.base import TrialScheduler
from tuner.core.scores import SCOPES
from tuner.core.trial import Trial
from tuner.errors import format_suggestion

Duration = float | timedelta | str
# The files that the tuner writes in each trial's directory.
_TRIAL_FILES = frozenset({"result.json", "progress.csv", "params.json", "params.pkl"})


class _Options:
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if "local_dir" in options:
            raise DeprecationWarning("local_dir= was removed, as in Ray. Use RunConfig(storage_path=...).")
        for name in options:
            if name not in cls.__dataclass_fields__:
                raise TypeError(cls._describe_unknown_option(name))
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(self._describe_unknown_option(name))
        self.__dict__[name] = value

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise ValueError or TypeError for an invalid option."""
        raise NotImplementedError

    @classmethod
    def _describe_unknown_option(cls, name: str) -> str:
        owners = [other for other in OPTION_CLASSES if name in other.__dataclass_fields__]
        hint = (
            f" It belongs to {owners[0].__name__}."
            if owners
            else format_suggestion(name, cls.__dataclass_fields__)
        )
        return f"{cls.__name__} has no option {name!r}.{hint}"

    def _create_error(self, name: str, expected: str, error_type: type[Exception] = ValueError) -> Exception:
        return error_type(
            f"{type(self).__name__}({name}=...) must be {expected}, got {getattr(self, name)!r}."
        )

    def _check_int(self, name: str, minimum: int, optional: bool = True) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
            raise self._create_error(name, f"an integer, {minimum} or more")
        self.__dict__[name] = int(value)

    def _check_choice(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            raise self._create_error(
                name, " or ".join(repr(choice) for choice in choices if choice is not None)
            )

    def _check_type(self, name: str, expected_type: Any, expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not isinstance(value, expected_type):
            raise self._create_error(name, expected, TypeError)


@dataclass
class TuneConfig(_Options):
    """The objective, searcher, scheduler and budget of a search.

    Args:
        mode: Whether the "min" or the "max" of `metric` is best.
        metric: The reported value that ranks trials. A nested one is named "a/b".
        search_alg: A searcher or a policy. The default is grid and random search.
        scheduler: A trial scheduler. By default every trial runs to its end.
        num_samples: The number of samples of the space, each of which covers every grid point. -1 means no limit.
        max_concurrent_trials: The maximum number of running trials. Paused trials do not count.
        time_budget_s: Ends the fit, counting earlier fits of the experiment. Running trials are terminated and keep
            their results. Seconds, a timedelta or text such as "2h". Suspended time does not count.
        reuse_actors: Runs many trials in each process. This is faster for tiny trials, but they share global state.
        trial_name_creator: Returns a trial's name.
        trial_dirname_creator: Returns the name of a trial's directory, which is sanitized and made unique.
        seed: Seeds the search, and the random generators of each trial.
        priority: Higher runs first. The default is that of the calling task.
        trial_timeout_s: Kills a trial, even in C code, without a retry. It is TERMINATED if it has reported, and
            otherwise an ERROR.
        constraint: A function of the config. Configs for which it is false do not run.
        scope: The reports that score a trial: "last", "all" (its best), "avg", "last-5-avg" or "last-10-avg".
    """

    mode: str | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: TrialScheduler | str | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: Duration | None = None
    reuse_actors: bool = False
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None
    seed: int | None = None
    priority: int | None = None
    trial_timeout_s: Duration | None = None
    constraint: Callable[[dict[str, Any]], bool] | None = None
    scope: str = "last"

    def check(self) -> None:
        if isinstance(self.metric, list) or isinstance(self.mode, list):
            raise ValueError(
                "Give several objectives to the searcher: OptunaSearch(metric=[...], mode=[...])."
            )
        self._check_choice("mode", "min", "max", None)
        self._check_choice("scope", *SCOPES)
        self._check_type("metric", str, "the name of a reported value")
        self._check_type("scheduler", TrialScheduler | str, "a scheduler object, such as ASHAScheduler()")
        self._check_int("num_samples", -1, optional=False)
        self._check_int("max_concurrent_trials", 0)  # 0 means no limit, as in Ray.
        self._check_int("seed", 0)
        self._check_type("priority", numbers.Real, "a number")
        self._check_choice("reuse_actors", True, False, None)
        for name in ("trial_name_creator", "trial_dirname_creator", "constraint"):
            self._check_type(name, Callable, "a function")
        for name in ("time_budget_s", "trial_timeout_s"):
            if self.get_seconds(name) == 0:
                raise self._create_error(name, "longer than 0, or None for no limit")

    def get_seconds(self, name: str) -> float | None:
        """Return the duration option `name` in seconds, or None if it sets no limit."""
        value = getattr(self, name)
        seconds = None if value is None else runtime.parse_duration(value, name)
        return None if seconds == float("inf") else seconds


@dataclass
class CheckpointConfig(_Options):
    """Which checkpoints are saved and kept. A trial's latest is kept unless `num_trials_to_keep` drops it.

    Args:
        num_to_keep: The number of checkpoints that each trial keeps: the newest or, under scope="all", the best.
        checkpoint_score_attribute: Keeps the best checkpoints by this metric instead.
        checkpoint_score_order: "min" or "max". It defaults to the fit's mode for that metric, and otherwise to "max".
        checkpoint_frequency: The number of steps between the checkpoints of a class; 0 for none.
        checkpoint_at_end: Whether a class saves when it ends, which it does by default.
        num_trials_to_keep: Only this many finished trials, the best, keep checkpoints. Failed trials keep theirs.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = None
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None
    num_trials_to_keep: int | None = None

    def check(self) -> None:
        self._check_int("num_to_keep", 1)
        self._check_int("num_trials_to_keep", 1)
        self._check_int("checkpoint_frequency", 0)
        self._check_type("checkpoint_score_attribute", str, "the name of a reported value")
        self._check_choice("checkpoint_score_order", "min", "max", None)
        self._check_choice("checkpoint_at_end", True, False, None)


@dataclass
class FailureConfig(_Options):
    """How often a failed trial is retried, and whether a failure ends the fit.

    Args:
        max_failures: Retries for each trial, from its latest checkpoint. -1 means no limit.
        fail_fast: Whether the first failure ends the fit. With "raise", `fit()` also raises that error.
    """

    max_failures: int = 0
    fail_fast: bool | Literal["raise"] = False

    def check(self) -> None:
        self._check_int("max_failures", -1, optional=False)
        if isinstance(self.fail_fast, str):
            self.__dict__["fail_fast"] = self.fail_fast.lower()
        self._check_choice("fail_fast", True, False, "raise")
        if self.fail_fast and self.max_failures:
            raise ValueError("fail_fast ends the run at the first failure, so max_failures must be 0.")


@dataclass
class SyncConfig:
    """Accepted for compatibility. It has no effect, since trials write directly to `storage_path`."""

    sync_period: float = 300
    sync_timeout: float = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True


@dataclass
class RunConfig(_Options):
    """Where a run is stored, when its trials stop, and what it prints.

    Args:
        name: The experiment's directory below `storage_path`, which may contain slashes. The default is
            `<trainable>_<date>_<random>`. Without `resume`, a name that is in use gets a suffix and a warning.
        storage_path: A local or mounted directory. The default is NESTUNE_STORAGE, or `~/nestune_results`.
        storage_filesystem: Must be None.
        failure_config: Retries of failed trials.
        checkpoint_config: Which checkpoints are saved and kept.
        sync_config: Has no effect, since trials write directly to `storage_path`.
        verbose: 0 prints nothing, not even errors; 1 prints progress and a summary; 2 adds a line for each trial.
        stop: A dict of upper limits on reported values, a function of `(trial_id, result)`, or a `Stopper`.
        callbacks: Objects that receive the events of the fit.
        progress_reporter: Configures or replaces the progress view.
        log_to_file: One or two names for the files `stdout` and `stderr`, in which a trial's output is always kept.
        resume: Continues the experiment called `name`, if it exists.
        tags: Values that `tune.load` shows as columns.
        chdir: Whether a trial runs in its own directory.
        resume_errored: With `resume`, continues failed trials from their checkpoints.
        restart_errored: With `resume`, runs failed trials again from the start.
        allow_changed_inputs: The inputs whose changes a resume accepts, named as in its error.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: None = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    sync_config: SyncConfig | None = None
    verbose: int | None = 1
    stop: Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None = None
    callbacks: Sequence[Callback] | None = None
    progress_reporter: ProgressReporter | None = None
    log_to_file: bool | str | Sequence[str] = False
    resume: bool = False
    tags: Mapping[str, Any] | None = None
    chdir: bool = True
    resume_errored: bool = False
    restart_errored: bool = False
    allow_changed_inputs: Sequence[str] = ()

    def check(self) -> None:
        if self.storage_filesystem is not None:
            raise ValueError(
                "RunConfig(storage_filesystem=...) is not supported. "
                "Give storage_path a local or mounted directory."
            )
        self._check_type("sync_config", SyncConfig, "a SyncConfig")
        self._check_type("name", str, "a str")
        if self.name is not None and not _is_relative_subpath(self.name):
            raise ValueError(
                f"RunConfig(name={self.name!r}) must name a directory below storage_path, such as "
                "'paper/iris/fold0'. Use storage_path= to store the experiment elsewhere."
            )
        self._check_type("storage_path", str | os.PathLike, "a directory's path")
        self._check_type("failure_config", FailureConfig, "a FailureConfig")
        self._check_type("checkpoint_config", CheckpointConfig, "a CheckpointConfig")
        self._check_type("progress_reporter", ProgressReporter, "a CLIReporter or other ProgressReporter")
        self._check_type("tags", Mapping, "a dict")
        self._check_choice("verbose", 0, 1, 2, 3, None)
        for name in ("resume", "resume_errored", "restart_errored", "chdir"):
            self._check_choice(name, True, False)
        if self.resume_errored and self.restart_errored:
            raise ValueError("Set resume_errored (from the last checkpoint) or restart_errored, not both.")
        if (self.resume_errored or self.restart_errored) and not self.resume:
            raise ValueError("RunConfig's resume_errored and restart_errored require resume=True.")
        input_names = self.allow_changed_inputs
        if not isinstance(input_names, list | tuple) or not all(isinstance(n, str) for n in input_names):
            raise self._create_error("allow_changed_inputs", "a list of input names", TypeError)
        if self.resume and self.name is None:
            raise ValueError("RunConfig(resume=True) needs name=, to know which experiment to continue.")
        self._check_type("callbacks", list | tuple, "a list of Callback objects")
        if not all(isinstance(callback, Callback) for callback in self.callbacks or ()):
            raise self._create_error("callbacks", "a list of Callback objects", TypeError)
        self._check_stop()
        self.get_output_files()
        self.failure_config = self.failure_config or FailureConfig()
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()
        self.failure_config.check()
        self.checkpoint_config.check()

    def _check_stop(self) -> None:
        if isinstance(self.stop, Mapping):
            for key, limit in self.stop.items():
                if not isinstance(key, str) or not isinstance(limit, numbers.Real):
                    raise ValueError(
                        f"RunConfig(stop=...) maps names to numbers, but has {key!r}: {limit!r}. "
                        "Write a nested name as 'a/b'."
                    )
        elif self.stop is not None and (isinstance(self.stop, type) or not callable(self.stop)):
            raise self._create_error(
                "stop", "a dict, a function (trial_id, result) or a Stopper object", TypeError
            )

    def get_output_files(self) -> tuple[str, str]:
        """Return the names of the stdout and stderr files in each trial's directory."""
        files = self.log_to_file
        if files is None or isinstance(files, bool):
            return "stdout", "stderr"
        names = [files, files] if isinstance(files, str) else files
        if (
            not isinstance(names, list | tuple)
            or len(names) != 2
            or not all(map(_is_relative_subpath, names))
        ):
            raise self._create_error(
                "log_to_file", "True, or one or two file names inside the trial's directory"
            )
        if _TRIAL_FILES & set(map(os.path.normpath, names)):
            raise self._create_error("log_to_file", "a name that the tuner's own files don't have")
        return names[0], names[1]


def _is_relative_subpath(name: object) -> bool:
    if not isinstance(name, str) or name.startswith("/") or "\0" in name:
        return False
    parts = name.split("/")
    return ".." not in parts and not set(parts) <= {"", "."}


OPTION_CLASSES = (TuneConfig, RunConfig, CheckpointConfig, FailureConfig)
