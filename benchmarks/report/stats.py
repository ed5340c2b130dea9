"""Paired bootstrap intervals over clips, and over seeds where there are several."""

import functools
from collections.abc import Mapping

import attrs
import numpy as np

DRAWS = 4000
FEWEST_CLIPS = 5
"""With fewer, a bootstrap interval is far too narrow, so none is given."""


@attrs.frozen
class Interval:
    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


@functools.lru_cache(maxsize=8)
def _resamplings(count: int, stream: int) -> np.ndarray:
    """[DRAWS, count]: each item's share of each resampling."""
    return np.random.default_rng(stream).multinomial(count, np.full(count, 1 / count), DRAWS) / count


class Bootstrap:
    """Over each row's scores [seeds, clips]. All rows are resampled on the same clips, which pairs them."""

    def __init__(self, scores: Mapping[str, np.ndarray]) -> None:
        self.scores, self.draws = scores, {}
        for name, values in scores.items():
            seeds, clips = values.shape
            by_clip, by_seed = _resamplings(clips, stream=0), _resamplings(seeds, stream=1)
            self.draws[name] = (by_seed @ values * by_clip).sum(1)

    def interval(self, name: str, minus: str | None = None) -> Interval:
        """The 95% percentile interval of a row's mean, or of its difference from another's."""
        mean, draws = self.scores[name].mean(), self.draws[name]
        if minus is not None:
            mean, draws = mean - self.scores[minus].mean(), draws - self.draws[minus]
        if self.scores[name].shape[1] < FEWEST_CLIPS:
            return Interval(float(mean))
        return Interval(float(mean), *np.quantile(draws, [0.025, 0.975]).tolist())

    def winner(self, names: list[str], higher: bool) -> str | None:
        """The best of several rows, if its interval against each of the others excludes zero."""
        if len(names) < 2:
            return None
        best = (max if higher else min)(names, key=lambda name: self.scores[name].mean())
        return best if all(self.interval(best, name).excludes_zero for name in names if name != best) else None
