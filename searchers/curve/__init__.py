"""`CurveSearch`, which proposes, pauses and promotes trials from their learning curves."""

from searchers.curve.curve_search import CurveSearch

__all__ = ["CurveSearch"]
