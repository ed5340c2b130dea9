"""Clips of the built-in world, each a new room, made from a seed."""

import functools
from collections.abc import Iterator
from fractions import Fraction

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import Cameras, seeds
from memops.interfaces import Size

from .. import unreal
from ..base import WorldConfig
from ..clip import Clip, fingerprint
from ..video import VideoInfo
from .room import Room
from .walk import walk

LABEL = "built-in world (not MIND)"
PREFIX = "not-mind-"
_VERSION = 1
"""Part of every cache key: raise it when the rooms or the walks change."""
_EYES, _BOOM = 1.7, 0.8


@attrs.frozen(eq=False)
class Rendering:
    room: Room
    cameras: Cameras
    walker: Tensor | None
    info: VideoInfo
    digest: str

    def _parts(self, start: int, stop: int, which: int) -> Iterator[Tensor]:
        group = max(2**16 // (self.info.size[0] * self.info.size[1]), 1)
        for first in range(start - start % group, stop, group):
            yield from _render(self, first, first + group)[which][max(start - first, 0) : stop - first]

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return self._parts(start, stop, 0)

    def depth(self) -> Iterator[Tensor]:
        return self._parts(0, self.info.frames, 1)


@functools.lru_cache(maxsize=8)  # the codec and the teacher ask for the same frames in turn
def _render(source: Rendering, start: int, stop: int) -> tuple[Tensor, Tensor]:
    walker = None if source.walker is None else source.walker[start:stop]
    return source.room.render(source.cameras.take(slice(start, stop)), source.info.size, walker)


def make_clip(config: WorldConfig, perspective: str, split: str, number: int, size: Size) -> Clip:
    key = (config.seed, "validation-" * (config.validation and split != "train") + split, number)
    rng = np.random.default_rng(seeds.derive(*key))
    room = Room.random(rng)
    # As in MIND, the action-space test changes how far a key moves and turns.
    speed = (0.6, 1.4)[number % 2] if split == "action_space_test" else 1.0
    actions, ground, angles = walk(rng, config.context, config.future, speed)

    feet, yaw = np.pad(ground, ((0, 0), (0, 1))), np.radians(angles[:, 1])
    behind = _BOOM * (perspective == "3rd") * np.stack([np.cos(yaw), np.sin(yaw), 0 * yaw], 1)
    rpy = np.pad(angles, ((0, 0), (1, 0)))
    c2w = unreal.to_c2w(100 * (feet - behind + [0, 0, _EYES]), rpy)
    cameras = Cameras.from_c2w(c2w, (0.5, 0.5 * size[1] / size[0], 0.5, 0.5))
    walker = torch.from_numpy(unreal.to_c2w(100 * feet, rpy)[:, :3, 3]) if perspective == "3rd" else None
    digest = fingerprint(_VERSION, key, perspective, size, config.context, config.future)
    footage = Rendering(room, cameras, walker, VideoInfo(len(cameras), size, Fraction(8)), digest)
    name = f"{PREFIX}{key[1].replace('_', '-')}-{number:04d}"
    return Clip(name, footage, cameras, torch.from_numpy(actions), config.context, "A room with painted walls.")


def make_clips(config: WorldConfig, perspective: str, split: str, size: Size) -> list[Clip]:
    count = config.train_clips if split == "train" else config.test_clips
    return [make_clip(config, perspective, split, number, size) for number in range(count)]
