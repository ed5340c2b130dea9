"""Which frames saw which surface, from true depth."""

import math
from itertools import islice
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras
from memops.geometry import cell_centres, unproject
from memops.interfaces import Size

from .clip import Clip
from .video import groups

GRID = (24, 32)
"""The size of the depth maps that visibility is decided on."""
_TOLERANCE = 0.02
"""A frame sees a point if its depth there is the point's, to within this share."""
_PAIRS_AT_ONCE = 2**18
_PROBE_STRIDE = 4
_NEAR_METRES, _NEAR_DEGREES = 2.0, 30.0


@runtime_checkable
class Redrawable(Protocol):
    """Footage that can draw its depth at any size, which is cheaper than shrinking it."""

    def depth_at(self, size: Size, stop: int) -> Tensor: ...


@runtime_checkable
class Changing(Protocol):
    """Footage of a scene whose surfaces change their look."""

    def current_since(self, frames: slice, size: Size) -> Tensor:
        """[T, h, w]: the frame since which each pixel's surface has looked as it does in these `frames`."""


def true_cameras(clip: Clip) -> Cameras:
    return clip.cameras if clip.true_cameras is None else clip.true_cameras


def depth_error(clip: Clip) -> float:
    """How many metres its depth may be off. Footage whose depth is coarse says so in an attribute of this name."""
    return getattr(clip.footage, "depth_error", 0.0)


def depth_maps(clip: Clip, stop: int, size: Size = GRID) -> Tensor | None:
    """z-depth [stop, h, w] of the first frames, with 0 where it is unknown. None for a clip without depth."""
    if isinstance(clip.footage, Redrawable):
        return clip.footage.depth_at(size, stop)
    frames = clip.footage.depth()
    if frames is None:
        return None
    return torch.cat([_resized(torch.stack(group), size) for group in groups(islice(frames, stop), 32)])


def _resized(depth: Tensor, size: Size) -> Tensor:
    # Inverse depth is linear across a plane, so interpolating it is exact there. NaN spreads what is unknown.
    inverse = torch.where(depth > 0, 1 / depth.float(), torch.nan)
    inverse = F.interpolate(inverse[:, None], size, mode="bilinear")[:, 0]
    return (1 / inverse).nan_to_num(0, 0, 0)


def surface_points(cameras: Cameras, depth: Tensor) -> Tensor:
    """The world points [T, h, w, 3] that z-depth [T, h, w] shows."""
    rays = unproject(cameras, cell_centres(*depth.shape[1:]))[0]
    points = cameras.positions[0, :, None] + depth.flatten(1)[..., None] * rays
    return points.view(*depth.shape, 3)


def sights(cameras: Cameras, depth: Tensor, points: Tensor, slack: float = 0.0) -> tuple[Tensor, Tensor]:
    """For frames with z-depth [T, h, w], two masks [T, P]: which `points` [P, 3] each faces, and which it sees.

    A frame faces every point in its field of view, even one behind a wall. `slack` is the depth's `depth_error`.
    """
    origin = cameras.positions[0, 0]  # so that float32 is enough, however far the scene is from zero
    points = (points - origin).float()
    rotations = cameras.rotations[0].mT.float()
    shifts = -rotations @ (cameras.positions[0] - origin).float()[..., None]
    lenses = cameras.intrinsics[0].float()[..., None]
    inverse = torch.where(depth > 0, 1 / depth, 0)[:, None]

    faced, seen = [], []
    step = max(_PAIRS_AT_ONCE // max(len(points), 1), 1)
    for start in range(0, len(depth), step):
        part = slice(start, start + step)
        local = rotations[part] @ points.T + shifts[part]  # [T, 3, P]
        z = local[:, 2]
        image = local[:, :2] / z[:, None].clamp_min(1e-6) * lenses[part, :2] + lenses[part, 2:]
        grid = 2 * image - 1
        facing = (z > 0) & (grid.abs().amax(1) <= 1)
        # Interpolation is exact on a plane, and the nearest cell is better beside an edge.
        matches = torch.zeros_like(facing)
        for mode in ("bilinear", "nearest"):
            found = F.grid_sample(inverse[part], grid.mT[:, None], mode, padding_mode="border", align_corners=False)
            matches |= (1 / found[:, 0, 0] - z).abs() <= _TOLERANCE * z + slack
        faced.append(facing)
        seen.append(facing & matches)
    return torch.cat(faced), torch.cat(seen)


def last_true(mask: Tensor) -> Tensor:
    """The last row of `mask` [T, P] that is true in each column, or -1."""
    rows = torch.arange(1, len(mask) + 1, dtype=torch.int32, device=mask.device)
    return (mask * rows[:, None]).amax(0).long() - 1


def since_seen(clip: Clip, count: int) -> list[int | None]:
    """For each of the first `count` generated frames, how many frames ago the context last showed its place.

    With depth, that is the age of the newest sights that together show half of the frame's surface, so a view
    through a wall does not count. Without, it is the age of the last camera near the frame's own. None is never.
    """
    cameras = true_cameras(clip).take(slice(clip.mark + count))
    last = _last_near(cameras, clip.mark)
    depth = depth_maps(clip, len(cameras))
    if depth is not None:
        by_surface = _last_shown(cameras, depth, clip.mark, depth_error(clip))
        last = torch.where(by_surface.isnan(), last, by_surface).long()
    return [frame - seen if seen >= 0 else None for frame, seen in enumerate(last.tolist(), clip.mark)]


def _last_near(cameras: Cameras, mark: int) -> Tensor:
    """For each frame from `mark` on, the last before `mark` with a camera near its own, or -1."""
    positions, forward = cameras.positions[0], cameras.rotations[0, ..., 2]
    last = []
    for frames in torch.arange(mark, len(cameras), device="cpu").split(256):
        near = torch.cdist(positions[:mark], positions[frames]) <= _NEAR_METRES
        near &= forward[:mark] @ forward[frames].T >= math.cos(math.radians(_NEAR_DEGREES))
        last.append(last_true(near))
    return torch.cat(last)


def _last_shown(cameras: Cameras, depth: Tensor, mark: int, slack: float) -> Tensor:
    """For each frame from `mark` on, the median of its points' last sights (-1 is never), or NaN without depth."""
    probes = slice(_PROBE_STRIDE // 2, None, _PROBE_STRIDE)
    context = cameras.take(slice(mark))
    medians = []
    for frames in torch.arange(mark, len(cameras), device="cpu").split(64):
        points = surface_points(cameras.take(frames), depth[frames])[:, probes, probes]
        known = depth[frames][:, probes, probes].flatten(1) > 0
        _, seen = sights(context, depth[:mark], points.reshape(-1, 3), slack)
        last = last_true(seen).view_as(known).float()
        medians.append(last.masked_fill(~known, torch.nan).nanmedian(1).values)
    return torch.cat(medians)
