"""Frames as the metrics see them, and their plainest distances."""

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import MemopsError
from memops.interfaces import Size

from ...datasets import video
from ..config import Fit
from .base import Compared, Metric

PSNR_CAP = 100.0


def fitted(frame: Tensor, size: Size, fit: Fit, device: torch.device | str = "cpu") -> Tensor:
    """A uint8 frame [H, W, 3] as floats [3, *size] in [0, 1].

    `cover` is MIND's way: bilinear without antialiasing until the frame covers `size`, then the centre.
    """
    image = (video.resize(frame, size) if fit == "stretch" else frame).to(device).permute(2, 0, 1).float()
    if image.shape[1:] != size:
        scale = max(want / have for want, have in zip(size, image.shape[1:]))
        image = F.interpolate(image[None], [round(n * scale) for n in image.shape[1:]], mode="bilinear")[0]
        top, left = (round((have - want) / 2) for want, have in zip(size, image.shape[1:]))
        image = image[:, top : top + size[0], left : left + size[1]]
    return (image / 255).clamp(0, 1)


def check_pair(a: Tensor, b: Tensor) -> None:
    """Every metric takes two batches [N, 3, H, W] of floats in [0, 1]."""
    if a.shape != b.shape or a.ndim != 4:
        raise MemopsError(f"images must share one shape [N, 3, H, W], not {list(a.shape)} and {list(b.shape)}")
    for images in (a, b):
        low, high = map(float, torch.aminmax(images))
        if not images.is_floating_point() or not 0 <= low <= high <= 1:
            raise MemopsError(f"images must be floats in [0, 1], not {images.dtype} in [{low:g}, {high:g}]")


def mse(a: Tensor, b: Tensor) -> Tensor:
    check_pair(a, b)
    return (a - b).square().mean((1, 2, 3))


def _decibels(squared_error: Tensor) -> Tensor:
    """On the host, since a Mac's GPU has no float64."""
    return (-10 * squared_error.cpu().double().log10()).clamp_max(PSNR_CAP)


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """Of each frame, to be averaged afterwards. Identical frames get `PSNR_CAP`."""
    return _decibels(mse(a, b))


class Mse(Metric):
    """The mean squared error, on [0, 1]."""

    title, digits, higher = "MSE", 4, False

    def measure(self, frames: Compared) -> Tensor:
        return mse(frames.predicted, frames.truth)


class Psnr(Metric):
    """The peak signal-to-noise ratio in dB, averaged over frames. Identical frames get 100."""

    title, digits = "PSNR", 2

    def measure(self, frames: Compared) -> Tensor:
        return psnr(frames.predicted, frames.truth)


class TaskPsnr(Metric):
    """The PSNR of the pixels that a clip's task is about, pooled over the clip, since a frame may have none."""

    title, digits = "Task PSNR", 2
    needs_focus = True

    def measure(self, frames: Compared) -> Tensor:
        """[N, 2]: the squared error summed over the marked pixels, and their number."""
        assert frames.focus is not None
        errors = (frames.predicted - frames.truth).square().mean(1)
        return torch.stack([(errors * frames.focus).sum((1, 2)), frames.focus.sum((1, 2))], 1)

    def total(self, values: Tensor) -> float | None:
        error, pixels = values.sum(0)
        return float(_decibels(error / pixels)) if pixels else None
