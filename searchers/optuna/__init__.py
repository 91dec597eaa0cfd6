"""Optuna's samplers as a searcher. Optuna itself is imported on first use."""

from searchers.optuna.optuna_search import OptunaSearch

__all__ = ["OptunaSearch"]
