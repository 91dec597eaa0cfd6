"""`nestune memory` and `nestune resources`."""

import contextlib
import shlex
from typing import Any

import runtime
from runtime import format_size
from tuner.ui import text
from tuner.ui.cli import output

NO_RUN_MESSAGE = "You have no live run on this machine."
_MAX_HOLDERS = 3


def format_run_header(run: dict[str, Any]) -> str:
    """Return a line that identifies the run by its driver."""
    driver = run["driver"]
    command = text.format_cell(shlex.join(driver["argv"]), 100)
    return (
        f"Run {run['run']}: {command} (process {driver['pid']}, in {text.format_cell(driver['folder'], 200)})"
    )


def show_memory(row_count: int, as_json: bool) -> None:
    """Print the largest objects and processes of each live run."""
    runs = [
        {
            "run": run["run"],
            "driver": run["driver"],
            "limit": run["allowance"]["memory"],
            "store": run["store"],
            "machines": run.get("machines", []),
            "objects": sorted(run["objects"], key=lambda entry: -(entry["size"] or 0)),
            "processes": sorted(_measure_processes(run), key=lambda process: -(process["memory"] or 0)),
        }
        for run in runtime.live_runs()
    ]
    if as_json:
        output.print_json(runs)
    else:
        output.print_text("\n\n".join(_describe_memory(run, row_count) for run in runs) or NO_RUN_MESSAGE)


def _measure_processes(run: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each process with its proportional set size. A worker's includes its descendants'."""
    import psutil

    call_sites = {entry["pid"]: entry["created_at"] for entry in (*run["tasks"], *run["actors"])}
    processes = []
    for process in run["processes"]:
        try:
            root_process = psutil.Process(process["pid"])
            process_tree = (
                [root_process, *root_process.children(recursive=True)]
                if process["role"] == "worker"
                else [root_process]
            )
        except psutil.Error:
            continue  # It has just exited.
        size = 0
        for tree_process in process_tree:
            with contextlib.suppress(psutil.Error):  # An exited child must not hide its worker.
                size += _measure_process(tree_process)
        processes.append(
            {"work": None, **process, "memory": size, "created_at": call_sites.get(process["pid"])}
        )
    return processes


def _measure_process(process: Any) -> int:
    """Return the proportional set size, which only Linux reports, or else the resident set size."""
    import psutil

    try:
        return int(process.memory_full_info().pss)
    except psutil.AccessDenied, AttributeError:
        return int(process.memory_info().rss)


def _describe_memory(run: dict[str, Any], row_count: int) -> str:
    store, limit, objects, processes = run["store"], run["limit"], run["objects"], run["processes"]
    created_objects = [entry for entry in objects if entry["size"] is not None]
    object_rows = [
        [
            format_size(entry["size"]) + " on disk" * entry["on_disk"],
            entry["kind"],
            entry["id"],
            _format_holders(entry["holders"]),
            entry["created_at"],
        ]
        for entry in created_objects[:row_count]
    ]
    process_rows = [
        [
            format_size(process["memory"]),
            process["pid"],
            process["role"],
            process["work"],
            process["created_at"],
        ]
        for process in processes[:row_count]
    ]
    return "\n".join(
        [
            format_run_header(run),
            f"Limit: {format_size(limit['amount'])} (from {limit['source']})",
            "",
            f"{text.format_count(len(created_objects), 'object')}, "
            f"{format_size(sum(entry['size'] for entry in created_objects))}. Of that, "
            f"{format_size(store['in_memory'])} is in shared memory (limit {format_size(store['limit'])}) "
            f"and {format_size(store['on_disk'])} on disk.",
            *(
                [output.format_rows(["size", "kind", "id", "held by", "created at"], object_rows)]
                if object_rows
                else []
            ),
            "",
            f"{len(processes)} processes, {format_size(sum(process['memory'] for process in processes))}.",
            output.format_rows(["size", "pid", "role", "task or actor", "created at"], process_rows),
            *_describe_machines(run["machines"], row_count),
        ]
    )


def _describe_machines(machines: list[dict[str, Any]], row_count: int) -> list[str]:
    """Return a table of a cluster's other machines, by descending memory use."""
    measured_machines = sorted(
        (machine for machine in machines if "store" in machine), key=lambda machine: -machine["memory_used"]
    )
    rows = [
        [
            format_size(machine["memory_used"]),
            format_size(machine["allowance"]["memory"]["amount"]),
            format_size(machine["store"]["in_memory"] + machine["store"]["on_disk"]),
            machine["host"],
            machine["worker"],
        ]
        for machine in measured_machines[:row_count]
    ]
    table = output.format_rows(["size", "limit", "objects", "host", "Dask worker"], rows) if rows else ""
    return ["", f"{text.format_count(len(machines), 'other machine')}.", table] if rows else []


def _format_holders(holders: list[str]) -> str:
    hidden_count = len(holders) - _MAX_HOLDERS
    return ", ".join(holders[:_MAX_HOLDERS]) + (f" and {hidden_count} more" if hidden_count > 0 else "")


def show_resources(as_json: bool) -> None:
    """Print the resource limits that a run on this machine would have, and their sources."""
    limits = runtime.allowance()
    if as_json:
        output.print_json(limits)
        return
    lines = []
    for title, effective_limit, candidate_limits, format_amount in [
        ("CPUs", limits["cpus"], limits["cpu_figures"], "{:g}".format),
        ("Memory", limits["memory"], limits["memory_figures"], format_size),
    ]:
        lines.append(
            f"{title}: {format_amount(effective_limit['amount'])} (from {effective_limit['source']})"
        )
        lines += [
            f"  also seen: {format_amount(limit['amount'])} (from {limit['source']})"
            for limit in candidate_limits
            if limit != effective_limit
        ]
    lines.append(f"GPUs: {len(limits['gpus'])} ({'from ' * bool(limits['gpus'])}{limits['gpu_source']})")
    for gpu in limits["gpus"]:
        details = [format_size(gpu["total"]) if gpu["total"] else "size unknown"]
        details += [f"{format_size(gpu['foreign'])} in use"] if gpu["foreign"] else []
        details += ["leased"] if gpu["leased"] else []
        holder = f" by {text.format_cell(gpu['holder'], 200)}" if gpu["holder"] else ""
        lines.append(f"  {gpu['id']}: {', '.join(details)}{holder if len(details) > 1 else ', free'}")
    output.print_text("\n".join([*lines, *(f"Note: {note}" for note in limits["notes"])]))
