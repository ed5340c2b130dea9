"""Our own mirror test, made from any clip: a path, and then its reverse."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Literal

import attrs
import torch
from torch import Tensor

from memops import Cameras

from . import video
from .clip import Clip

Mirror = Literal["mind", "dataset", "ours", "unknown"]
"""Whose paths a mirror test takes: MIND's, another data set's, those of `mirrored`, or ones that no file states."""
_FRAMES_EACH_WAY = 48


@attrs.frozen
class _ThereAndBack:
    """The footage of `clip` up to frame `turn`, and then backwards to its mark."""

    clip: Clip
    turn: int
    info: video.VideoInfo
    digest: str

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        def back() -> Iterator[Tensor]:
            yield from reversed(list(self.clip.pixels(None, self.clip.mark, self.turn)))

        return islice(chain(self.clip.pixels(None, 0, self.turn), back()), start, stop)

    def depth(self) -> Iterator[Tensor] | None:
        """Of the context alone, which is all that a memory is given."""
        depths = self.clip.footage.depth()
        return None if depths is None else islice(depths, self.clip.mark)


def mirrored(clip: Clip) -> Clip:
    """The clip's context, the start of its path, and that path reversed with the opposite keys."""
    turn = min(clip.mark + _FRAMES_EACH_WAY, len(clip))
    back = torch.arange(clip.mark, turn).flip(0)
    path = clip.cameras.take(torch.cat([torch.arange(turn), back]))
    opposite_keys = (3 - clip.actions[back[:-1]]) % 3
    pause = torch.zeros_like(clip.actions[:1])
    info = attrs.evolve(clip.footage.info, frames=len(path))
    return Clip(
        name=clip.name,
        footage=_ThereAndBack(clip, turn, info, clip.footage.digest),
        cameras=Cameras.from_c2w(path.c2w, path.intrinsics),
        actions=torch.cat([clip.actions[:turn], pause, opposite_keys]),
        mark=clip.mark,
        caption=clip.caption,
        task=clip.task,
    )
