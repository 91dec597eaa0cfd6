"""`nestune ls`, `nestune prune` and `nestune rm`."""

import time

from tuner.results import management
from tuner.results.loading import check_single_run
from tuner.storage.journal import JOURNAL_FILE
from tuner.ui.cli import output
from tuner.ui.cli.experiments import find_experiments, open_experiment


def list_experiments(path: str | None, as_json: bool) -> None:
    """Print the runs at or below `path`, newest first."""
    summaries = management.summarize_experiments(path)
    if as_json:
        output.print_json([summary._asdict() for summary in summaries])
    elif not summaries:
        output.print_text("There are no experiments.")
    else:
        header = ["experiment", "started", "state", "trials", "metric", "best", "size"]
        rows = [
            [
                summary.name,
                time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.start_time)),
                summary.state,
                summary.trial_count,
                summary.metric,
                summary.best_score,
                management.format_size(summary.size_bytes),
            ]
            for summary in summaries
        ]
        output.print_text(output.format_rows(header, rows))


def prune_checkpoints(experiment: str, keep: int, metric: str | None, mode: str | None, yes: bool) -> None:
    """Delete the checkpoints of all but the best `keep` trials of each experiment."""
    directories = find_experiments(experiment)
    plans = [management.plan_prune(directory, keep, metric, mode, exact=True) for directory in directories]
    management.confirm_and_execute(plans, yes, output.print_text)


def remove_results(experiment: str, trial_names: list[str], yes: bool) -> None:
    """Delete the named trials or, if there are none, the whole experiment."""
    monitor = open_experiment(experiment)
    if not trial_names:
        check_single_run(experiment.removesuffix(f"/{JOURNAL_FILE}"))
    trial_ids = [monitor.find_trial(name).trial_id for name in trial_names]
    plan = management.plan_removal(monitor.directory, trial_ids or None, exact=True)
    management.confirm_and_execute([plan], yes, output.print_text)
