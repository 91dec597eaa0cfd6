"""The text that a fit prints when it ends."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuner.core.records import Failure
from tuner.core.trial import Trial
from tuner.results.reevaluation import SOURCE_TRIALS_TAG
from tuner.ui import text
from tuner.ui.progress import frames
from tuner.ui.progress.frames import TableOptions
from tuner.ui.progress.tracker import Progress, ProgressTracker, format_counts
from tuner.ui.trial_status import get_varied_parameters

_MAX_CAUSES = 5

END_REASON_LABELS = {
    "completed": "Finished",
    "time_budget": "Time budget spent",
    "stop_all": "Stopped by the stopper",
    "requested": "Stopped on request",
    "fail_fast": "Stopped at the first failure",
    "interrupted": "Interrupted",
    "sigterm": "Interrupted by SIGTERM",
    "aborted": "Ended by an error",
    "killed": "Killed",
}


class FailureGroup(NamedTuple):
    """The trials that failed for one cause, and the first one's failure."""

    cause: str
    failure: Failure
    trials: list[Trial]


def format_headline(progress: Progress) -> str:
    """Return one sentence on how and when the fit ended."""
    trials = text.format_count(progress.total or sum(progress.counts.values()), "trial")
    label = END_REASON_LABELS.get(progress.end_reason or "", "Ended")
    return f"{label} after {text.format_duration(progress.elapsed_s)}: {format_counts(progress.counts)} of {trials}."


def format_summary(tracker: ProgressTracker, progress: Progress, options: TableOptions | None) -> str:
    """Return the summary of a fit. It has a table of trials unless `options` is None."""
    state, lines = tracker.state, [format_headline(progress)]
    if options and (top_trials := tracker.get_top_trials()):
        hidden_count = sum(not trial.is_removed for trial in state.trials) - len(top_trials)
        table = frames.build_trial_table(top_trials, tracker.metric, options, tracker.full_length)
        lines += ["", text.format_table(table) + f"\nand {hidden_count} more" * (hidden_count > 0), ""]
    # The best single trial of a reevaluation is the luckiest seed, and may contradict the ranking by mean.
    if SOURCE_TRIALS_TAG not in state.fit.tags:
        lines += describe_best_trial(tracker)
    if failure_lines := describe_failures(
        state.trials, options.max_failure_causes if options else _MAX_CAUSES
    ):
        lines += failure_lines
        lines.append(
            "To retry failed trials, add resume=True and resume_errored=True to a named run's RunConfig."
        )
    if timeout_count := sum(trial.stop_reason == "trial_timeout" for trial in state.trials):
        lines.append(f"{timeout_count} reached trial_timeout_s.")
    lines.append(f"Results: {state.path}")
    if state.end_reason in ("interrupted", "sigterm", "killed"):
        restore_call = f"Tuner.restore({state.path!r}, trainable).fit()"
        lines.append(f"To continue: {'run the same command again' if state.fit.resume else restore_call}")
    return "\n".join(lines)


def describe_best_trial(tracker: ProgressTracker) -> list[str]:
    """Return a line on the best trial, or no line if there is none."""
    if not (best := tracker.find_best()):
        return []
    trial, score = best
    scope = (
        {"all": ""}.get(tracker.state.fit.scope, f"{tracker.state.fit.scope} ")
        if trial.group is None
        else "mean "
    )
    criterion = f"{_get_superlative(tracker.mode)} {scope}{text.format_cell(tracker.metric, 80)}"
    parameters = text.format_assignments(get_varied_parameters(trial), 200)
    return [
        f"Best, by the {criterion} ({score:.6g}): trial {trial.trial_id}"
        + f", with {parameters}" * bool(parameters)
    ]


def _get_superlative(mode: str | None) -> str:
    return "highest" if mode == "max" else "lowest"


def group_failures(trials: Iterable[Trial]) -> list[FailureGroup]:
    """Group the failures that differ only in numbers and in their trial's name, the largest group first."""
    groups: dict[str, FailureGroup] = {}
    for trial in trials:
        if trial.failure and not trial.is_removed:
            message = (
                trial.failure.summary.replace(trial.path, "")
                .replace(trial.name, "")
                .replace(trial.trial_id, "")
            )
            cause = re.sub(r"0x[0-9a-f]+|-?\d[\d.,]*(?:e[+-]?\d+)?", "#", message)
            groups.setdefault(cause, FailureGroup(cause, trial.failure, [])).trials.append(trial)
    return sorted(groups.values(), key=lambda group: -len(group.trials))


def describe_failures(trials: Iterable[Trial], max_causes: int = _MAX_CAUSES) -> list[str]:
    """Return a line for each of the `max_causes` most frequent causes of failure, and one for the others."""
    groups = group_failures(trials)
    lines = [
        f"{len(group.trials)} failed with {text.format_cell(group.failure.summary, 200)} "
        f"({'first: ' if len(group.trials) > 1 else ''}trial {group.trials[0].trial_id})"
        for group in groups[:max_causes]
    ]
    if other_groups := groups[max_causes:]:
        trial_count = sum(len(group.trials) for group in other_groups)
        lines.append(f"{trial_count} failed with {text.format_count(len(other_groups), 'other cause')}")
    return lines


def format_nested_summary(
    fits: Sequence[Progress], elapsed_s: float, causes: Sequence[tuple[str, int]]
) -> str:
    """Return one summary of nested `fits`. `causes` has a message and a trial count for each cause of failure."""
    counts = format_counts(frames.build_overview_frame(fits, 0, elapsed_s, None).counts)
    lines = [
        f"{text.format_count(len(fits), 'nested fit')} in {text.format_duration(elapsed_s)}. Trials: {counts}."
    ]
    for fit in frames.get_top_fits(fits)[:1]:
        criterion = f"{_get_superlative(fit.mode)} {text.format_cell(fit.metric, 80)}"
        parameters = f", with {fit.best_parameters}" if fit.best_parameters else ""
        lines.append(
            f"Best, by the {criterion} ({fit.best_score:.6g}): trial {fit.best_trial_id} of {fit.name}{parameters}"
        )
    lines += [
        f"{count} failed with {text.format_cell(message, 200)}" for message, count in causes[:_MAX_CAUSES]
    ]
    return "\n".join([*lines, f"Results: {os.path.commonpath([fit.path for fit in fits])}"])
