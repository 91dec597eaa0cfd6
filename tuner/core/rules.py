"""The user's settings that the experiment's decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# A fit that ends for one of these reasons terminates its trials.
# Any other early end leaves them INTERRUPTED, for a restore.
FINAL_END_REASONS = ("time_budget", "stop_all", "requested")


@dataclass(frozen=True)
class ExperimentRules:
    """The limits of one fit."""

    max_concurrent: int | None = None
    max_trial_count: int | None = None  # Enforced for a user's `Policy`. Searchers count for themselves.
    max_queued_count: int = 1  # Above 1 only if no result can change which trials run next.
    max_failures: int = 0
    fail_fast: bool = False
    stop_limits: Mapping[str, float] = field(default_factory=dict)  # A `stop=` dict.
    time_budget_s: float | None = None
    grace_period_s: float = 0.0  # How long a final end waits for trials to exit before it kills them.
    saves_final_checkpoint: bool = False  # Whether a stopped trial saves a checkpoint before it exits.
    sends_reports_to_policy: bool = True
    sends_status_changes_to_policy: bool = True
    # Whether `search_alg` is a `Policy` rather than a searcher behind an adapter.
    has_custom_policy: bool = False


@dataclass(frozen=True)
class ResumeOptions:
    """Which recorded trials run again."""

    unfinished: bool = True
    errored: bool = False
    errored_from_scratch: bool = False
