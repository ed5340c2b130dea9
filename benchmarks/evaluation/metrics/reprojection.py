"""Whether a video's depth and poses describe one scene."""

import math

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras
from memops.geometry import cell_centres, project, unproject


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
    """Where image points [1, 1, P, 2] of `source`, at its depth [h, w], land in `to`."""
    z = F.grid_sample(depth[None, None].double(), 2 * points - 1, padding_mode="border", align_corners=False)
    image, seen = project(to, source.positions[:, :, None] + z[0, ..., None] * unproject(source, points))
    return image.nan_to_num(), seen & (z[0] > 0) & z[0].isfinite()


def cycle_error(cameras: Cameras, depth: Tensor, gap: int = 4) -> Reprojection | None:
    """Send each pixel `gap` frames on by its depth [T, h, w], and back by that frame's. None if none is in view."""
    gap, (height, width) = min(gap, len(cameras) - 1), depth.shape[1:]
    points = cell_centres(height, width)[None, None]
    scale = torch.tensor([width, height]) / math.hypot(height, width)
    total, seen = 0.0, 0
    for i in range(len(cameras) - gap):
        here, there = cameras.take([i]), cameras.take([i + gap])
        sent, arrived = _send(points, depth[i], here, there)
        back, returned = _send(sent, depth[i + gap], there, here)
        total += float(((back - points) * scale).norm(dim=-1)[arrived & returned].sum())
        seen += int((arrived & returned).sum())
    return Reprojection(total / seen, seen / ((len(cameras) - gap) * height * width)) if seen else None
