"""The interface of a search algorithm: Ray's `Searcher`, and the extension that the built-in ones implement."""

import contextlib
import glob
import os
from collections.abc import Callable, Sequence
from typing import Any, Final

from searchers.reusable import Reusable

type Config = dict[str, Any]
type Result = dict[str, Any]
type Constraint = Callable[[Config], object]
# The argument `metric` or `mode`: one name, or one for each objective.
type Names = str | Sequence[str] | None

FINISHED: Final = "FINISHED"
DEFAULT_METRIC: Final = "_metric"


class Searcher:
    """The base class of a search algorithm. Only `suggest` is required."""

    FINISHED: Final = FINISHED
    CKPT_FILE_TMPL = "searcher-state-{}.pkl"

    _metric: Any = None
    _mode: Any = None

    def __init__(self, metric: Names = None, mode: Names = None) -> None:
        if metric is not None and mode is not None:
            parse_objectives(metric, mode)
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        """The name of the tuned metric, or a list of names."""
        return self._metric

    @metric.setter
    def metric(self, metric: Names) -> None:
        self._metric = metric

    @property
    def mode(self) -> Any:
        """`"min"` or `"max"`, or a list with one of them for each metric."""
        return self._mode

    @mode.setter
    def mode(self, mode: Names) -> None:
        self._mode = mode

    def set_search_properties(self, metric: Names, mode: Names, config: Config, **spec: Any) -> bool:
        """Receive a fit's metric, mode and search space before it starts. `spec` has `num_samples` and `seed`."""
        return False

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return values to merge into the search space, None to be called again later, or `FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest(self, trial_id).")

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        """Receive one report of a trial."""

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        """Receive the end of a trial. `result` is its last report."""

    def add_evaluated_point(self, parameters: Config, value: float) -> None:
        """Receive the score of a config that this searcher did not suggest."""
        raise NotImplementedError(f"{type(self).__name__} does not define add_evaluated_point().")

    def save(self, checkpoint_path: str) -> None:
        """Write the searcher's state to the file `checkpoint_path`."""
        raise NotImplementedError(f"{type(self).__name__} does not define save().")

    def restore(self, checkpoint_path: str) -> None:
        """Load the state that `save` wrote."""
        raise NotImplementedError(f"{type(self).__name__} does not define restore().")

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """Atomically `save` to `searcher-state-<session_str>.pkl` in `checkpoint_dir`."""
        directory, name = os.path.split(os.path.join(checkpoint_dir, self.CKPT_FILE_TMPL.format(session_str)))
        temporary_path = os.path.join(directory, f".{os.urandom(8).hex()}-{name}")
        try:
            self.save(temporary_path)
            os.replace(temporary_path, os.path.join(directory, name))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary_path)

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        """`restore` from the file of `save_to_dir` whose `session_str` sorts last."""
        pattern = self.CKPT_FILE_TMPL.format("*")
        name = max(glob.glob(pattern, root_dir=checkpoint_dir), default=None)
        if name is None:
            raise RuntimeError(
                f"{checkpoint_dir} has no file {pattern}. Write one with save_to_dir(), or continue an "
                "experiment with Tuner.restore()."
            )
        self.restore(os.path.join(checkpoint_dir, name))


class BuiltInSearcher(Searcher, Reusable):
    """A searcher whose suggestions are complete configs, satisfy `spec["constraint"]` and can be replayed.

    `set_search_properties` resets its state, so one object can serve many fits.
    """

    # Whether suggestions depend on earlier results.
    is_adaptive = True
    uses_intermediate_results = False
    concurrency_limit: int | None = None
    # The maximum number of trials, reused ones included; None if it is unlimited or unknown.
    total: int | None = None

    def get_innermost(self) -> BuiltInSearcher:
        """Return the searcher inside all wrappers."""
        return self

    def get_description(self) -> dict[str, str]:
        """Return the settings that a restore compares, as text by key."""
        raise NotImplementedError

    def get_varied_keys(self) -> list[str]:
        """Return the flat keys of the searched parameters that are known so far."""
        raise NotImplementedError

    def get_varied_values(self, config: Config) -> dict[str, Any]:
        """Return the searched values of `config`, by flat key."""
        raise NotImplementedError

    def get_replay_data(self, trial_id: str) -> Any:
        """Return the JSON data that `replay` needs for the trial that was just suggested."""
        raise NotImplementedError

    def get_group(self, trial_id: str) -> int | None:
        """Return the number that the trial that was just suggested shares with its repeats."""
        return None

    def replay(self, trial_id: str, config: Config, replay_data: Any) -> None:
        """Update the state as if this trial had just been suggested."""
        raise NotImplementedError

    def contains_config(self, config: Config) -> bool:
        """Return whether `config` is in the search space and satisfies the constraint."""
        raise NotImplementedError

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        """Count a trial that was suggested for an earlier search space as one of this search."""
        raise NotImplementedError

    def skip_group(self, group: int) -> None:
        """Never assign the number `group`, which belongs to trials outside the search space."""

    def set_experiment_id(self, experiment_id: str) -> None:
        """Receive an id that is unique to the experiment and the same after a restore."""

    def on_pause(self, trial_id: str) -> None:
        """Receive a trial that was paused."""

    def on_unpause(self, trial_id: str) -> None:
        """Receive a paused trial that was resumed."""


def parse_objectives(metric: Names, mode: Names) -> list[tuple[str, str]]:
    """Return the pairs of metric and mode, or an empty list if `mode` is None."""
    if mode is None:
        return []
    metrics = [metric or DEFAULT_METRIC] if metric is None or isinstance(metric, str) else list(metric)
    modes = [mode] if isinstance(mode, str) else list(mode)
    if any(item not in ("min", "max") for item in modes):
        raise ValueError(f'mode must be "min" or "max", got {mode!r}.')
    if len(metrics) != len(modes):
        raise ValueError(f"Each metric needs a mode of its own, got metric={metric!r} and mode={mode!r}.")
    return list(zip(metrics, modes, strict=True))


def validate_integer(value: Any, name: str, minimum: int) -> int:
    """Return the argument `name` as an int, or raise ValueError."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def get_sample_limit(spec: dict[str, Any]) -> int | None:
    """Return `spec["num_samples"]`, or None if it is unlimited."""
    sample_count = spec.get("num_samples", -1)
    return None if sample_count == -1 else int(sample_count)


def satisfies_constraint(config: Config, constraint: Constraint | None) -> bool:
    """Return whether `constraint`, if there is one, accepts `config`."""
    return constraint is None or bool(constraint(config))
