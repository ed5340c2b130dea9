"""Whether a video's depth and poses describe one scene."""

import math

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras
from memops.geometry import cell_centres

_POINTS_AT_ONCE = 2**15


@attrs.frozen
class Reprojection:
    """`error` is a share of the image's diagonal, and `overlap` the share of points that were in view."""

    error: float
    overlap: float

    @property
    def score(self) -> float:
        """Our own mapping: 100 for no error, and 37 for 1% of the diagonal."""
        return 100 * math.exp(-self.error / 0.01)


def _send(points: Tensor, depth: Tensor, source: Cameras, to: Cameras) -> tuple[Tensor, Tensor]:
    """Where image points [T, 2, P] of the cameras `source`, at their depth [T, h, w], land in `to`."""
    grid = (2 * points - 1).mT[:, None]
    z = F.grid_sample(depth[:, None].double(), grid, padding_mode="border", align_corners=False)[:, 0]
    focal, centre = source.intrinsics[0, ..., None].chunk(2, 1)
    local = z * F.pad((points - centre) / focal, (0, 0, 0, 1), value=1.0)
    back = to.rotations[0].mT
    local = back @ source.rotations[0] @ local + back @ (source.positions - to.positions)[0, ..., None]
    focal, centre = to.intrinsics[0, ..., None].chunk(2, 1)
    image = local[:, :2] / local[:, 2:].clamp_min(1e-6) * focal + centre
    in_view = (local[:, 2] > 0) & ((image - 0.5).abs().amax(1) <= 0.5)
    return image.nan_to_num(), in_view & (z[:, 0] > 0) & z[:, 0].isfinite()


def cycle_error(cameras: Cameras, depth: Tensor, gap: int = 4) -> Reprojection | None:
    """Send each pixel `gap` frames on by its depth [T, h, w], and back by that frame's. None if none is in view."""
    gap, (height, width) = min(gap, len(cameras) - 1), depth.shape[1:]
    pairs = len(cameras) - gap
    centres = cell_centres(height, width).T.contiguous()
    scale = torch.tensor([[width], [height]]) / math.hypot(height, width)
    total, seen = 0.0, 0
    for frames in torch.arange(pairs).split(max(_POINTS_AT_ONCE // (height * width), 1)):
        here, there = cameras.take(frames), cameras.take(frames + gap)
        sent, arrived = _send(centres.expand(len(frames), -1, -1), depth[frames], here, there)
        back, returned = _send(sent, depth[frames + gap], there, here)
        distances = ((back - centres) * scale).square().sum(1).sqrt()
        total += float(torch.where(arrived & returned, distances, 0).sum())
        seen += int((arrived & returned).sum())
    return Reprojection(total / seen, seen / (pairs * height * width)) if seen else None
