"""Migrates a format 1 `tuner.pkl`, which holds the module paths and private attributes of nestune 0.1.

Each built-in object is rebuilt by calling its public constructor, so nothing here depends on today's
private names. The tables below describe nestune 0.1 and never change.
"""

import ast
import pickle
import pkgutil
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from tuner.storage.pickles import OptionUnpickler

type _State = dict[str, Any]
type _Arguments = dict[str, Any]


class _InertObject:
    """Holds the stored attributes of an internal class."""

    class_name: ClassVar[str]

    def __init__(self, *_: Any) -> None:
        pass

    def __new__(cls, *_: Any) -> _InertObject:
        return super().__new__(cls)


def _pick_arguments(state: _State, names: str, **attributes: str) -> _Arguments:
    """Read each argument in `names` from the attribute `_<name>`, and the others from the given attributes."""
    return {name: state[f"_{name}"] for name in names.split()} | {k: state[v] for k, v in attributes.items()}


def _convert_scheduler(state: _State, names: str, **attributes: str) -> _Arguments:
    metric, mode = state["_own"]
    return {"metric": metric, "mode": mode, **_pick_arguments(state, f"time_attr {names}", **attributes)}


def _convert_asha(state: _State) -> _Arguments:
    arguments = _convert_scheduler(state, "max_t reduction_factor stop_last_trials", brackets="_num_brackets")
    return arguments | {"grace_period": state["_milestones"][0]}


def _convert_pbt(state: _State) -> _Arguments:
    return _convert_scheduler(
        state,
        "log_config require_attrs synch",
        perturbation_interval="_interval",
        burn_in_period="_burn_in",
        quantile_fraction="_fraction",
    ) | _pick_arguments(
        dict(vars(state["_mutations"])),
        "resample_probability",
        hyperparam_mutations="_tree",
        perturbation_factors="_factors",
        custom_explore_fn="_custom",
    )


def _convert_optuna(state: _State) -> _Arguments:
    arguments = _pick_arguments(
        state, "space study_name storage seed", metric="_own_metric", mode="_own_mode"
    )
    if wrapper := state["_sampler"]:
        arguments["sampler"] = wrapper._bare
        for name in wrapper._locks:
            setattr(wrapper._bare, name, threading.Lock())
    if evaluated := state["_known"]:
        arguments["evaluated_rewards"] = [reward for _, reward in evaluated]
    return arguments | {"points_to_evaluate": [point for point, _ in evaluated] or state["_points"] or None}


def _convert_reporter(state: _State) -> _Arguments:
    return {
        **_pick_arguments(
            state,
            "",
            metric_columns="_metrics",
            parameter_columns="_parameters",
            max_error_rows="_most_errors",
            max_report_frequency="_every_s",
            print_intermediate_tables="_tables",
        ),
        **dict(zip(("infer_limit", "max_progress_rows", "max_column_length"), state["_shape"], strict=True)),
        **dict(zip(("metric", "mode"), state["_ranking"], strict=True)),
    }


# Today's public name of each class, with the function that derives its arguments from its stored attributes.
# The key "*" holds positional arguments. Base classes come last, and have no function.
_PUBLIC_CLASSES: dict[str, Callable[[_State], _Arguments] | None] = {
    "tuner:TuneConfig": dict,
    "tuner:RunConfig": dict,
    "tuner:CheckpointConfig": dict,
    "tuner:FailureConfig": dict,
    "tuner:SyncConfig": dict,
    "tuner.schedulers:AsyncHyperBandScheduler": _convert_asha,
    "tuner.schedulers:HyperBandScheduler": lambda state: _convert_scheduler(
        state, "max_t stop_last_trials", reduction_factor="_factor"
    ),
    "tuner.schedulers:MedianStoppingRule": lambda state: _convert_scheduler(
        state, "grace_period min_time_slice hard_stop", min_samples_required="_peers_needed"
    ),
    "tuner.schedulers:PopulationBasedTraining": _convert_pbt,
    "tuner.stopper:FunctionStopper": lambda state: _pick_arguments(state, "function"),
    "tuner.stopper:MaximumIterationStopper": lambda state: _pick_arguments(state, "max_iter"),
    "tuner.stopper:TimeoutStopper": lambda state: {"timeout": state["_seconds"]},
    "tuner.stopper:TrialPlateauStopper": lambda state: _pick_arguments(
        state, "metric std num_results grace_period mode", metric_threshold="_threshold"
    ),
    "tuner.stopper:ExperimentPlateauStopper": lambda state: _pick_arguments(
        state, "metric std top mode patience"
    ),
    "tuner.stopper:CombinedStopper": lambda state: {"*": state["_given"]},
    "searchers:BasicVariantGenerator": lambda state: {
        "points_to_evaluate": state["_points"] or None,
        "max_concurrent": state["max_concurrent"] or 0,
        "constant_grid_search": state["_constant"],
        "random_state": state["_own_seed"],
    },
    "searchers:ConcurrencyLimiter": lambda state: _pick_arguments(
        state, "", searcher="searcher", max_concurrent="_limit", batch="batch"
    ),
    "searchers:Repeater": lambda state: {name: state[name] for name in ("searcher", "repeat", "set_index")},
    "searchers:OptunaSearch": _convert_optuna,
    "tuner:CLIReporter": _convert_reporter,
    "tuner:JupyterNotebookReporter": _convert_reporter,
    "tuner.logger:TBXLoggerCallback": lambda state: {},
    "tuner.logger:MLflowLoggerCallback": lambda state: {k: v for k, v in state.items() if k != "_sessions"},
    **dict.fromkeys(
        [
            "tuner.logger:CSVLoggerCallback",
            "tuner.logger:JsonLoggerCallback",
            "tuner.logger:LoggerCallback",
            "tuner.schedulers:FIFOScheduler",
            "tuner.schedulers:TrialScheduler",
            "tuner.stopper:NoopStopper",
            "tuner:Callback",
            "tuner:Checkpoint",
            "tuner:PlacementGroupFactory",
            "tuner:ProgressReporter",
            "tuner:Searcher",
            "tuner:Stopper",
            "tuner:Trainable",
        ]
    ),
}
_PUBLIC_NAMES = {public_name.partition(":")[2]: public_name for public_name in _PUBLIC_CLASSES}


def _create_domain(class_name: str, state: _State) -> Any:
    if class_name == "Categorical":
        return pkgutil.resolve_name("searchers:choice")(state["categories"])
    if class_name == "Function":
        return pkgutil.resolve_name("searchers:sample_from")(state["func"])
    name, _, arguments = state["spelling"].partition("(")  # Such as "quniform(0, 1, 0.1)".
    return pkgutil.resolve_name(f"searchers:{name}")(*ast.literal_eval(f"({arguments}"))


class Format1Unpickler(OptionUnpickler):
    """Loads one option of a format 1 `tuner.pkl`."""

    dispatch: ClassVar[dict[int, Any]] = OptionUnpickler.dispatch.copy()
    memo: dict[int, Any]
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        """Return today's equivalent of a global that format 1 refers to."""
        if module.partition(".")[0] not in ("tuner", "searchers"):
            return super().find_class(module, name)
        if name in _PUBLIC_NAMES:
            return pkgutil.resolve_name(_PUBLIC_NAMES[name])
        return type(name, (_InertObject,), {"class_name": f"{module}.{name}"})

    def _load_build(self) -> None:
        """Replace the BUILD opcode, which would copy the stored attributes into today's objects."""
        instance, state = self.stack[-2:]
        if isinstance(instance, _InertObject) and instance.class_name.startswith("searchers.spaces.domains."):
            domain = _create_domain(type(instance).__name__, state)
            self.stack[-2:] = [domain]
            self.memo.update({key: domain for key, value in self.memo.items() if value is instance})
            return
        for base in type(instance).__mro__:
            is_built_in = base.__module__.partition(".")[0] in ("tuner", "searchers")
            if is_built_in and (convert := _PUBLIC_CLASSES.get(_PUBLIC_NAMES.get(base.__name__, ""))):
                self.stack.pop()
                if base is not type(instance):
                    vars(instance).update(state)  # The attributes that the user's subclass added.
                arguments = convert(state)
                base.__init__(instance, *arguments.pop("*", ()), **arguments)  # type: ignore[misc]
                return
        OptionUnpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch[pickle.BUILD[0]] = _load_build
