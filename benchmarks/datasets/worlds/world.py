"""What the diagnostic worlds share. Each differs from `room` in one thing."""

from abc import abstractmethod
from typing import ClassVar

import attrs
import numpy as np
import torch

from memops import seeds

from ...provenance.fingerprints import fingerprint
from .. import presets
from ..base import MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from ..clip import Clip
from ..video import VideoInfo
from .clips import FPS, PREFIX, clip_count, make_clip, walking_cameras
from .focus import focused, seen_before
from .rendering import Rendering, Scene

VERSION = 1
"""Part of every cache key: raise it when a world's scenes or walks change."""


class World(Dataset):
    splits = (TRAIN, VALIDATION, MEMORY_TEST)
    perspectives = ("1st",)
    has_depth = True
    has_actions = True
    defaults = presets.WORLD
    task: ClassVar[str]
    question: ClassVar[str]
    """What the report says of the task, and of the pixels that it scores."""
    caption: ClassVar[str] = "A room with painted walls."

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        return [self.clip(split, number, options) for number in range(clip_count(options.world, split))]

    @abstractmethod
    def clip(self, split: str, number: int, options: ClipOptions) -> Clip: ...

    def name(self, split: str, number: int) -> str:
        return f"{PREFIX}{self.task}-{split.replace('_', '-')}-{number:04d}"

    def random(self, split: str, number: int, options: ClipOptions, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seeds.derive(self.task, options.world.seed, split, number, purpose))

    def filmed(
        self, scene: Scene, path: tuple[np.ndarray, ...], split: str, number: int, options: ClipOptions, amount: int
    ) -> Clip:
        """The clip of a `Walker.path` whose last `world.future` frames are to be generated."""
        world, (actions, ground, angles) = options.world, path
        cameras = walking_cameras(ground, angles, options.size)
        key = (self.task, world.seed, split, number, options.size, world.context, world.future, amount)
        footage = Rendering(scene, cameras, None, VideoInfo(len(cameras), options.size, FPS), fingerprint(VERSION, key))
        mark = len(cameras) - world.future
        return Clip(self.name(split, number), footage, cameras, torch.from_numpy(actions), mark, self.caption)


class RoomVariant(World):
    """A world that alters the very clips of `room`, so that the two can be compared clip by clip."""

    def in_room(self, split: str, number: int, options: ClipOptions) -> tuple[Clip, Rendering]:
        """Make the clip of `room` with that number, under this world's name. Return it with its footage."""
        clip = make_clip(attrs.evolve(options.world, validation=False), "1st", split, number, options.size)
        assert isinstance(clip.footage, Rendering)
        return attrs.evolve(clip, name=self.name(split, number)), clip.footage

    def refilmed(self, clip: Clip, footage: Rendering, scene: Scene, amount: float) -> Clip:
        """Film another scene along the clip's path. The task is all the surface that the context showed."""
        digest = fingerprint(VERSION, self.task, footage.digest, amount)
        return focused(
            attrs.evolve(clip, footage=attrs.evolve(footage, scene=scene, digest=digest)), self.question, seen_before
        )
