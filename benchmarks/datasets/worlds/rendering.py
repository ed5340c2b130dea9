"""Footage that is drawn when it is asked for."""

import functools
from collections.abc import Iterator
from typing import Protocol

import attrs
import torch
from torch import Tensor

from memops import Cameras
from memops.interfaces import Size

from ..video import VideoInfo

_RAYS_AT_ONCE = 2**16


class Scene(Protocol):
    def render(self, cameras: Cameras, size: Size, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """uint8 frames [T, H, W, 3] and z-depth [T, H, W]. `walker` [T, 3] is where a figure stands, if any."""


@attrs.frozen(eq=False)
class Rendering:
    """A scene as `cameras` see it."""

    scene: Scene
    cameras: Cameras
    walker: Tensor | None
    info: VideoInfo
    digest: str

    def _views(self, start: int, stop: int, size: Size) -> Iterator[tuple[Tensor, Tensor]]:
        """Frames with their depth. Groups start at fixed frames, so that pixels do not depend on `start`."""
        group = max(_RAYS_AT_ONCE // (size[0] * size[1]), 1)
        for first in range(start - start % group, min(stop, len(self.cameras)), group):
            wanted = slice(max(start - first, 0), stop - first)
            pixels, depth = _render(self, first, first + group, tuple(size))
            yield from zip(pixels[wanted], depth[wanted])

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return (pixels for pixels, _ in self._views(start, stop, self.info.size))

    def depth(self, start: int = 0) -> Iterator[Tensor]:
        return (depth for _, depth in self._views(start, self.info.frames, self.info.size))

    def depth_at(self, size: Size, stop: int) -> Tensor:
        """z-depth [stop, h, w] of the first frames."""
        return torch.stack([depth for _, depth in self._views(0, stop, size)])


@functools.lru_cache(maxsize=160)  # the codec, the teacher and each row ask for the same frames in turn
def _render(source: Rendering, start: int, stop: int, size: Size) -> tuple[Tensor, Tensor]:
    walker = None if source.walker is None else source.walker[start:stop]
    return source.scene.render(source.cameras.take(slice(start, stop)), size, walker)
