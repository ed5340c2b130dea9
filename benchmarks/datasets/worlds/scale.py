"""`scale`: each clip gives its poses and depths in a unit of its own, as structure from motion does."""

from collections.abc import Iterator

import attrs
from torch import Tensor

from memops.config import between
from memops.interfaces import Size

from ...provenance.fingerprints import fingerprint
from ..base import ClipOptions
from ..clip import Clip
from ..video import VideoInfo
from .focus import focused, seen_before
from .rendering import Rendering
from .world import VERSION, RoomVariant


@attrs.frozen(slots=False)
class ScaleConfig:
    scale: float = between(100.0, 1, 10_000)
    """Each clip's poses and depths are multiplied by a factor between this and its inverse, even in its logarithm."""


@attrs.frozen(eq=False)
class Rescaled:
    """Footage with its depths multiplied by `factor`."""

    footage: Rendering
    factor: float

    @property
    def info(self) -> VideoInfo:
        return self.footage.info

    @property
    def digest(self) -> str:
        return fingerprint(VERSION, self.footage.digest, self.factor)

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return self.footage.frames(start, stop)

    def depth(self) -> Iterator[Tensor]:
        return (self.factor * depth for depth in self.footage.depth())

    def depth_at(self, size: Size, stop: int) -> Tensor:
        return self.factor * self.footage.depth_at(size, stop)


class Scale(RoomVariant):
    """The very clips of `room`, each with its poses and depths in another unit."""

    Config = ScaleConfig
    task = "scale"
    question = "Does it need metres? These are the rooms again, with each clip's poses in a unit of its own."
    label = "built-in world: scale (not MIND)"

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        clip, footage = self.in_room(split, number, options)
        factor = self.config.scale ** self.random(split, number, options, "unit").uniform(-1, 1)
        c2w = clip.cameras.c2w.clone()
        c2w[..., :3, 3] *= factor
        cameras = attrs.evolve(clip.cameras, c2w=c2w)
        return attrs.evolve(
            focused(clip, self.question, seen_before), footage=Rescaled(footage, factor), cameras=cameras
        )
