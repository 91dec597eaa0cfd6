"""Limits how many of a searcher's suggestions run concurrently."""

from typing import Any

from searchers.searcher import Config, Result, Searcher, validate_integer
from searchers.wrapper import SearcherWrapper


class ConcurrencyLimiter(SearcherWrapper):
    """Allows at most `max_concurrent` live trials. With `batch`, the next ones start when all have ended.

    A paused trial is not live, because it may be waiting for trials that have yet to be suggested.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        self.max_concurrent, self.batch = validate_integer(max_concurrent, "max_concurrent", 1), batch
        super().__init__(searcher)

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return the inner searcher's suggestion, or None while the limit is reached."""
        if (self._batch_size if self.batch else len(self._live_trial_ids)) >= self.max_concurrent:
            return None
        config = self._inner.suggest(trial_id)
        if isinstance(config, dict):
            self._add_live_trial(trial_id)
        return config

    def get_replay_data(self, trial_id: str) -> Any:
        return self._inner.get_replay_data(trial_id)

    def get_group(self, trial_id: str) -> int | None:
        return self._inner.get_group(trial_id)

    def replay(self, trial_id: str, config: Config, replay_data: Any) -> None:
        self._inner.replay(trial_id, config, replay_data)
        self._add_live_trial(trial_id)
        self.total = self._inner.total

    def reuse_trial(self, trial_id: str, config: Config, group: int | None) -> None:
        self._inner.reuse_trial(trial_id, config, group)
        self._add_live_trial(trial_id)
        self.total = self._inner.total

    def on_trial_complete(self, trial_id: str, result: Result | None = None, error: bool = False) -> None:
        self._remove_live_trial(trial_id)
        self._inner.on_trial_complete(trial_id, result, error)

    def on_pause(self, trial_id: str) -> None:
        self._remove_live_trial(trial_id)
        self._inner.on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self._add_live_trial(trial_id)
        self._inner.on_unpause(trial_id)

    def _reset_state(self) -> None:
        super()._reset_state()
        self.concurrency_limit = min(self.max_concurrent, self.concurrency_limit or self.max_concurrent)
        self._live_trial_ids: set[str] = set()
        self._batch_size = 0  # Trials that became live since none was.

    def _add_live_trial(self, trial_id: str) -> None:
        self._batch_size += trial_id not in self._live_trial_ids
        self._live_trial_ids.add(trial_id)

    def _remove_live_trial(self, trial_id: str) -> None:
        self._live_trial_ids.discard(trial_id)
        if not self._live_trial_ids:
            self._batch_size = 0
