"""Depth in the poses' unit for footage that has none, from an estimator and the clip's own cameras."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Estimator, MemopsError
from memops.interfaces import Size
from memops.scale import usual_step

from ..datasets.clip import Clip
from ..datasets.video import groups

_WINDOW = 32
"""Frames estimated together. An estimator's scale drifts, so each window gets its own."""
_LEAST_TRAVEL = 1.0
"""In the camera's usual steps. Over a shorter path, the scale cannot be told."""


def _steps(c2w: Tensor) -> Tensor:
    """Each move [T - 1, 3] in the frame of the camera before it."""
    return (c2w[:-1, :3, :3].mT @ c2w[:, :3, 3].diff(dim=0)[..., None])[..., 0]


def metric_scale(estimated: Tensor, true: Tensor, least_travel: float = 0.0) -> float:
    """Find the length of an estimate's unit in the true poses, from two paths [T, 4, 4]; 0 if they cannot tell."""
    found, known = _steps(estimated), _steps(true)
    agreement = float((found * known).sum())
    if known.norm(dim=1).sum() < least_travel or agreement <= 0:
        return 0.0
    # The estimate is regressed on the truth, and not the reverse, since only the estimate is noisy.
    return float(known.square().sum()) / agreement


def estimated_depth(estimator: Estimator, clip: Clip, chosen: Tensor, size: Size) -> Tensor:
    """z-depth [len(chosen), *size] of the ascending `chosen` frames, and 0 where unknown. No later frame is read."""
    wanted = set(chosen.tolist())
    frames = (pair for pair in enumerate(clip.pixels(None, 0, int(chosen[-1]) + 1)) if pair[0] in wanted)
    step = usual_step(clip.cameras.positions[0, chosen].numpy())
    least_travel = math.inf if step is None else _LEAST_TRAVEL * step
    depths = []
    for window in groups(frames, _WINDOW):
        numbers, pixels = zip(*window)
        if len(window) < 2:
            depths.append(torch.zeros(1, *size))
            continue
        cameras = clip.cameras.take(list(numbers))
        estimate = estimator(pixels, cameras.intrinsics[0, 0])
        if estimate.depth is None or len(estimate.depth) != len(window):
            raise MemopsError(f"the depth estimator gave no depth for each frame of clip '{clip.name}'")
        depth = F.interpolate(estimate.depth[None].float().cpu(), size, mode="nearest-exact")[0]
        scale = metric_scale(estimate.cameras.c2w[0], cameras.c2w[0], least_travel)
        depths.append((scale * depth).nan_to_num(0, 0, 0).clamp_min(0))
    return torch.cat(depths)
