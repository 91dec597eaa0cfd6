"""Lets one searcher, scheduler or stopper object serve many fits."""

import copy
from typing import Self


class Reusable:
    """A mixin for objects that begin each fit by replacing their state."""

    def copy_for_fit(self) -> Self:
        """Return a shallow copy, so that fits in several threads are isolated.

        This object shares the attributes of the latest copy, so users can inspect it after a fit.
        """
        fit_copy = object.__new__(type(self))
        self.__dict__ = fit_copy.__dict__ = copy.copy(self.__dict__)
        return fit_copy
