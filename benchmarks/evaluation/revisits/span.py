"""For how long a model remembers, read from its consistency against the time out of view."""

import math
from collections.abc import Sequence
from statistics import fmean

import attrs
import numpy as np

from ..scores import PairScores

_REMEMBERS = 0.3
"""A lower consistency is within reach of tricks."""
_LEAST_PAIRS = 4
"""On each side of a fall, so that one bad clip is not taken for it."""


@attrs.frozen
class Span:
    """A time out of view. The consistency halves about there if it `falls`; if not, no longer time was tried."""

    frames: float
    seconds: float
    falls: bool


def _best_split(away: np.ndarray, scores: np.ndarray) -> int | None:
    """Find how many of the pairs, in order of time, come before the step down that fits them best."""
    splits = [n for n in range(_LEAST_PAIRS, len(away) - _LEAST_PAIRS + 1) if away[n - 1] < away[n]]
    return min(splits, key=lambda n: n * scores[:n].var() + (len(away) - n) * scores[n:].var(), default=None)


def _best_kind(pairs: Sequence[PairScores]) -> float:
    """Give the consistency of the kind of return that does best. If any still works, time is not the cause."""
    kinds = {pair.kind for pair in pairs}
    return max(fmean(pair.consistency for pair in pairs if pair.kind == kind) for kind in kinds)


def memory_span(pairs: Sequence[PairScores]) -> Span | None:
    """Read the span from the pairs of many clips. None is for a model that remembers at none of their times."""
    ordered = sorted(pairs, key=lambda pair: pair.away)
    away, scores = np.array([(pair.away, pair.consistency) for pair in ordered]).T
    split = _best_split(away, scores)
    if split and scores[:split].mean() >= max(_REMEMBERS, 2 * _best_kind(ordered[split:])):
        before, after = ordered[split - 1 : split + 1]
        return Span(math.sqrt(before.away * after.away), math.sqrt(before.seconds * after.seconds), falls=True)
    return Span(ordered[-1].away, ordered[-1].seconds, falls=False) if scores.mean() >= _REMEMBERS else None
