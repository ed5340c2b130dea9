"""What the diagnostic worlds share. Each differs from `room` in one thing."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
import torch

from memops import seeds

from ...provenance.fingerprints import fingerprint
from ..base import MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from ..clip import Clip
from ..video import VideoInfo
from .clips import FPS, PREFIX, clip_count, walking_cameras
from .rendering import Rendering, Scene

VERSION = 1
"""Part of every cache key: raise it when a world's scenes or walks change."""


class World(Dataset):
    splits = (TRAIN, VALIDATION, MEMORY_TEST)
    perspectives = ("1st",)
    has_depth = True
    has_actions = True
    task: ClassVar[str]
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
