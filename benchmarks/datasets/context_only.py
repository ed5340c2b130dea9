"""Clips whose future has cameras and no true frames."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, repeat

import attrs
import torch
from torch import Tensor

from memops import MemopsError

from .clip import Footage
from .video import VideoInfo


@attrs.frozen
class ContextOnly:
    """The first `known` frames of `source`, in a clip of `length` frames."""

    source: Footage
    known: int
    length: int
    fps: Fraction

    @property
    def info(self) -> VideoInfo:
        return attrs.evolve(self.source.info, frames=self.length, fps=self.fps)

    @property
    def digest(self) -> str:
        return self.source.digest

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        if stop > self.known:
            raise MemopsError(f"this clip has no true frames after its first {self.known}")
        return self.source.frames(start, stop)

    def depth(self) -> Iterator[Tensor] | None:
        depths = self.source.depth()
        if depths is None and self.known == 1:
            return repeat(torch.zeros(1, 1), 1)  # unknown: no estimator can find the scale of one view
        return None if depths is None else islice(depths, self.known)
