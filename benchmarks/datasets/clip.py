"""A clip: frames with their cameras and actions, and how they line up with latents."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras, Frames
from memops.interfaces import Size

from . import video


def fingerprint(*parts: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def latent_count(frames: int, stride: int) -> int:
    """Whole latents only."""
    return 1 + (frames - 1) // stride


def first_frames(latents: int, stride: int) -> Tensor:
    """The first frame of each latent, whose pose and action it takes."""
    return ((torch.arange(latents) - 1) * stride + 1).clamp_min(0)


class Footage(Protocol):
    """Where a clip's pixels come from."""

    @property
    def info(self) -> video.VideoInfo: ...
    @property
    def digest(self) -> str: ...
    def frames(self, start: int, stop: int) -> Iterator[Tensor]: ...
    def depth(self) -> Iterator[Tensor] | None: ...


@attrs.frozen(slots=False)
class VideoFile:
    path: Path
    info: video.VideoInfo

    @functools.cached_property
    def digest(self) -> str:
        return file_digest(self.path)

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return video.read(self.path, start, stop)

    def depth(self) -> None:
        return None


@attrs.frozen(eq=False, slots=False)
class Clip:
    """`cameras` (a batch of one) and `actions` [F, 4] have an entry a frame. The model sees those before `mark`."""

    name: str
    footage: Footage
    cameras: Cameras
    actions: Tensor
    mark: int
    caption: str | None = None
    folder: Path | None = None
    task: str | None = None
    """In a data set of several tasks, the one that this clip tests."""
    true_cameras: Cameras | None = None
    """The cameras that the pictures follow, where the model is given others."""
    focus: Callable[[], Iterator[Tensor]] | None = None
    """Gives a mask [H, W] for each frame from the mark on: the pixels that the clip's task is about."""

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def fps(self) -> Fraction:
        return self.footage.info.fps

    @functools.cached_property
    def digest(self) -> str:
        """Changes when the pixels, cameras, actions or caption do."""
        numbers = (self.cameras.c2w, self.cameras.intrinsics, self.actions)
        content = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in numbers)).hexdigest()
        return fingerprint(self.footage.digest, content, self.mark, self.caption)

    def pixels(self, size: Size | None = None, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        frames = self.footage.frames(start, len(self) if stop is None else stop)
        return frames if size is None else (video.resize(frame, size) for frame in frames)

    def ground_path(self) -> Tensor:
        """[F, 4]: position and viewing direction as (right, ahead), seen from above the average camera."""
        down = F.normalize(self.cameras.rotations[0, ..., 1].mean(0), dim=0)
        right = F.normalize(torch.linalg.cross(down, self.cameras.rotations[0, 0, :, 2]), dim=0)
        plane = torch.stack([right, torch.linalg.cross(right, down)], 1)
        positions = self.cameras.positions[0]
        return torch.cat([(positions - positions[0]) @ plane, self.cameras.rotations[0, ..., 2] @ plane], 1)

    def conditions(self, start: int, stop: int, stride: int) -> tuple[Cameras, Tensor]:
        """The cameras, timed by latent, and actions [1, T, 4] of latents `start` to `stop`."""
        frame = first_frames(stop, stride)[start:]
        c2w, intrinsics = self.cameras.c2w[:, frame], self.cameras.intrinsics[:, frame]
        return Cameras(c2w, intrinsics, torch.arange(start, stop)[None]), self.actions[None, frame]

    def with_latents(self, latents: Tensor, start: int, stride: int) -> Frames:
        """Latents [T, C, H, W], numbered from `start`, as `Frames`."""
        return Frames(latents[None].float(), *self.conditions(start, start + len(latents), stride))
