"""The command's arguments. Errors are printed as single lines."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tuner.errors import TuneError, format_suggestion
from tuner.ui import text

_EXPERIMENT_HELP = "its directory, or its name below $NESTUNE_STORAGE (default ~/nestune_results)"
_EXPERIMENTS_HELP = f"{_EXPERIMENT_HELP}; or a directory of experiments"
_TRIAL_HELP = "its id, name, directory or number, or 'best'"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, text.escape_controls(f"{self.prog}: {message}. See '{self.prog} --help'.\n"))


def _build_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    """Return the parser, and the names of the commands."""
    parser = _Parser(prog="nestune", description="Run, watch, control and export hyperparameter searches.")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add_command(
        name: str, handler: str, description: str, *, has_json: bool = False
    ) -> Callable[..., Any]:
        """Return the command's `add_argument`. `handler` is "module:function", imported only when it runs."""
        subparser = subparsers.add_parser(
            name, help=description, description=f"{description[0].upper()}{description[1:]}."
        )
        subparser.set_defaults(handler=f"tuner.{handler}")
        if has_json:
            subparser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return subparser.add_argument

    def add_ranking_arguments(add_argument: Callable[..., Any]) -> None:
        add_argument("--metric", help="the metric that ranks trials (default: the experiment's)")
        add_argument("--mode", choices=["min", "max"], help="whether lower or higher is better")

    add = add_command("run", "sweep_command:run_sweep", "run or resume the search in a W&B sweep file")
    add("path", metavar="SWEEP.yaml")
    add("--count", type=_parse_count, metavar="N", help="the total number of trials (default: run_cap)")
    add("--dry-run", action="store_true", help="print the first commands, and run nothing")
    add("--retry-failed", action="store_true", help="run failed trials again")

    add = add_command(
        "run-ray", "ui.cli.ray_scripts:run_script", "run a Python script in which `import ray` gives nestune"
    )
    add("script", metavar="SCRIPT")
    add("arguments", metavar="...", nargs=argparse.REMAINDER, help="the script's arguments")

    add = add_command(
        "ls", "ui.cli.management:list_experiments", "list experiments, newest first", has_json=True
    )
    add("path", metavar="DIRECTORY", nargs="?", help="default: $NESTUNE_STORAGE")

    add = add_command(
        "status",
        "ui.cli.status:show_status",
        "show an experiment's progress, or this machine's live runs",
        has_json=True,
    )
    add("experiment", metavar="EXPERIMENT", nargs="?", help=_EXPERIMENTS_HELP)
    add("-w", "--watch", action="store_true", help="keep updating; for an experiment, until it ends")

    add = add_command("logs", "ui.cli.trials:show_logs", "print a trial's output")
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENT_HELP)
    add("trial_name", metavar="TRIAL", help=_TRIAL_HELP)
    add("-f", "--follow", action="store_true", help="continue until the trial ends")

    add = add_command(
        "why", "ui.cli.trials:explain_trial", "say what a trial waits for, or how it ended", has_json=True
    )
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENT_HELP)
    add("trial_name", metavar="TRIAL", help=_TRIAL_HELP)

    add = add_command(
        "priority", "ui.cli.control:set_priority", "change the priority of a running experiment's trials"
    )
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENTS_HELP)
    add("priority", metavar="N", type=int, help="an integer; higher starts first, and the default is 0")

    add = add_command(
        "stop", "ui.cli.control:stop_experiment", "end a running experiment or one trial, keeping the results"
    )
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENT_HELP)
    add("trial_name", metavar="TRIAL", nargs="?", help=_TRIAL_HELP)
    add(
        "--all",
        dest="stop_all",
        action="store_true",
        help="stop every running experiment below the directory",
    )

    add = add_command("export", "ui.cli.exports:export_results", "write a table with a row for each trial")
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENTS_HELP)
    add(
        "-o",
        "--output",
        dest="path",
        metavar="FILE",
        required=True,
        help="ends in .csv, .json, .parquet or .xlsx",
    )
    add("--history", action="store_true", help="a row for each report instead")
    add("--best", action="store_true", help="only each experiment's best row")
    add(
        "--over",
        type=_parse_names,
        metavar="NAMES",
        help="a row for each config, averaged over these parameters",
    )
    add("--columns", type=_parse_names, metavar="NAMES", help="only these columns, separated by commas")

    add = add_command("report", "ui.cli.exports:write_report", "write an HTML report that works offline")
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENTS_HELP)
    add("-o", "--output", dest="path", metavar="FILE", required=True, help="ends in .html")
    add_ranking_arguments(add)

    add = add_command(
        "prune", "ui.cli.management:prune_checkpoints", "delete the checkpoints of all but the best trials"
    )
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENTS_HELP)
    add("--keep", type=_parse_count, default=1, metavar="K", help="the number of best trials (default 1)")
    add_ranking_arguments(add)
    add("-y", "--yes", action="store_true", help="don't ask for confirmation")

    add = add_command("rm", "ui.cli.management:remove_results", "delete an experiment, or trials of it")
    add("experiment", metavar="EXPERIMENT", help=_EXPERIMENT_HELP)
    add("trial_names", metavar="TRIAL", nargs="*", help=_TRIAL_HELP)
    add("-y", "--yes", action="store_true", help="don't ask for confirmation")

    add = add_command(
        "memory",
        "ui.cli.machine:show_memory",
        "list the live runs' objects and processes by size",
        has_json=True,
    )
    add(
        "--top",
        dest="row_count",
        type=_parse_count,
        default=20,
        metavar="N",
        help="rows in each table (default 20)",
    )

    add_command(
        "resources",
        "ui.cli.machine:show_resources",
        "show the CPUs, memory and GPUs that a run here would use",
        has_json=True,
    )
    return parser, list(subparsers.choices)


def _parse_count(argument: str) -> int:
    if not argument.isdecimal():
        raise argparse.ArgumentTypeError(f"{argument!r} is not a count")
    return int(argument)


def _parse_names(argument: str) -> list[str]:
    return [name.strip() for name in argument.split(",")]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser, command_names = _build_parser()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in command_names:
        hint = format_suggestion(arguments[0], command_names) or " See 'nestune --help'."
        parser.exit(2, f"nestune: There is no command {arguments[0]!r}.{hint}\n")
    options = vars(parser.parse_args(arguments))
    try:
        if options.pop("version"):
            from importlib.metadata import version

            print("nestune", version("nestune"))
        elif "handler" in options:
            return pkgutil.resolve_name(options.pop("handler"))(**options) or 0
        else:
            parser.print_help()
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (TuneError, OSError, ValueError, ModuleNotFoundError) as error:
        message = (
            f"{error.filename}: {error.strerror}."
            if isinstance(error, OSError) and error.filename
            else str(error)
        )
        text.print_message("nestune: " + " ".join(message.splitlines()), sys.stderr)
        return 1
    return 0
