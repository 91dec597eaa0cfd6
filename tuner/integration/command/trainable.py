"""A program as a trainable."""

import glob
import json
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from runtime import files
from tuner.core.metrics import to_plain_data
from tuner.integration.command.metric_parser import CommandError, MetricParser, compile_patterns
from tuner.integration.command.process import read_lines, start_process, terminate_process
from tuner.integration.command.template import CommandTemplate
from tuner.integration.command.wandb_capture import CAPTURE_NOTICE, get_capture_variables
from tuner.integration.command.workspace import Workspace
from tuner.worker.session import get_context, get_report_count, raise_if_stopped, report

type Patterns = Mapping[str, str | re.Pattern[str]]

_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")
_TAIL_LINE_COUNT, _TAIL_LINE_LENGTH = 20, 500


def command(
    template: str | Sequence[str], metrics: Patterns | None = None, *, shared_paths: Sequence[str] = ()
) -> Command:
    """Return a trainable that runs `template`, without a shell, with each `{name}` replaced by the config's value.

    The program runs in a private view of the directory where `fit()` was called. What it writes there ends up
    in `workdir` in the trial's directory.

    Args:
        template: A command line, or a list of arguments. `{args}` stands for all parameters.
        metrics: A regular expression for each metric, with the number as its group. Without it, the program
            must call `tuner.report` or `wandb.log`.
        shared_paths: Relative paths that all trials read and write in place, such as a download cache.
    """
    return Command(template, metrics, shared_paths, captures_wandb=not metrics)


class Command:
    """The trainable that `command` returns.

    `fallback_metrics` are patterns that apply unless the program turns out to use W&B.
    """

    def __init__(
        self,
        template: str | Sequence[str],
        metrics: Patterns | None,
        shared_paths: Sequence[str],
        captures_wandb: bool,
        fallback_metrics: Patterns | None = None,
    ) -> None:
        self._template = CommandTemplate(template)
        self._has_explicit_patterns = bool(metrics)
        self._patterns = compile_patterns(metrics or fallback_metrics or {})
        self._shared_paths = [
            os.path.normpath(p) for p in ([shared_paths] if isinstance(shared_paths, str) else shared_paths)
        ]
        self._captures_wandb = captures_wandb
        self.__name__ = self._template.name

    def describe_inputs(self) -> dict[str, Any]:
        """Return what a resume compares."""
        return {
            "command": self._template.words,
            "metrics": {name: pattern.pattern for name, pattern in self._patterns.items()},
        }

    def render(
        self, config: dict[str, Any], trial_directory: str, trial_id: str
    ) -> tuple[list[str], dict[str, str]]:
        """Return the program's arguments and environment variables for `config`."""
        context = {
            "trial_dir": trial_directory,
            "trial_id": trial_id,
            "config_json": json.dumps(to_plain_data(config)),
            "config_file": f"{trial_directory}/params.json",
        }
        return self._template.render(config, context)

    def __call__(self, config: dict[str, Any]) -> None:
        context = get_context()
        trial_directory, launch_directory = context.get_trial_dir(), context.get_launch_dir()
        if trial_directory is None or launch_directory is None:
            raise CommandError(
                "A command runs only as a trial. To run one config, use tune.debug(command, config)."
            )
        arguments, variables = self.render(config, trial_directory, context.get_trial_id() or "")
        if self._captures_wandb:
            variables = get_capture_variables(config, variables, reports_logs=not self._has_explicit_patterns)
        else:
            self._template.check_parameters_used(config)
        if files.is_away() and not os.path.isdir(launch_directory):
            launch_directory, arguments = _fetch_inputs(launch_directory, arguments)
        workspace = Workspace(launch_directory, trial_directory, self._shared_paths)
        workspace.create(arguments)
        try:
            self._run_program(config, arguments, variables, str(workspace.path), launch_directory)
        finally:
            modified_path = workspace.find_modified_shared_file()
            workspace.collect_outputs()
            if modified_path:
                raise CommandError(
                    f"{modified_path} was modified during the trial. All trials share it, because it is "
                    "outside the launch directory or too large to copy, so they may have read each other's "
                    "output. If it is an output, move the old one away or write it below {trial_dir}. If it is "
                    "a cache, list it or its directory in shared_paths."
                )
        if self._shared_paths:
            files.push(launch_directory)

    def _run_program(
        self,
        config: dict[str, Any],
        arguments: list[str],
        variables: dict[str, str],
        working_directory: str,
        launch_directory: str,
    ) -> None:
        tuned_metric, initial_report_count = get_context().get_metric(), get_report_count()
        primary_metric = tuned_metric if tuned_metric in self._patterns else next(iter(self._patterns), None)
        parser = MetricParser(self._patterns, primary_metric)
        tail: deque[str] = deque(maxlen=_TAIL_LINE_COUNT)
        has_wandb_config = False
        process = start_process(arguments, variables, working_directory)
        sys.stdout.flush()
        output = open(1, "wb", closefd=False)  # noqa: SIM115
        try:
            for raw_line in read_lines(process):
                output.write(raw_line)
                output.flush()
                line = _TERMINAL_CODE.sub("", raw_line.decode(errors="replace"))
                tail.append(line.rstrip()[-_TAIL_LINE_LENGTH:])
                if CAPTURE_NOTICE in line:
                    has_wandb_config = True
                    if not self._has_explicit_patterns:
                        parser = MetricParser({}, None)
                for metrics in parser.parse_line(line):
                    report(metrics)
            exit_code = process.wait()
            raise_if_stopped()
        finally:
            terminate_process(process)
            # Only now is it known that the program did not read its parameters from `wandb.config`.
            if not has_wandb_config and get_report_count() > initial_report_count:
                self._template.check_parameters_used(config)
        has_own_reports = not self._has_explicit_patterns and get_report_count() > initial_report_count
        if exit_code:
            problem = (
                f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
            )
        elif (names := parser.get_unmatched_names()) and not has_own_reports:
            problem = "printed no match for " + ", ".join(
                f"{n!r} ({self._patterns[n].pattern})" for n in names
            )
        else:
            if metrics := parser.flush_pending():
                report(metrics)
            if get_report_count() > initial_report_count:
                return
            problem = "called neither tuner.report nor wandb.log, and no metrics patterns are set"
        if files.is_copy(launch_directory):
            problem += (
                f" on a machine without {files.home(launch_directory)}, from which only the files that the "
                "command names, and the Python files beside them, were copied"
            )
        # Summaries and tables show and group by the first line, so it has the likely cause and no config values.
        last_line = next((line.strip() for line in reversed(tail) if re.search(r"\w", line)), "")
        headline = f"The program {problem}" + (f": {last_line}" if exit_code and last_line else ".")
        raise CommandError("\n".join([headline, f"The output of `{shlex.join(arguments)}` ended:", *tail]))


def _fetch_inputs(directory: str, arguments: list[str]) -> tuple[str, list[str]]:
    """Replicate the files that `arguments` name from the driver's `directory`. Return the replica and its arguments."""
    replica, replica_arguments = files.local(directory), []
    os.makedirs(replica, exist_ok=True)
    files.pull(replica, only="*.py")
    for argument in arguments:
        value = argument.partition("=")[2] or argument
        relative_path = os.path.relpath(os.path.join(directory, value), directory)
        if relative_path.partition("/")[0] not in (".", "..") and not files.is_copy(value):
            files.pull(replica, only=glob.escape(relative_path))
            if relative_path.endswith(".py") and "/" in relative_path:
                files.pull(replica, only=f"{glob.escape(os.path.dirname(relative_path))}/*.py")
            if os.path.isabs(value):
                argument = argument.removesuffix(value) + replica + value.removeprefix(directory)
        replica_arguments.append(argument)
    return replica, replica_arguments
