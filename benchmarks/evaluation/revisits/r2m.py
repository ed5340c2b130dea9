"""MemoryGain and NMR, from R2M-Bench (arXiv 2608.27328), as its released code computes them.

A distance is averaged over three sets of a video's frame pairs: revisits (R), other pairs as far apart in time (B), and
pairs a moment apart (S). MemoryGain is B - R, and NMR is mean(B - R) / mean(B - S) over the videos.

Departures: the revisits are those that a clip marks, not mined from its poses, and B and S have one pair for each.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from torch import Tensor

from ..scores import ClipScores, Distances

Pair = tuple[int, int]
_LEAST_RANGE = 1e-8
_SAME_VIEW = math.cos(math.radians(10))
_TIME_BINS = 10


def _baselines(revisits: Sequence[Pair], forward: np.ndarray, revisit: Pair) -> np.ndarray:
    """List the pairs [N, 2] that can stand for one revisit: about as far apart in time, and not near any return."""
    count, gap = len(forward), revisit[1] - revisit[0]
    slack, radius = max(10, round(0.3 * gap)), max(10, count // 20)
    gaps = np.arange(max(gap - slack, 1), gap + slack + 1)
    pairs = np.arange(count)[:, None, None] + np.outer(gaps, [0, 1])
    pairs = pairs[pairs[..., 1] < count]
    pairs = pairs[~np.isin(pairs, revisits).any(1)]
    pairs = pairs[(forward[pairs[:, 0]] * forward[pairs[:, 1]]).sum(1) < _SAME_VIEW]
    for other in revisits:
        pairs = pairs[np.abs(pairs - other).max(1) > radius]
    return pairs


def other_pairs(revisits: Sequence[Pair], rotations: Tensor, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Choose the baseline pairs and the short pairs of a video with cameras [F, 3, 3]. The first may be too few."""
    rng, count = np.random.default_rng(seed), len(rotations)
    baselines = []
    for first, again in revisits:
        pairs = _baselines(revisits, rotations[..., 2].numpy(), (first, again))
        if len(pairs):
            bins_apart = np.abs(pairs[:, 0] * _TIME_BINS // count - first * _TIME_BINS // count)
            gap_error = np.abs(pairs[:, 1] - pairs[:, 0] - (again - first))
            earlier, later = pairs[np.lexsort((rng.random(len(pairs)), gap_error, bins_apart))[0]].tolist()
            baselines.append((earlier, later))
    gaps = rng.integers(2, max(6, count // 50) + 1, len(revisits))
    starts = rng.integers(count - gaps)
    return baselines, list(zip(starts.tolist(), (starts + gaps).tolist()))


def _gain_and_nmr(videos: Sequence[Distances]) -> tuple[float, float]:
    gain = fmean(video.baseline - video.revisit for video in videos)
    return gain, gain / (fmean(video.baseline - video.short for video in videos) + _LEAST_RANGE)


def pooled(clips: Sequence[ClipScores]) -> dict[str, float]:
    """Give `NETWORK_gain` and `NETWORK_nmr` for each network that the clips were measured with.

    Each kind of return counts alike. A video in which near frames are no more alike than far ones is left out.
    """
    videos: dict[str, dict[str, list[Distances]]] = defaultdict(lambda: defaultdict(list))
    for clip in clips:
        for network, video in (clip.distances or {}).items():
            if video.baseline - video.short > _LEAST_RANGE:
                videos[network][video.kind].append(video)
    scores: dict[str, float] = {}
    for network, kinds in videos.items():
        gains, ratios = zip(*map(_gain_and_nmr, kinds.values()))
        scores |= {f"{network}_gain": fmean(gains), f"{network}_nmr": fmean(ratios)}
    return scores
