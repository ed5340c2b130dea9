"""`room`: each clip is a walk in a new room, made from a seed."""

from fractions import Fraction

import attrs
import numpy as np
import torch

from memops import Cameras, seeds
from memops.interfaces import Size

from ...provenance.fingerprints import fingerprint
from .. import presets, unreal
from ..base import ACTION_TEST, MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, Dataset, WorldConfig
from ..clip import Clip
from ..video import VideoInfo
from .rendering import Rendering
from .room import Room
from .walk import walk

LABEL = "built-in world (not MIND)"
PREFIX = "not-mind-"
FPS = Fraction(8)
_VERSION = 1
"""Part of every cache key: raise it when the rooms or the walks change."""
_EYES, _BOOM = 1.7, 0.8


def walking_cameras(ground: np.ndarray, angles: np.ndarray, size: Size, boom: float = 0.0) -> Cameras:
    """Cameras at eye height, `boom` metres behind a walk's positions [F, 2], with its (pitch, yaw) [F, 2]."""
    feet, yaw = np.pad(ground, ((0, 0), (0, 1))), np.radians(angles[:, 1])
    behind = boom * np.stack([np.cos(yaw), np.sin(yaw), 0 * yaw], 1)
    c2w = unreal.to_c2w(100 * (feet - behind + [0, 0, _EYES]), np.pad(angles, ((0, 0), (1, 0))))
    return Cameras.from_c2w(c2w, (0.5, 0.5 * size[1] / size[0], 0.5, 0.5))


def make_clip(config: WorldConfig, perspective: str, split: str, number: int, size: Size) -> Clip:
    if split == VALIDATION:
        config, split = attrs.evolve(config, validation=True), MEMORY_TEST
    source = f"validation-{split}" if config.validation and split != TRAIN else split
    key = (config.seed, source, number)
    rng = np.random.default_rng(seeds.derive(*key))
    room = Room.random(rng)
    # As in MIND, the action-space test changes how far a key moves and turns.
    speed = (0.6, 1.4)[number % 2] if split == ACTION_TEST else 1.0
    actions, ground, angles = walk(rng, config.context, config.future, speed)

    cameras = walking_cameras(ground, angles, size, _BOOM if perspective == "3rd" else 0.0)
    walker = None
    if perspective == "3rd":
        feet, rpy = np.pad(ground, ((0, 0), (0, 1))), np.pad(angles, ((0, 0), (1, 0)))
        walker = torch.from_numpy(unreal.to_c2w(100 * feet, rpy)[:, :3, 3])
    digest = fingerprint(_VERSION, key, perspective, size, config.context, config.future)
    footage = Rendering(room, cameras, walker, VideoInfo(len(cameras), size, FPS), digest)
    name = f"{PREFIX}{source.replace('_', '-')}-{number:04d}"
    return Clip(name, footage, cameras, torch.from_numpy(actions), config.context, "A room with painted walls.")


def clip_count(config: WorldConfig, split: str) -> int:
    return config.train_clips if split == TRAIN else config.test_clips


def make_clips(config: WorldConfig, perspective: str, split: str, size: Size) -> list[Clip]:
    return [make_clip(config, perspective, split, number, size) for number in range(clip_count(config, split))]


class RoomWorld(Dataset):
    """One room with painted walls and crates: look all around, wander off, and come back.

    A key moves the walker 20 cm, or turns it 15°. No other world has a third-person view or an action-space test.
    """

    label = LABEL
    splits = (TRAIN, VALIDATION, MEMORY_TEST, ACTION_TEST)
    has_depth = True
    has_actions = True
    defaults = presets.WORLD

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        return make_clips(options.world, options.perspective, split, options.size)
