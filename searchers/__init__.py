"""Search spaces and search algorithms. Nothing here starts a process or depends on the tuner."""

from typing import TYPE_CHECKING

from searchers import sample as sample
from searchers.basic_variant import BasicVariantGenerator
from searchers.concurrency_limiter import ConcurrencyLimiter
from searchers.curve import CurveSearch
from searchers.optuna import OptunaSearch
from searchers.ranking import best_index, group_means, pareto_front
from searchers.repeater import TRIAL_INDEX, Repeater
from searchers.search import Search, Suggestion, create_searcher
from searchers.searcher import FINISHED, Searcher
from searchers.spaces.description import describe, difference
from searchers.spaces.domains import (
    Domain,
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from searchers.unsupported import UNSUPPORTED_SEARCHER_MODULES, alias_submodules, make_module_getattr

__all__ = [
    "FINISHED",
    "TRIAL_INDEX",
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "CurveSearch",
    "Domain",
    "OptunaSearch",
    "Repeater",
    "Search",
    "Searcher",
    "Suggestion",
    "best_index",
    "choice",
    "create_searcher",
    "describe",
    "difference",
    "grid_search",
    "group_means",
    "lograndint",
    "loguniform",
    "pareto_front",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]

alias_submodules(__name__, UNSUPPORTED_SEARCHER_MODULES)
if not TYPE_CHECKING:  # A type checker would accept every name.
    __getattr__ = make_module_getattr(
        __name__,
        {
            "HyperOptSearch": "OptunaSearch(), which is TPE too",
            "TuneBOHB": "OptunaSearch() with ASHAScheduler()",
            **dict.fromkeys(
                ("AxSearch", "BayesOptSearch", "HEBOSearch"),
                "OptunaSearch(sampler=optuna.samplers.GPSampler())",
            ),
            **dict.fromkeys(
                ("NevergradSearch", "ZOOptSearch"), "OptunaSearch(sampler=optuna.samplers.CmaEsSampler())"
            ),
        },
    )
