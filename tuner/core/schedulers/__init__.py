"""Trial schedulers: early stopping, pausing and population based training."""

from typing import TYPE_CHECKING, Any

from searchers.unsupported import alias_submodules, make_module_getattr
from tuner.core.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from tuner.core.schedulers.base import FIFOScheduler, TrialScheduler
from tuner.core.schedulers.hyperband import HyperBandScheduler
from tuner.core.schedulers.median_stopping_rule import MedianStoppingRule
from tuner.core.schedulers.pbt import PopulationBasedTraining

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "TrialScheduler",
    "create_scheduler",
]

alias_submodules(__name__, ("hb_bohb", "pb2", "resource_changing_scheduler"))
if not TYPE_CHECKING:
    __getattr__ = make_module_getattr(
        __name__,
        {
            "HyperBandForBOHB": "ASHAScheduler() with OptunaSearch()",
            "PB2": "PopulationBasedTraining",
            "PopulationBasedTrainingReplay": "the schedule in ResultGrid.history()",
            "ResourceChangingScheduler": "with_resources() with a function of the config",
        },
    )

_SCHEDULERS_BY_NAME: dict[str, type[TrialScheduler]] = {
    "fifo": FIFOScheduler,
    "asha": ASHAScheduler,
    "async_hyperband": ASHAScheduler,
    "asynchyperband": ASHAScheduler,
    "hyperband": HyperBandScheduler,
    "median_stopping_rule": MedianStoppingRule,
    "medianstopping": MedianStoppingRule,
    "pbt": PopulationBasedTraining,
}


def create_scheduler(scheduler: str, **options: Any) -> TrialScheduler:
    """Return the scheduler named `scheduler`, constructed with `options`."""
    if scheduler.lower() not in _SCHEDULERS_BY_NAME:
        raise ValueError(f"There is no scheduler {scheduler!r}. Use one of {list(_SCHEDULERS_BY_NAME)}.")
    return _SCHEDULERS_BY_NAME[scheduler.lower()](**options)
