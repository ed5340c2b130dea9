"""Rows that need no training. Each gives the frames from a clip's mark on, at the codec's size."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat

import torch
from scipy.spatial import KDTree
from torch import Tensor

from memops import Codec

from ..datasets import video
from ..datasets.clip import Clip

_METRES = 4.0
"""For `nearest`, moving this far counts as much as turning by 60°."""


def frozen(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    """the last context frame"""
    (last,) = clip.pixels(codec.size, clip.mark - 1, clip.mark)
    return repeat(last, count)


def mean(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    """the average of the context"""
    total = torch.zeros(*codec.size, 3, dtype=torch.int32)
    for frame in clip.pixels(codec.size, 0, clip.mark):
        total += frame
    return repeat((total / clip.mark).round().byte(), count)


def nearest(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    """the context frame nearest in pose"""
    points = torch.cat([clip.cameras.positions[0] / _METRES, clip.cameras.rotations[0, ..., 2]], 1).numpy()
    picks = KDTree(points[: clip.mark]).query(points[clip.mark : clip.mark + count])[1]
    with video.spilled(clip.pixels(codec.size, 0, clip.mark)) as frame:
        yield from map(frame, picks)


def round_trip(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    """the truth, encoded and decoded: the best that a model could do"""

    def padded() -> Iterator[Tensor]:
        for frame in clip.pixels(codec.size, 0, clip.mark + count):
            yield frame
        yield from repeat(frame, codec.stride - 1)

    return islice(codec.decode(codec.encode(padded())), clip.mark, clip.mark + count)


CONTROLS: dict[str, Callable[[Clip, int, Codec], Iterator[Tensor]]] = {
    "frozen": frozen,
    "mean": mean,
    "nearest": nearest,
    "codec": round_trip,
}
