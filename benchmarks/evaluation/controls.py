"""Rows that need no training. Each gives the frames from a clip's mark on, at the codec's size."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat

import attrs
import torch
from scipy.spatial import KDTree
from torch import Tensor

from memops import Codec
from memops.interfaces import Size
from memops.scale import Ruler

from ..datasets import video
from ..datasets.clip import Clip
from .warp import Views

_METRES_FOR_60_DEGREES = 4.0
"""For `nearest`, moving this far counts as much as that turn."""


def context_mean(clip: Clip, size: Size | None) -> Tensor:
    """The uint8 average [H, W, 3] of the frames before the mark."""
    total = torch.zeros(*(size or clip.footage.info.size), 3, dtype=torch.int32)
    for frame in clip.pixels(size, 0, clip.mark):
        total += frame
    return (total / clip.mark).round().byte()


def frozen(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    (last,) = clip.pixels(codec.size, clip.mark - 1, clip.mark)
    return repeat(last, count)


def mean(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    return repeat(context_mean(clip, codec.size), count)


def nearest(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    positions = clip.cameras.positions[0] / _METRES_FOR_60_DEGREES
    points = torch.cat([positions, clip.cameras.rotations[0, ..., 2]], 1).numpy()
    _, picks = KDTree(points[: clip.mark]).query(points[clip.mark : clip.mark + count])
    with video.spilled(clip.pixels(codec.size, 0, clip.mark)) as frame:
        yield from map(frame, picks)


def warp(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    with video.spilled(clip.pixels(codec.size, 0, clip.mark)) as frame:
        yield from Views(clip.cameras, clip.mark, frame).warped(count)


def round_trip(clip: Clip, count: int, codec: Codec) -> Iterator[Tensor]:
    def padded() -> Iterator[Tensor]:
        for frame in clip.pixels(codec.size, 0, clip.mark + count):
            yield frame
        yield from repeat(frame, codec.stride - 1)

    return islice(codec.decode(codec.encode(padded())), clip.mark, clip.mark + count)


@attrs.frozen
class Control:
    """A memory should beat every control but the one that `sees_truth`.

    Only those that suit `one_image` run on clips that have a start image and no true video.
    """

    predict: Callable[[Clip, int, Codec], Iterator[Tensor]]
    about: str
    sees_truth: bool = False
    one_image: bool = False

    def frames(self, clip: Clip, count: int, codec: Codec, pace: float | None) -> Iterator[Tensor]:
        """Predict `count` frames, with the poses put into metres as a model's are. `pace` is `model.pace`."""
        context, future = clip.cameras.take(slice(clip.mark)), clip.cameras.take(slice(clip.mark, None))
        ruler = Ruler(pace).after(context).after(future)
        return self.predict(attrs.evolve(clip, cameras=ruler.cameras(clip.cameras)), count, codec)


CONTROLS = {
    "frozen": Control(frozen, "the last context frame", one_image=True),
    "mean": Control(mean, "the average of the context"),
    "nearest": Control(nearest, "the context frame nearest in pose"),
    "warp": Control(warp, "the nearest context frames, pasted on one plane", one_image=True),
    "codec": Control(round_trip, "the truth, encoded and decoded: the best that a model could do", sees_truth=True),
}
