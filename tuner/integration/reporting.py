"""What the frameworks' callbacks share: selecting metrics, and reporting them with a checkpoint."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tuner.errors import format_suggestion
from tuner.storage.checkpoint import Checkpoint
from tuner.storage.checkpoint_store import STAGING_PREFIX
from tuner.worker.session import get_checkpoint, get_context, report

type MetricNames = str | Sequence[str] | Mapping[str, str] | None


def parse_events(
    option: str, value: str | Sequence[str] | None, valid_events: Collection[str]
) -> frozenset[str]:
    """Return the event names in `value`, the argument `option`. Raise ValueError for an invalid one."""
    names = [value] if isinstance(value, str) else list(value or ())
    for name in names:
        if name not in valid_events:
            raise ValueError(
                f"{option} can't be {name!r}.{format_suggestion(name, valid_events)} Use {list(valid_events)}."
            )
    return frozenset(names)


def select_metrics(names: MetricNames, logs: Mapping[str, Any], is_complete: bool = True) -> dict[str, Any]:
    """Return the entries of `logs` that `names` selects. If `is_complete`, a missing one is an error."""
    if names is None:
        return dict(logs)
    if not isinstance(names, Mapping):
        names = {name: name for name in ([names] if isinstance(names, str) else names)}
    for logged_name in names.values():
        if is_complete and logged_name not in logs:
            raise ValueError(
                f"metrics has {logged_name!r}, but the logged names are {list(logs)}."
                f"{format_suggestion(logged_name, list(logs))}"
            )
    return {name: logs[logged_name] for name, logged_name in names.items() if logged_name in logs}


def report_with_checkpoint(metrics: dict[str, Any], save: Callable[[str], object], **metadata: Any) -> None:
    """Report `metrics` with the files that `save(directory)` writes."""
    context = get_context()
    # In the trial's directory, because a node's /tmp is often too small for a model.
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=context.get_trial_dir()) as directory:
        save(directory)
        checkpoint = Checkpoint(directory)
        checkpoint.set_metadata({"trial_id": context.get_trial_id(), **metadata})
        report(metrics, checkpoint=checkpoint)


def is_cloned_checkpoint(checkpoint: Checkpoint | None = None) -> bool:
    """Return whether the trial continues from another trial's checkpoint, with other hyperparameters."""
    checkpoint = checkpoint or get_checkpoint()
    trial_id = get_context().get_trial_id()
    return checkpoint is not None and checkpoint.get_metadata().get("trial_id", trial_id) != trial_id
