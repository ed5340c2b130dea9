"""95% intervals for a mean over clips and training seeds."""

import math

import attrs
import numpy as np
from scipy.special import stdtrit

FEWEST_CLIPS = 5
"""With fewer, an interval rests wholly on the scores being normal, so none is given."""
_UPPER_QUANTILE = 0.975


@attrs.frozen
class Interval:
    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def _variance_from_seeds(scores: np.ndarray) -> float:
    """Estimate what the seeds' own effects add to the variance of the mean of `scores` [seeds, clips].

    The part of their disagreement that changes from clip to clip is left out, since the clips' variance holds it.
    """
    seeds, clips = scores.shape
    by_seed = scores.mean(1, keepdims=True)
    residuals = scores - by_seed - scores.mean(0) + scores.mean()
    from_clips = np.square(residuals).sum() / ((seeds - 1) * (clips - 1) * clips)
    return max(by_seed.var(ddof=1) - from_clips, 0) / seeds


def _of_sum(terms: list[np.ndarray]) -> Interval:
    """Give the interval of a sum of means, each over its own seeds and the same clips."""
    by_clip = np.sum([term.mean(0) for term in terms], 0)
    mean, clips = float(by_clip.mean()), len(by_clip)
    if clips < FEWEST_CLIPS:
        return Interval(mean)
    sources = [(by_clip.var(ddof=1) / clips, clips - 1)]
    sources += [(_variance_from_seeds(term), len(term) - 1) for term in terms if len(term) > 1]
    variances, freedoms = np.array(sources).T
    if not variances.any():
        return Interval(mean, mean, mean)
    # Cochran's rule weighs each source's t by its variance. With three seeds, Welch's covers as little as 92%.
    quantile = np.average(stdtrit(freedoms, _UPPER_QUANTILE), weights=variances)
    reach = float(quantile) * math.sqrt(variances.sum())
    return Interval(mean, mean - reach, mean + reach)


def interval(scores: np.ndarray, minus: np.ndarray | None = None) -> Interval:
    """Give Student's interval for the mean of `scores` [seeds, clips], or for its paired difference from another's."""
    if minus is None:
        return _of_sum([scores])
    # Rows of one seed train on the same samples, so seeds are paired too where they can be.
    return _of_sum([scores - minus] if len(scores) == len(minus) else [scores, -minus])
