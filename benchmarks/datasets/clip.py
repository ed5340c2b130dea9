"""A clip: frames with their cameras and actions, and how they line up with latents."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras, Frames, MemopsError
from memops.interfaces import Size

from ..provenance.fingerprints import file_digest, fingerprint
from . import video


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
class HeldFrames:
    """uint8 `pixels` [F, H, W, 3], and perhaps z-depth [F, h, w] in metres, held in memory."""

    pixels: Tensor
    depths: Tensor | None
    fps: Fraction

    @property
    def info(self) -> video.VideoInfo:
        count, height, width, _ = self.pixels.shape
        return video.VideoInfo(count, (height, width), self.fps)

    @functools.cached_property
    def digest(self) -> str:
        arrays = [tensor.numpy() for tensor in (self.pixels, self.depths) if tensor is not None]
        return fingerprint([(array.shape, hashlib.sha256(array.tobytes()).hexdigest()) for array in arrays])

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return iter(self.pixels[start:stop])

    def depth(self) -> Iterator[Tensor] | None:
        return None if self.depths is None else iter(self.depths)


@attrs.frozen(kw_only=True)
class Revisit:
    """The frames `first` and `again` of a clip have one pose. Its view was out of sight for `away` frames between."""

    first: int
    again: int
    away: int
    kind: str
    """How the camera came back."""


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
    has_truth: bool = True
    """Whether there are true frames from the mark on. If not, a video can be compared only with itself."""
    revisits: tuple[Revisit, ...] = ()
    """The pairs of frames that the metric `consistency` compares."""
    question: str | None = None
    """What its task asks of a memory, and which pixels `focus` marks, in a few words for the report."""

    @classmethod
    def from_frames(
        cls,
        name: str,
        frames: Any,
        cameras: Cameras,
        mark: int,
        *,
        actions: Any = None,
        depth: Any = None,
        fps: float = 24,
        caption: str | None = None,
    ) -> "Clip":
        """A clip from arrays or tensors: uint8 `frames` [F, H, W, 3], `actions` [F, 4] and `depth` [F, h, w]."""
        pixels = torch.as_tensor(frames).cpu().clone()
        count = len(cameras)
        if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[::3] != (count, 3):
            raise MemopsError(
                f"clip '{name}': frames must be uint8 [{count}, H, W, 3], one for each camera, "
                f"not {pixels.dtype} {list(pixels.shape)}"
            )
        depths = None if depth is None else torch.as_tensor(depth).float().cpu().clone()
        if depths is not None and (depths.ndim != 3 or len(depths) != count):
            raise MemopsError(f"clip '{name}': depth must be [{count}, h, w], not {list(depths.shape)}")
        codes = torch.zeros(count, 4) if actions is None else torch.as_tensor(actions).cpu()
        if codes.shape != (count, 4) or not torch.isin(codes, torch.arange(3)).all():
            raise MemopsError(f"clip '{name}': actions must be [{count}, 4] codes of 0, 1 or 2")
        footage = HeldFrames(pixels, depths, Fraction(fps).limit_denominator(1001))
        return cls(name, footage, cameras, codes.long(), mark, caption)

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def fps(self) -> Fraction:
        """Frames a second."""
        return self.footage.info.fps

    @functools.cached_property
    def digest(self) -> str:
        """Changes when the pixels, cameras, actions or caption do."""
        numbers = (self.cameras.c2w, self.cameras.intrinsics, self.actions)
        content = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in numbers)).hexdigest()
        return fingerprint(self.footage.digest, content, self.mark, self.caption)

    def pixels(self, size: Size | None = None, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """uint8 frames [H, W, 3]. Each is a copy, so that no codec or metric can change what another sees."""
        frames = self.footage.frames(start, len(self) if stop is None else stop)
        return (video.resize(frame, size or self.footage.info.size).clone() for frame in frames)

    def context(self) -> Tensor:
        """The frames before the mark, as uint8 [T, H, W, 3]. For a long clip, stream them with `pixels`."""
        return torch.stack(list(self.pixels(None, 0, self.mark)))

    def ground_plane(self) -> Tensor:
        """Give the world's directions [3, 2] that are right and ahead, seen from above the average camera."""
        down = F.normalize(self.cameras.rotations[0, ..., 1].mean(0), dim=0)
        right = F.normalize(torch.linalg.cross(down, self.cameras.rotations[0, 0, :, 2]), dim=0)
        return torch.stack([right, torch.linalg.cross(right, down)], 1)

    def ground_path(self) -> Tensor:
        """Give each camera's position and viewing direction [F, 4] in the `ground_plane`, from the first camera."""
        plane, positions = self.ground_plane(), self.cameras.positions[0]
        return torch.cat([(positions - positions[0]) @ plane, self.cameras.rotations[0, ..., 2] @ plane], 1)

    def conditions(self, start: int, stop: int, stride: int) -> tuple[Cameras, Tensor]:
        """The cameras, timed by latent, and actions [1, T, 4] of latents `start` to `stop`."""
        frame = first_frames(stop, stride)[start:]
        c2w, intrinsics = self.cameras.c2w[:, frame], self.cameras.intrinsics[:, frame]
        return Cameras(c2w, intrinsics, torch.arange(start, stop)[None]), self.actions[None, frame]

    def with_latents(self, latents: Tensor, start: int, stride: int) -> Frames:
        """Latents [T, C, H, W], numbered from `start`, as `Frames`."""
        return Frames(latents[None].float(), *self.conditions(start, start + len(latents), stride))
