"""A trial: one config, its reports and its checkpoints."""

from typing import Any, NamedTuple

from runtime import files
from tuner.core.history import History
from tuner.core.metrics import AUTO_METRICS, Metrics, flatten_dict, get_nested_value, to_score
from tuner.core.records import Command, Failure
from tuner.core.scores import compute_score


class HasPath:
    """Pickles `path` as the driver's path, not as that of this machine's replica."""

    path: str

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"path": files.home(self.path)}


class TrialCheckpoint:
    """The bookkeeping of a recorded checkpoint. `storage.SavedCheckpoint` adds access to its files."""

    def __init__(
        self,
        path: str,
        trial_id: str,
        position: int,
        metrics: Metrics,
        iteration: int = 0,
        elapsed_s: float = 0.0,
    ) -> None:
        self.path = path
        self.trial_id = trial_id
        self.position = position  # The position of its report in the trial's history.
        self.metrics = metrics
        self.iteration = iteration
        self.elapsed_s = elapsed_s
        self.reference_count = 0  # Trials that would resume from it, plus the policy's references.

    @property
    def name(self) -> str:
        """The name of its directory."""
        return self.path.rpartition("/")[2]


class PendingClone(NamedTuple):
    """A change that takes effect when the trial's task exits. Without `checkpoint`, it keeps its own."""

    checkpoint: TrialCheckpoint | None
    config: dict[str, Any]
    labels: dict[str, str]


class Trial(HasPath):
    """A trial as schedulers, callbacks and name creators see it.

    Attributes:
        trial_id: Its id.
        trainable_name: The name of its trainable.
        config: Its config.
        status: One of the constants PENDING, RUNNING, PAUSED, TERMINATED, ERROR and INTERRUPTED.
        last_result: Its latest report.
        checkpoint: The checkpoint that it would resume from, or None.
        path: Its directory.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"
    INTERRUPTED = "INTERRUPTED"  # Its fit was interrupted; a restore runs it again.

    # Defaults are class attributes, so that 100,000 trials store only the values that differ.
    path = ""
    status = PENDING
    varied_keys: tuple[str, ...] = ()  # The flat config keys that the search varies.
    labels: dict[str, str] = {}  # noqa: RUF012 (replaced, never mutated) Display text by flat key.
    group: int | None = None  # Shared by the repeats of one config.
    replay_data: Any = None  # From the policy. Set only in a running fit.
    code_version: str | None = None
    is_excluded = False  # Stored, but neither run nor ranked.
    is_removed = False
    stop_reason: str | None = None
    peak_memory: int | None = None
    peak_gpu_memory: int | None = None
    gpu_concurrency: int | None = None

    num_starts = 0
    num_reports = 0
    reports_before_task = 0  # `num_reports` when its last task exited.
    steps_before_task = 0  # The length of `history` when its last task started.
    position = 0  # Of the last report in `history`.
    is_repeating = False  # Whether the last report repeated a step.
    can_pause = False  # Whether a pause at the last report would repeat no training.

    checkpoint: TrialCheckpoint | None = None  # The checkpoint that it would resume from.
    checkpoint_position = 0  # The position that it would resume from.
    num_checkpoints = 0

    command: Command | None = None
    command_reason: str | None = None
    # The position and reason of a stop that was interrupted before the final checkpoint was saved.
    unfinished_stop: tuple[int, str | None] | None = None
    pending_clone: PendingClone | None = None
    earlier_configs: tuple[tuple[int, dict[str, Any]], ...] = ()  # Each with its last position.

    num_failures = 0
    failure: Failure | None = None
    exception: BaseException | None = None  # Set only in the process that ran the fit.

    def __init__(
        self, trial_id: str, config: dict[str, Any], trainable_name: str = "trainable", index: int = 0
    ) -> None:
        self.trial_id = trial_id
        self.config = config
        self.trainable_name = trainable_name
        self.index = index
        self.name = f"{trainable_name}_{trial_id}"
        self.experiment_tag = str(index)
        self.last_result: Metrics = {}
        self.history = History()
        self.checkpoints: dict[str, TrialCheckpoint] = {}  # Its existing checkpoints, by name.

    @property
    def evaluated_params(self) -> dict[str, Any]:
        """The config values that the search varies, by flat key."""
        values = {key: get_nested_value(self.config, key, ...) for key in self.varied_keys}
        return {key: value for key, value in values.items() if value is not ...}

    @property
    def own_metrics(self) -> Metrics:
        """The last report without the automatic metrics, flattened."""
        return {
            key: value
            for key, value in self.last_result.items()
            if key not in AUTO_METRICS and type(value) is not dict
        }

    @property
    def local_path(self) -> str:
        """The trial's directory."""
        return self.path

    logdir = local_path

    def set_config(self, config: dict[str, Any]) -> None:
        """In a scheduler's hook: use `config` from the trial's next start on."""
        self.config = config

    def build_result(self, report: Metrics) -> Metrics:
        """Return `report` as plug-ins receive it: with flat keys for nested values, and the config."""
        flat_report = flatten_dict(report)
        result = report.copy() if flat_report is report else report | flat_report
        result.setdefault("config", self.config)
        return result

    def get_last_value(self, metric: str) -> Any:
        """Return `metric` from the latest report that has a value for it, or None."""
        if (value := self.last_result.get(metric)) is not None:
            return value
        reports = (self.history.get_report(position) for position in range(self.position - 1, 0, -1))
        values = (flatten_dict(report).get(metric) for report in reports)
        return next((value for value in values if value is not None), None)

    def get_score(self, metric: str, mode: str, scope: str = "last", finite: bool = True) -> float:
        """Return the trial's score under `scope`, or NaN if it has none. See `compute_score`."""
        if scope == "last":
            return to_score(self.get_last_value(metric))
        return compute_score(list(map(flatten_dict, self.history)), metric, mode, scope, finite)

    def is_finished(self) -> bool:
        """Return whether the status is TERMINATED or ERROR."""
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def __repr__(self) -> str:
        return self.name
