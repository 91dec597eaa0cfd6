"""The tuner's exceptions, and the text that several error messages share."""

import importlib
from collections.abc import Iterable
from typing import Any


class TuneError(Exception):
    """An experiment could not be run, resumed or read."""


class TrialError(TuneError):
    """A trial's error, rebuilt from the text in the journal."""


def format_suggestion(name: str, valid_names: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return " Did you mean ...?" with the valid name most similar to `name`, or "" if none is similar."""
    import difflib

    matches = difflib.get_close_matches(str(name), list(valid_names), n=1, cutoff=min_similarity)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import a module of the optional dependency group `extra`, which `feature` requires."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{feature} needs {error.name}: pip install 'nestune[{extra}]'") from None
