"""A search as a scikit-learn estimator."""

import copy
import tempfile
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.model_selection import ParameterGrid, check_cv
from sklearn.model_selection._search import BaseSearchCV
from sklearn.model_selection._validation import (
    _fit_and_score,
    _insert_error_scores,
    _warn_or_raise_about_fit_failures,
)
from sklearn.utils import indexable

import searchers
from tuner.core.config import RunConfig, TuneConfig
from tuner.tuner import Tuner
from tuner.worker.trainable import with_parameters

__all__ = ["SearchCV"]

_SPLITS_KEY = "splits"


class SearchCV(BaseSearchCV):  # type: ignore[misc]
    """Cross-validates each config in a trial, and has the attributes and methods of `GridSearchCV`.

    Args:
        estimator: The estimator or pipeline to tune.
        param_grid: A dict from parameter names to search spaces, lists or SciPy distributions, or a list of such
            dicts. A list is a grid, or a choice if `search_alg` is set.
        num_samples: Draws for each point of the grid.
        search_alg: A searcher, such as `CurveSearch()`.
        n_jobs: The most concurrent trials; by default one for each CPU.
        random_state: An integer seed for the search and its trials.
        run_config: Where to store the experiment. By default it is not kept.

    The other arguments are those of `GridSearchCV`. After `fit`, `results_` is the `ResultGrid` if `run_config` is set.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        num_samples: int = 1,
        search_alg: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        random_state: int | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        super().__init__(
            estimator,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.param_grid, self.num_samples, self.search_alg = param_grid, num_samples, search_alg
        self.random_state, self.run_config = random_state, run_config

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Run the search, then refit the best config on all data. `params` are routed as in `GridSearchCV`."""
        scorers, refit_metric = self._get_scorers()
        X, y = indexable(X, y)
        routed_params = self._get_routed_params_for_fit(params)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        splits = list(splitter.split(X, y, **routed_params.splitter.split))
        self.n_splits_ = len(splits)
        self.scorer_ = getattr(scorers, "_scorers", scorers)
        candidates, evaluations = self._run_trials(X, y, splits, scorers, refit_metric, routed_params)
        self.multimetric_ = any(isinstance(split["test_scores"], dict) for split in evaluations)
        if self.multimetric_ and callable(self.scoring):
            self._check_refit_for_multimetric(
                next(s["test_scores"] for s in evaluations if not s["fit_error"])
            )
            refit_metric = self.refit
        _warn_or_raise_about_fit_failures(evaluations, self.error_score)
        _insert_error_scores(evaluations, self.error_score)
        self.cv_results_ = self._format_results(candidates, len(splits), evaluations)
        if self.refit or not self.multimetric_:
            self.best_index_ = self._select_best_index(self.refit, refit_metric, self.cv_results_)
            self.best_params_ = candidates[self.best_index_]
            if not callable(self.refit):
                self.best_score_ = self.cv_results_[f"mean_test_{refit_metric}"][self.best_index_]
        if self.refit:
            start_time = time.perf_counter()
            self.best_estimator_ = _configure_estimator(self.estimator, self.best_params_)
            self.best_estimator_.fit(*([X] if y is None else [X, y]), **routed_params.estimator.fit)
            self.refit_time_ = time.perf_counter() - start_time
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_
        return self

    def _run_trials(
        self, X: Any, y: Any, splits: list[Any], scorers: Any, refit_metric: Any, routed_params: Any
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the configs, and the evaluation of each on each split."""
        metric = self.refit if isinstance(self.refit, str) else refit_metric
        options = {
            "scorer": scorers,
            "fit_params": routed_params.estimator.fit,
            "score_params": routed_params.scorer.score,
            "error_score": self.error_score,
            "return_train_score": self.return_train_score,
        }
        trainable = with_parameters(
            cross_validate_config,
            estimator=self.estimator,
            X=X,
            y=y,
            splits=splits,
            metric=metric,
            options=options,
        )
        tune_config = TuneConfig(
            metric="score",
            mode="max",
            num_samples=self.num_samples,
            search_alg=copy.deepcopy(self.search_alg),
            max_concurrent_trials=self.n_jobs if self.n_jobs and self.n_jobs > 0 else None,
            seed=self.random_state,
        )
        with tempfile.TemporaryDirectory() as directory:
            run_config = self.run_config or RunConfig(
                storage_path=directory, verbose=min(self.verbose, 2), chdir=False
            )
            results = Tuner(
                trainable, self._build_space(), tune_config=tune_config, run_config=run_config
            ).fit()
        if self.run_config:
            self.results_ = results
        if results.errors:
            raise getattr(results.errors[0], "cause", results.errors[0])
        if not all(_SPLITS_KEY in result.metrics for result in results):
            raise KeyboardInterrupt  # The fit returned partial results.
        evaluations = [split for result in results for split in result.metrics[_SPLITS_KEY]]
        return [dict(reversed(result.config["params"].items())) for result in results], evaluations

    def _build_space(self) -> dict[str, Any]:
        grids = [self.param_grid] if isinstance(self.param_grid, Mapping) else list(self.param_grid)
        # Reversed, because a grid's first key varies fastest, and ParameterGrid's last.
        spaces = [
            {name: self._to_domain(name, grid[name]) for name in sorted(grid, reverse=True)} for grid in grids
        ]
        if len(spaces) == 1:
            return {"params": spaces[0]}
        return {"params": (searchers.choice if self.search_alg else searchers.grid_search)(spaces)}

    def _to_domain(self, name: str, values: Any) -> Any:
        if isinstance(values, searchers.Domain) or (isinstance(values, Mapping) and "grid_search" in values):
            return values
        if hasattr(values, "rvs"):
            return searchers.sample_from(lambda: values.rvs(random_state=np.random.randint(2**31)))
        ParameterGrid({name: values})  # Raises scikit-learn's error for what is not a list of values.
        return (searchers.choice if self.search_alg else searchers.grid_search)(list(values))


def cross_validate_config(
    config: dict[str, Any],
    estimator: Any,
    X: Any,
    y: Any,
    splits: list[Any],
    metric: Any,
    options: dict[str, Any],
) -> dict[str, Any]:
    """The trainable: return the mean of `metric`, and the evaluation on each split."""
    evaluations = [
        _fit_and_score(
            clone(estimator),
            X,
            y,
            train=train,
            test=test,
            parameters=config["params"],
            verbose=0,
            return_times=True,
            **options,
        )
        for train, test in splits
    ]
    scores = [evaluation["test_scores"] for evaluation in evaluations]
    scores = [
        score.get(metric, next(iter(score.values()))) if isinstance(score, dict) else score
        for score in scores
    ]
    return {"score": float(np.mean(scores)), _SPLITS_KEY: evaluations}


def _configure_estimator(estimator: Any, parameters: dict[str, Any]) -> Any:
    return clone(estimator).set_params(**clone(parameters, safe=False))
