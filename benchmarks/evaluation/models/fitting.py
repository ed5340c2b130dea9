"""A clip fitted to what an outside model takes, and the model's video fitted back to the clip."""

import bisect
import shutil
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Protocol

import attrs
import numpy as np
import torch
from scipy.spatial.transform import Rotation, Slerp
from torch import Tensor

from memops import Cameras, MemopsError, seeds
from memops.interfaces import Size

from ...datasets import video
from ...datasets.base import Dataset
from ...datasets.clip import Clip
from .base import Shot, VideoModel

_SEEDS = 2**31


class Takes(Protocol):
    """What a model declares, as `VideoModel` explains it."""

    @property
    def size(self) -> Size | None: ...
    @property
    def fps(self) -> float | None: ...
    @property
    def lengths(self) -> range: ...
    @property
    def context_frames(self) -> int | None: ...


def _nearest(times: np.ndarray) -> list[int]:
    return np.floor(times + 0.5).astype(int).tolist()


def _cameras_at(cameras: Cameras, times: np.ndarray) -> Cameras:
    """Interpolate a path at times that count its frames."""
    known, c2w = np.arange(len(cameras)), np.tile(np.eye(4), (len(times), 1, 1))
    c2w[:, :3, :3] = Slerp(known, Rotation.from_matrix(cameras.rotations[0].numpy()))(times).as_matrix()
    c2w[:, :3, 3] = np.stack([np.interp(times, known, axis) for axis in cameras.positions[0].T.numpy()], 1)
    return Cameras.from_c2w(c2w, cameras.intrinsics[0, _nearest(times)])


@attrs.frozen
class Fit:
    """How the `count` frames from a clip's mark on line up with the frames of a model's video."""

    model: Takes
    clip: Clip
    count: int

    @property
    def fps(self) -> Fraction:
        """The model's frames a second."""
        return Fraction(self.model.fps or self.clip.fps).limit_denominator(1001)

    @property
    def _step(self) -> float:
        """The clip's frames to one of the model's."""
        return float(self.clip.fps / self.fps)

    @property
    def context(self) -> list[int]:
        """The clip's frames that the model is given: the newest, at its own rate."""
        last = self.clip.mark - 1
        steps_back = np.arange(int(last / self._step) + 1)[: self.model.context_frames]
        return _nearest(last - self._step * steps_back[::-1])

    @property
    def picks(self) -> list[int]:
        """For each of the `count` frames, the frame of the model's video that is nearest in time."""
        return _nearest(len(self.context) - 1 + np.arange(1, self.count + 1) / self._step)

    @property
    def needed(self) -> int:
        """The length of the shortest video that covers them."""
        return max(self.picks[-1], len(self.context)) + 1

    @property
    def length(self) -> int:
        """The shortest such length that the model can make."""
        lengths = self.model.lengths
        if self.needed > lengths[-1]:
            most = int((lengths[-1] - len(self.context)) * self._step)
            remedy = f"Add --horizon {most}" if self.clip.has_truth else f"Set data.frames to at most {most + 1}"
            raise MemopsError(
                f"it makes at most {lengths[-1]} frames, and clip '{self.clip.name}' takes {self.needed} at "
                f"{float(self.fps):g} frames a second. {remedy if most > 0 else 'Lower its context_frames'}."
            )
        return lengths[bisect.bisect_left(lengths, self.needed)]

    def shot(self, seed: int, folder: Path) -> Shot:
        """Build what the model is asked for. Past the clip's end, the camera stands still."""
        clip, context = self.clip, self.context
        ahead = clip.mark - 1 + self._step * np.arange(1, self.length - len(context) + 1)
        times = np.concatenate([context, ahead]).round(9)
        leading = np.ceil(times).astype(int)
        idle = torch.zeros_like(clip.actions[:1])
        frames = _picked(clip.pixels(self.model.size, context[0], clip.mark), [n - context[0] for n in context])
        return Shot(
            name=clip.name,
            context=torch.stack(list(frames)),
            cameras=_cameras_at(clip.cameras, times.clip(max=len(clip) - 1)),
            actions=torch.cat([clip.actions, idle])[leading.clip(max=len(clip))],
            fps=float(self.fps),
            caption=clip.caption or "",
            seed=seeds.derive("model", seed, clip.name) % _SEEDS,
            folder=folder,
        )

    def back(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Turn the model's whole video into the `count` frames from the mark on, at the clip's rate and shape."""
        for frame in _picked(frames, self.picks):
            yield video.resize(frame, video.in_shape_of((len(frame), len(frame[0])), self.clip.footage.info.size))


def _picked(frames: Iterable[Tensor], numbers: Sequence[int]) -> Iterator[Tensor]:
    """Yield the frames with these ascending `numbers`, which may repeat. Every frame is read."""
    for number, frame in enumerate(frames):
        yield from [frame] * (bisect.bisect_right(numbers, number) - bisect.bisect_left(numbers, number))


def checked(frames: Iterable[object], count: int, cameras: str) -> Iterator[Tensor]:
    """Yield someone's frames as tensors, and raise unless they are `count` uint8 images of one size.

    `cameras` tells the reader of the error which cameras they should have been for.
    """
    number, shape = 0, None
    for number, given in enumerate(islice(frames, count + 1), 1):
        frame = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
        shape = shape or frame.shape
        if frame.dtype != torch.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.shape != shape:
            raise MemopsError(
                f"frames must be uint8 [H, W, 3] of one size, and {number - 1} is {frame.dtype} {list(frame.shape)}"
            )
        yield frame
    if number != count:
        found = "more" if number > count else number
        raise MemopsError(f"a prediction has one frame for each of the {count} cameras {cameras}, not {found}")


def predict(model: VideoModel, clip: Clip, count: int, *, seed: int, folder: Path) -> Iterator[Tensor]:
    """Have a model that is set up make the `count` frames from a clip's mark on, as uint8 [H, W, 3].

    `folder` is emptied for its scratch files, and removed once the last frame has been taken.
    """
    fit = Fit(model, clip, count)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shot = fit.shot(seed, folder.absolute())
    frames = model.generate(shot)
    if not isinstance(frames, Iterable):
        raise MemopsError(f"generate must return or yield frames, not {type(frames).__name__}")
    yield from fit.back(checked(frames, len(shot), "of the shot, the context's too"))
    shutil.rmtree(folder, ignore_errors=True)


def _misdeclared(model: Takes) -> str | None:
    lengths, size = model.lengths, model.size
    if not isinstance(lengths, range) or not lengths or lengths.step < 0:
        return f"its lengths must be a rising range, such as range(9, 962, 8), not {lengths!r:.60}."
    if size is not None and (np.shape(size) != (2,) or not all(isinstance(side, int) and side > 0 for side in size)):
        return f"its size must be (height, width) in pixels, not {size!r:.60}."
    if model.fps is not None and not model.fps > 0:
        return f"its fps must be above 0, not {model.fps}."
    if model.context_frames is not None and model.context_frames < 1:
        return f"its context_frames must be at least 1, not {model.context_frames}."
    return None


def why_not(model: Takes, dataset: Dataset, clips: Sequence[Clip], horizon: int | None) -> str | None:
    """Say why a model cannot run on these test clips of a data set, if it cannot. No weights are loaded."""
    if reason := _misdeclared(model):
        return reason
    if model.context_frames == 1 and not dataset.takes_one_image and any(clip.mark > 1 for clip in clips):
        return (
            "it starts from one image, and these clips test what a model recalls of a context video. It would invent "
            "the rest of the scene, and score the same whether it remembers or not. Use --data loops."
        )
    try:
        for clip in clips:
            future = len(clip) - clip.mark
            _ = Fit(model, clip, min(future, horizon or future)).length
    except MemopsError as error:
        return str(error)
    return None
