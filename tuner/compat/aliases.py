"""Resolves Ray's module paths, below `tuner` and below `ray`, to the modules that implement them."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SCHEDULER_MODULES = (
    "async_hyperband", "hb_bohb", "hyperband", "median_stopping_rule", "pb2", "pbt", "resource_changing_scheduler",
    "trial_scheduler",
)  # fmt: skip
_SEARCHER_MODULES = (
    "ax", "basic_variant", "bayesopt", "bohb", "concurrency_limiter", "hebo", "hyperopt", "nevergrad", "optuna",
    "repeater", "sample", "searcher", "zoopt",
)  # fmt: skip
_INTEGRATIONS = ("keras", "lightgbm", "pytorch_lightning", "xgboost")

# By path below `tuner` or `ray.tune`. A namespace that only has submodules maps to this package.
_TUNER_ALIASES = {
    "air": "tuner.compat.air",
    "air.config": "tuner.compat.air",
    "air.constants": "tuner.compat.result_keys",
    "air.integrations": "tuner.compat",
    "air.integrations.mlflow": "tuner.integration.loggers.mlflow",
    "air.integrations.wandb": "tuner.integration.loggers.wandb",
    "air.session": "tuner.compat.session",
    "analysis": "tuner.results.analysis",
    "callback": "tuner",
    "error": "tuner.errors",
    "execution": "tuner.compat",
    "execution.placement_groups": "tuner",
    "experiment": "tuner",
    "experiment.trial": "tuner",
    "integration.sklearn": "tuner.search_cv",
    "logger.tensorboardx": "tuner.logger",
    "progress_reporter": "tuner",
    "registry": "tuner",
    "result": "tuner.compat.result_keys",
    "result_grid": "tuner",
    "train": "tuner.compat.train",
    "train.huggingface": "tuner.compat",
    "train.huggingface.transformers": "tuner.integration.transformers",
    "trainable": "tuner",
    "tune_config": "tuner",
    "utils": "tuner.compat.utils",
    "utils.util": "tuner.compat.utils",
    **{f"schedulers.{name}": "tuner.schedulers" for name in _SCHEDULER_MODULES},
    **{f"search.{name}": f"searchers.{name}" for name in _SEARCHER_MODULES},
}
_ALIASES = {
    **{f"tuner.{path}": target for path, target in _TUNER_ALIASES.items()},
    **{f"ray.tune.{path}": target for path, target in _TUNER_ALIASES.items()},
    **{
        f"ray.{path}": target
        for path, target in _TUNER_ALIASES.items()
        if path.split(".")[0] in ("air", "train")
    },
    **{
        f"ray.tune.{name}": f"tuner.{name}"
        for name in ("integration", "logger", "schedulers", "search", "stopper", "tuner")
    },
    **{f"ray.tune.integration.{name}": f"tuner.integration.{name}" for name in _INTEGRATIONS},
    **{
        f"ray.{name}": f"runtime.{name}"
        for name in ("actor", "cloudpickle", "exceptions", "util", "util.actor_pool", "util.queue")
    },
    "ray.runtime_context": "runtime",
    "ray.tune": "tuner",
}
_REPLACEMENTS = {
    "ray.train.torch": " For a multi-process trial, use tune.make_distributed.",
    "ray.train.lightning": " Use tune.make_distributed with ray.tune.integration.pytorch_lightning.",
}
_RAY_DIRECTORY = os.path.join(os.path.dirname(__file__), "ray_path")


class AliasFinder:
    """An import finder and loader. Each alias is a module of its own that forwards attribute lookups."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of an alias. Raise for any other submodule of nestune's `ray`."""
        is_below_ray = name.startswith("ray.")
        if is_below_ray and not _is_ray_aliased():
            return None
        if name in _ALIASES:
            return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]
        if is_below_ray:
            message = f"`ray` is nestune here, which has no module {name}.{_REPLACEMENTS.get(name, '')}"
            raise ModuleNotFoundError(message, name=name if name not in _REPLACEMENTS else None)
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Use the default module type."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """Make `module` forward to its target."""
        forward_attributes(module, importlib.import_module(_ALIASES[module.__name__]))


def forward_attributes(alias: ModuleType, target: ModuleType) -> None:
    """Resolve each attribute that `alias` lacks to a submodule alias, or else to that of `target`."""

    def get_attribute(name: str) -> Any:
        if f"{alias.__name__}.{name}" in _ALIASES:
            return importlib.import_module(f"{alias.__name__}.{name}")
        if name.startswith("__") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        return getattr(target, name)

    vars(alias).update(__getattr__=get_attribute, __dir__=lambda: dir(target), __doc__=target.__doc__)


def _is_ray_aliased() -> bool:
    return str(getattr(sys.modules.get("ray"), "__file__", "")).startswith(_RAY_DIRECTORY)


def install_ray_alias() -> None:
    """Make `import ray` and its submodules resolve to nestune, here and in workers, even if Ray is installed.

    Call it before any import of `ray`, also by a library.
    """
    if "ray" in sys.modules and not _is_ray_aliased():
        raise RuntimeError(
            "Ray is already imported. Call tuner.install_ray_alias() before the imports that load it, "
            "or start the script with `nestune run-ray SCRIPT`."
        )
    # Through sys.path, which workers and spawned children inherit.
    if _RAY_DIRECTORY not in sys.path:
        sys.path.insert(0, _RAY_DIRECTORY)
