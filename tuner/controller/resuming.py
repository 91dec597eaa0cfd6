"""Compares a fit with the stored experiment that it resumes: refuses changed inputs, and extends the search."""

import base64
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import runtime
import searchers
from tuner.controller.inputs import (
    InputCollector,
    describe_change,
    find_changed_inputs,
    get_input_name,
    is_change_allowed,
)
from tuner.controller.plan import Plan
from tuner.core import records as r
from tuner.core.config import RunConfig, TuneConfig
from tuner.core.configs import describe_config
from tuner.core.state import ExperimentState
from tuner.core.trial import Trial
from tuner.storage.config_codec import ConfigCodec, RemovedOptionError
from tuner.storage.file_fingerprints import OUTPUT_FINGERPRINT
from tuner.storage.fingerprints import Fingerprinter, hash_text
from tuner.storage.format1.checksums import find_changed_checksums
from tuner.storage.journal import JournalReader, get_format1_python_version
from tuner.storage.pickles import PYTHON_VERSION, get_writer_version, to_minor_version
from tuner.storage.requests import HEARTBEAT_INTERVAL_S, read_heartbeat_time
from tuner.worker.trainable import BoundTrainable

_VARIABLE_PATTERN = re.compile(r"\b(grid_search|choice|sample_from|q?(log)?(uniform|randint)|q?randn)\(")
_EXTENSIBLE_SETTINGS = ("(order of the grids)", "(points_to_evaluate)", "(repeats)")
_MAX_LISTED_CHANGES = 20


def collect_inputs(
    trainable: BoundTrainable, space: Any, tune_config: TuneConfig, codec: ConfigCodec, launch_directory: str
) -> InputCollector:
    """Fingerprint everything but the search space's description that decides a trial's score."""
    collector = InputCollector(codec.fingerprinter, launch_directory)
    collector.add_callable(trainable)
    collector.add_space(codec)
    for key, value in _iter_parameters(space):
        if isinstance(value, str):
            collector.add_files(key, value)
        options = value["grid_search"] if isinstance(value, Mapping) else getattr(value, "categories", ())
        for option in options if isinstance(options, list | tuple) else ():
            if isinstance(option, str | os.PathLike):  # By value, since an extension shifts positions.
                collector.add_files(f"{key}[{hash_text(os.fsdecode(option))}]", option)
    for name in ("scheduler", "search_alg"):  # Trials that stopped at one max_t cannot compete with others.
        if hasattr(policy := getattr(tune_config, name), "max_t"):
            collector.inputs[f"setting:{name}.max_t"] = f"{float(policy.max_t or 'inf'):g}"
    collector.add_source_files()
    return collector


def _iter_parameters(space: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in space.items() if isinstance(space, Mapping) else ():
        if isinstance(value, Mapping) and "grid_search" not in value:
            yield from _iter_parameters(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def compute_space_digest(plan: Plan, space: Any, tune_config: TuneConfig, run_config: RunConfig) -> str:
    """Hash what decides which configs the search contains, including the values that its functions read."""
    collector = InputCollector(Fingerprinter(), "/")
    functions = {
        key: value["grid_search"] if isinstance(value, Mapping) else value.func
        for key, value in _iter_parameters(space)
        if isinstance(value, Mapping) or (isinstance(value, searchers.Domain) and hasattr(value, "func"))
    }
    for key, function in {**functions, "(constraint)": tune_config.constraint}.items():
        if callable(function):
            collector.add_callable(function, f"{key}.")
    options = [key for key, entry in plan.codec.objects_by_identity.items() if entry.is_option]
    allowed_names = sorted(run_config.allow_changed_inputs) if options else []
    parts = (plan.search.description, options, allowed_names, collector.function_hashes, collector.inputs)
    return hash_text(repr(parts))


class StoredExperiment:
    """What a resume compares with, gathered during the first pass over the journal."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.created: r.Created | None = None
        self.fits: list[r.FitStarted] = []
        self._configs: list[tuple[str, dict[str, Any], str | None]] = []
        self._removed_ids: set[str] = set()
        self._has_reports = False
        self._is_ended = True
        self._last_fit_time = 0.0
        self._start_counts: list[int] = []  # Of each stored trial, before the new fit.
        self._changed_code: list[str] = []

    def scan_records(self, records: Iterable[r.Record]) -> Iterator[r.Record]:
        """Pass `records` through, noting what the comparison needs."""
        for record in records:
            if type(record) is r.Reported:
                self._has_reports = True
            elif type(record) is r.Added:
                self._configs.append((record.trial, record.config, record.pickled))
            elif type(record) is r.Removed:
                self._removed_ids.add(record.trial)
            elif type(record) is r.Created:
                self.created = record
            elif type(record) is r.FitStarted:
                self.fits.append(record)
                self._is_ended = False
            if not self._is_ended:
                self._last_fit_time, self._is_ended = record.time, type(record) is r.FitEnded
            yield record

    def read_journal(self) -> None:
        """Scan the journal without locking it."""
        for _ in self.scan_records(JournalReader(self.directory)):
            pass

    @property
    def was_killed(self) -> bool:
        """Whether the latest fit has no `fit_ended` record."""
        return not self._is_ended

    @property
    def description(self) -> dict[str, str]:
        """The description of the latest fit's search space."""
        assert self.created
        return (self.fits[-1].space if self.fits else None) or self.created.space

    def configure_codec(self, codec: ConfigCodec, allowed_names: Iterable[str]) -> None:
        """Configure `codec` to read this experiment's configs."""
        codec.format1_python_version = get_format1_python_version(self.fits)
        codec.replaced_keys = set(allowed_names)

    def find_changed_inputs(self, collector: InputCollector) -> list[str]:
        """Return the keys of the inputs that differ from the latest fit's."""
        if not self.fits or (self._is_ended and not self._has_reports):
            return []  # Nothing was measured, as when every trial failed on a wrong path.
        old_inputs, new_inputs = self.fits[-1].inputs, collector.inputs
        return [
            key
            for key in find_changed_inputs(old_inputs, new_inputs)
            if not self._is_output(key, collector)
            # The trials that a searcher stopped at its max_t continue to a higher one.
            and not (key == "setting:search_alg.max_t" and float(new_inputs[key]) > float(old_inputs[key]))
        ]

    def get_recorded_inputs(self, collector: InputCollector) -> dict[str, str]:
        """Return the inputs for the new fit's record. A directory that was an output once remains one."""
        output_keys = [
            key for key in collector.directory_scans if self.fits and self._is_output(key, collector)
        ]
        return collector.inputs | dict.fromkeys(output_keys, OUTPUT_FINGERPRINT)

    def _is_output(self, key: str, collector: InputCollector) -> bool:
        """Return whether the input `key` names a log or a model that the search itself writes."""
        if path := collector.file_paths.get(key):
            return self._includes_time([os.path.getmtime(path)])
        if not (scan := collector.directory_scans.get(key)):
            return False
        old_inputs = self.fits[-1].inputs
        # A directory that did not exist when a fit with results began is one that the script creates.
        was_missing = (
            self._has_reports
            and key not in old_inputs
            and get_input_name(key) in map(get_input_name, old_inputs)
            and "[" not in key
        )
        return (
            was_missing
            or OUTPUT_FINGERPRINT in (old_inputs.get(key), scan.fingerprint)
            or self._includes_time(scan.modification_times)
        )

    def _includes_time(self, modification_times: Iterable[float]) -> bool:
        """Return whether any of `modification_times` is during the latest fit."""
        end_time = self._last_fit_time
        if not self._is_ended:
            end_time = max(end_time, read_heartbeat_time(self.directory) or 0) + 2 * HEARTBEAT_INTERVAL_S
        # File times come from a coarse clock, which lags by up to a scheduler tick.
        return any(self.fits[-1].time - 0.01 <= time <= end_time for time in modification_times)

    def check_compatible(
        self,
        plan: Plan,
        trainable: BoundTrainable,
        collector: InputCollector,
        seed: int | None,
        run: RunConfig,
    ) -> None:
        """Raise ValueError, naming each difference, unless old and new trials would measure the same thing."""
        assert self.created
        allowed_names = run.allow_changed_inputs
        changes = _find_space_conflicts(self.description, plan.search.description)
        if self.created.trainable != trainable.__name__:
            changes.append(f"the trainable: was {self.created.trainable}, now {trainable.__name__}")
        if seed not in (None, self.created.seed):
            changes.append(f"the seed: was {self.created.seed}, now {seed}")
        if changes:
            raise ValueError(
                _format_list(f"Cannot resume {self.directory}, because the search has changed:", changes)
                + "\nUndo the change, or give this run another name. To compare two values of a parameter, "
                "put both in a grid_search."
            )
        old_inputs = self.fits[-1].inputs if self.fits else {}
        changed_keys = self.find_changed_inputs(collector)
        if self._has_reports and all(fit.format == 1 for fit in self.fits):
            objects = {entry.location: entry.value for entry in plan.codec.space_objects}
            names = find_changed_checksums(self.created.checksums, trainable.parameters, objects)
            changed_keys = [f"{'setting' if name == 'param_space' else 'parameter'}:{name}" for name in names]
        if refused_keys := [key for key in changed_keys if not is_change_allowed(key, allowed_names)]:
            changes = [describe_change(key, old_inputs, collector.inputs) for key in refused_keys]
            names = list(dict.fromkeys(map(get_input_name, refused_keys)))
            raise ValueError(
                _format_list(f"Cannot resume {self.directory}, because its trials had other inputs:", changes)
                + "\nUndo the change (seed whatever is created at random), or give this run another name. If "
                f"it cannot affect a score, pass RunConfig(allow_changed_inputs={names[:_MAX_LISTED_CHANGES]})."
            )

    def classify_trials(self, plan: Plan, space_digest: str) -> tuple[int, list[str]]:
        """Return `adopted_count` and `excluded` for the new fit's record."""
        assert self.created
        configs, self._configs = self._configs, []
        last_fit = self.fits[-1] if self.fits else r.FitStarted(0.0)
        has_new_description = bool(searchers.difference(self.description, plan.search.description))
        is_same_space = (
            last_fit.space_digest == space_digest if last_fit.space_digest else not has_new_description
        )
        if is_same_space and self._removed_ids.issubset(last_fit.excluded):
            return last_fit.adopted_count, last_fit.excluded
        excluded_ids = []
        for trial_id, described, pickled in configs:
            try:
                config = None if trial_id in self._removed_ids else plan.codec.decode(described, pickled)
            except RemovedOptionError:
                config = None
            if config is None or not plan.search.contains_config(config):
                excluded_ids.append(trial_id)
            elif pickled and has_new_description:
                self._check_format1_config(config, described, pickled)
        return len(configs), excluded_ids

    def _check_format1_config(self, config: dict[str, Any], described: dict[str, Any], pickled: str) -> None:
        if not get_writer_version(base64.b64decode(pickled)) and repr(describe_config(config)) != repr(
            described
        ):
            raise ValueError(
                f"Cannot extend {self.directory}: format 1 refers to the objects in a grid or choice by position, "
                f"and those of the config {described} have moved. Add new values at the end of their list."
            )

    def get_code_version(self, code: Mapping[str, str]) -> str:
        """Return the version of an earlier fit that ran the same code, or else a new one."""
        versions = (fit.code_version for fit in reversed(self.fits) if not _find_changed_code(fit, code))
        return next(filter(None, versions), hash_text(repr(sorted(code.items())))[:8])

    def announce_resume(
        self, state: ExperimentState, plan: Plan, code: Mapping[str, str], run: RunConfig
    ) -> None:
        """After the replay: print what is reused and added, and warn of code that has changed."""
        if not self.created:
            return
        self._start_counts = [trial.num_starts for trial in state.trials]
        if run.verbose != 0 and not runtime.in_worker():
            for line in self._describe_resume(state, plan):
                print(line, flush=True)
        versions = {trial.code_version for trial in state.trials if trial.position and not trial.is_excluded}
        fits = (fit for fit in self.fits if fit.code_version in versions)
        self._changed_code = sorted({name for fit in fits for name in _find_changed_code(fit, code)})
        if self._changed_code:
            _warn_caller(
                f"The code has changed since trials of {self.directory} ran: {self._format_changed_code()}. "
                "They are kept, and the code_version column distinguishes them from new trials."
            )

    def list_started_trials(self, state: ExperimentState) -> list[Trial]:
        """Return the trials that the new fit has run."""
        counts = self._start_counts
        return [t for t in state.trials if t.index >= len(counts) or t.num_starts > counts[t.index]]

    def warn_if_scores_are_stale(self, state: ExperimentState) -> None:
        """After the fit: warn if the code has changed and no trial ran with it."""
        if self._changed_code and not self.list_started_trials(state):
            _warn_caller(
                f"Nothing was left to run, so these scores come from the old code of {self._format_changed_code()}. "
                "To train every config again, give the run another name, or leave out resume=True."
            )

    def _format_changed_code(self) -> str:
        return ", ".join(self._changed_code[:_MAX_LISTED_CHANGES])

    def _describe_resume(self, state: ExperimentState, plan: Plan) -> list[str]:
        trials = [trial for trial in state.trials if not trial.is_excluded]
        lines = []
        changes = searchers.difference(self.description, plan.search.description)
        if changes or (self.fits and state.fit.adopted_count != self.fits[-1].adopted_count):
            total = plan.search.total
            added = "the new configs" if total is None else f"up to {max(total - len(trials), 0)} new trials"
            lines.append(
                _format_list(
                    f"Extending {self.directory}: reusing {len(trials)} trials, adding {added}.", changes
                )
            )
            if outside_count := sum(trial.is_excluded and not trial.is_removed for trial in state.trials):
                lines.append(
                    f"{outside_count} trials are outside the search space: they stay stored, but are not ranked."
                )
        if failed_count := sum(trial.failure is not None for trial in trials):
            lines.append(
                f"{failed_count} trials failed earlier and are not run again. To retry them, add "
                "resume_errored=True (from their checkpoints) or restart_errored=True to RunConfig."
            )
        return lines


def _find_changed_code(fit: r.FitStarted, code: Mapping[str, str]) -> list[str]:
    # Functions are compared by bytecode, which differs between versions of Python.
    is_same_python = to_minor_version(fit.versions.get("python", "")) == PYTHON_VERSION
    names = (name for name in fit.code.keys() & code.keys() if is_same_python or not name.endswith("()"))
    return [name for name in names if fit.code[name] != code[name]]


def _warn_caller(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)),))


def _find_space_conflicts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the differences that are no extension: an added or removed parameter, or a changed constant."""

    def is_extensible(key: str) -> bool:
        if key not in old or key not in new:
            return key in _EXTENSIBLE_SETTINGS[:2]
        texts = (text for text in (old[key], new[key]) if not text.startswith(("'", '"')))
        return key in _EXTENSIBLE_SETTINGS or any(map(_VARIABLE_PATTERN.search, texts))

    old_settings, new_settings = (
        {k: v for k, v in side.items() if not is_extensible(k)} for side in (old, new)
    )
    return searchers.difference(old_settings, new_settings)


def _format_list(heading: str, lines: list[str]) -> str:
    remainder = [f"and {len(lines) - _MAX_LISTED_CHANGES} more"] if len(lines) > _MAX_LISTED_CHANGES else []
    return "\n  ".join([heading, *lines[:_MAX_LISTED_CHANGES], *remainder])
