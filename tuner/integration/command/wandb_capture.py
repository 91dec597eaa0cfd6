"""Turns a program's `wandb.log` calls into reports, with no account or network.

The trial sets environment variables; `import_hooks/wandb.py` then calls `patch_wandb` in the program.
"""

import atexit
import contextlib
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from tuner.core.metrics import flatten_dict, to_plain_data
from tuner.worker.session import get_context, report

CAPTURE_NOTICE = "nestune: wandb.config has the trial's config"
_SETTINGS_VARIABLE = "NESTUNE_WANDB_CAPTURE"


def get_capture_variables(
    config: Mapping[str, Any], variables: dict[str, str], reports_logs: bool
) -> dict[str, str]:
    """Return `variables`, with those that disable W&B in the program and give it `config` as `wandb.config`."""
    hook_directory = os.path.join(os.path.dirname(__file__), "import_hooks")
    python_path = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return variables | {
        "PYTHONPATH": os.pathsep.join(filter(None, [hook_directory, python_path])),
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        _SETTINGS_VARIABLE: json.dumps({"config": to_plain_data(config), "reports_logs": reports_logs}),
    }


def patch_wandb(wandb: Any) -> None:
    """Make `wandb.init` return a disabled run that has the trial's config and reports what is logged."""
    settings, original_init = json.loads(os.environ[_SETTINGS_VARIABLE]), wandb.init

    @functools.wraps(original_init)
    def init_run(*args: Any, **kwargs: Any) -> Any:
        run = original_init(*args, **kwargs | {"mode": "disabled"})
        # As in a W&B sweep, these override the program's defaults, also those that it sets later.
        run.config.merge_locked(settings["config"], user="sweep", _allow_val_change=True)
        os.write(1, f"{CAPTURE_NOTICE}\n".encode())  # The program may have replaced sys.stdout.
        if settings["reports_logs"]:
            reporter = _LogReporter(run.summary)
            wandb.log = run.log = reporter.log_metrics
            atexit.register(reporter.report_remainder)
        return run

    wandb.init = init_run
    wandb.login = lambda *args, **kwargs: True


class _LogReporter:
    """Makes a report for each logged value of the tuned metric, which is what W&B counts as an iteration."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self._summary = summary
        self._tuned_metric = get_context().get_metric()
        self._pending: dict[str, Any] = {}
        self._reported: dict[str, Any] = {}

    def log_metrics(self, data: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        self._summary.update(data)
        self._pending |= _select_numbers(data)
        if commit is not False and (self._tuned_metric is None or self._tuned_metric in self._pending):
            metrics, self._pending = self._pending, {}
            self._reported |= metrics
            report(metrics)

    def report_remainder(self) -> None:
        """Report what was logged after the last report, or assigned to `run.summary`."""
        summary = _select_numbers(self._summary)
        changed = {
            name: value for name, value in summary.items() if repr(self._reported.get(name)) != repr(value)
        }
        if metrics := self._pending | changed:
            with contextlib.suppress(SystemExit):
                report(metrics)


def _select_numbers(data: Mapping[str, Any]) -> dict[str, Any]:
    scalars = {
        name: value.item() if getattr(value, "ndim", None) == 0 else value
        for name, value in flatten_dict(dict(data)).items()
    }
    return {name: value for name, value in scalars.items() if isinstance(value, int | float)}
