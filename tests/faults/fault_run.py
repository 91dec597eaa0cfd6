"""Runs searches under random faults, resumes them until they end, and compares them with a fault-free run."""

import argparse
import compileall
import ctypes
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from confinement import build_confinement_prefix, is_process_limit_enforced
from dask_cluster import DaskCluster
from faults import FAULTS
from supervised_run import SupervisedRun
from workload import SCENARIOS, STEP_COUNT, TRIAL_COUNT

PR_SET_CHILD_SUBREAPER = 36
MAX_FAULTS_PER_ROUND = 60
MAX_INEFFECTIVE_ATTEMPTS = 100  # Of a kind that has never taken effect.


class FaultRun:
    def __init__(self, directory, scenarios, required_count, seed):
        self.directory, self.scenarios, self.required_count = directory, scenarios, required_count
        is_confined = os.path.ismount(directory / "disk")
        if "cluster" in scenarios and not is_confined:  # Dask probes external addresses.
            sys.exit("The scenario 'cluster' requires a private network namespace. Omit it from --scenarios.")
        self.rng = random.Random(seed)
        self.attempt_counts, self.effect_counts, self.scenario_counts = Counter(), Counter(), Counter()
        self.cluster = DaskCluster(directory / "cluster") if "cluster" in scenarios else None
        availability = {
            "fill the disk": is_confined,
            "exhaust process slots": is_process_limit_enforced(),
            "kill a Dask worker": self.cluster is not None,
        }
        self.kinds = [kind for kind in FAULTS if availability.get(kind, True)]

    def run_rounds(self):
        expected_tables = {}
        for scenario in itertools.cycle(self.scenarios):
            if not self.needs_more_faults():
                break
            if scenario not in expected_tables:
                table = expected_tables[scenario] = self.run_round(scenario, 0)
                assert len(table) == len(SCENARIOS[scenario]) * TRIAL_COUNT, table
                is_pruned = any(len(row.history) < STEP_COUNT for row in table)
                assert is_pruned == ("asha" in SCENARIOS[scenario]), table
            self.run_round(scenario, MAX_FAULTS_PER_ROUND, expected_tables[scenario])
            print(f"{self.effect_counts.total()} faults so far", file=sys.stderr)
        print(f"Survived {self.effect_counts.total()} faults that took effect: {dict(self.scenario_counts)}")
        print(f"\n{'':22}effective attempts")
        for kind in FAULTS:
            counts = f"{self.effect_counts[kind]:9} {self.attempt_counts[kind]:8}"
            print(f"{kind:22}{counts if kind in self.kinds else '  not possible here'}")

    def needs_more_faults(self):
        is_covered = all(self.effect_counts[kind] for kind in self.kinds) and all(
            self.scenario_counts[name] for name in self.scenarios
        )
        return self.effect_counts.total() < self.required_count or not is_covered

    def run_round(self, scenario, max_fault_count, expected_table=None):
        run = SupervisedRun(scenario, self.directory / "round", self.directory / "disk/round", self.cluster)
        try:
            run.start_driver()
            for _ in range(max_fault_count):
                if not (self.needs_more_faults() and self.inject_fault(run)):
                    break
            table = run.run_to_completion()
            assert "gpu" not in SCENARIOS[scenario] or "leased" in run.read_events(), (
                "No trial saw its GPU leased."
            )
            differences = [
                rows for rows in zip(table, expected_table or table, strict=True) if rows[0] != rows[1]
            ]
            assert not differences, f"These rows differ from the fault-free run's: {differences}"
        except BaseException:
            for process in run.list_processes():
                with suppress(psutil.Error):
                    process.kill()
            print(f"In scenario {scenario}:\n{(run.directory / 'log').read_text()[-4000:]}", file=sys.stderr)
            shutil.copytree(
                run.disk, run.directory / "disk", ignore=shutil.ignore_patterns("socket", "filler")
            )
            raise
        shutil.rmtree(run.directory)
        shutil.rmtree(run.disk)
        return table

    def inject_fault(self, run):
        """Return False once the fits have ended."""
        rng = self.rng
        # Mostly paced by progress, so that faults cover the whole search however slow the machine is.
        # The rest are paced by time, and hit a start or a recovery.
        run.wait_for_reports(rng.choice([0, 1, 1, 2, 4]))
        time.sleep(rng.uniform(0, rng.choice([0.04, 0.04, 0.3])))
        if run.driver.poll() is not None:
            run.restart_driver()
            return True
        if not run.is_working():
            return False
        kinds = [kind for kind in self.kinds if kind != "kill a Dask worker" or run.scenario == "cluster"]
        kinds = [kind for kind in kinds if not self.effect_counts[kind]] or kinds
        [kind] = rng.choices(kinds, [FAULTS[kind].weight for kind in kinds])
        run.log_event("fault:", kind)
        has_effect = FAULTS[kind].inject(run, rng)
        self.attempt_counts[kind] += 1
        self.effect_counts[kind] += has_effect
        self.scenario_counts[run.scenario] += has_effect
        assert self.effect_counts[kind] or self.attempt_counts[kind] < MAX_INEFFECTIVE_ATTEMPTS, (
            f"No effect: {kind}."
        )
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--faults", type=int, default=2000, help="how many must take effect; each kind must, too"
    )
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--confined-to", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.confined_to:
        # The confined uid can't write bytecode, so each of its processes would compile the sources again.
        for package in ("runtime", "tuner", "searchers"):
            compileall.compile_dir(Path(__file__).parents[2] / package, quiet=2)
        directory = Path(tempfile.mkdtemp(prefix="faults-"))
        if subprocess.call(
            [*build_confinement_prefix(directory), sys.executable, *sys.argv, "--confined-to", directory]
        ):
            sys.exit(f"Failed. The events, the log and the stored experiments are in {directory}/round.")
        shutil.rmtree(directory)
        return
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A background job ignores these, and the workload would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    fault_run = FaultRun(arguments.confined_to, arguments.scenarios, arguments.faults, arguments.seed)
    try:
        fault_run.run_rounds()
    finally:
        if fault_run.cluster:
            fault_run.cluster.close()


if __name__ == "__main__":
    main()
