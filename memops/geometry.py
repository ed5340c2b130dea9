"""Rays, projections and the camera features that networks see."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .values import Cameras

__all__ = ["cell_centres", "project", "unproject"]

CAMERA_FEATURES = 12
UNREAL_TO_OPENCV = torch.tensor([[0, 1, 0], [0, 0, -1], [1, 0, 0]], dtype=torch.float64, device="cpu")
"""Takes (forward, right, up) to (right, down, forward)."""


def cell_centres(rows: int, columns: int) -> Tensor:
    """[rows · columns, 2] image points (u, v) in [0, 1], row by row."""
    v, u = ((torch.arange(n, dtype=torch.float64, device="cpu") + 0.5) / n for n in (rows, columns))
    return torch.cartesian_prod(v, u).flip(-1)


def unproject(cameras: Cameras, points: Tensor) -> Tensor:
    """World vectors [B, T, P, 3] from each camera to unit z-depth through image points [..., P, 2]."""
    focal, centre = cameras.intrinsics[:, :, None].chunk(2, -1)
    return F.pad((points - centre) / focal, (0, 1), value=1.0) @ cameras.rotations.mT


def project(cameras: Cameras, points: Tensor) -> tuple[Tensor, Tensor]:
    """Image points [B, T, P, 2] of world points [B, T or 1, P, 3], and whether each is in view [B, T, P]."""
    local = (points - cameras.positions[:, :, None].to(points)) @ cameras.rotations.to(points)
    focal, centre = cameras.intrinsics[:, :, None].to(points).chunk(2, -1)
    image = local[..., :2] / local[..., 2:].clamp_min(1e-6) * focal + centre
    return image, (local[..., 2] > 0) & ((image - 0.5).abs().amax(-1) <= 0.5)


def rays(cameras: Cameras, points: Tensor) -> tuple[Tensor, Tensor]:
    """Origins and unit directions, both [B, T, P, 3], through image points [..., P, 2]."""
    directions = F.normalize(unproject(cameras, points), dim=-1)
    return cameras.positions[:, :, None].expand_as(directions), directions


def ray_features(cameras: Cameras, origin: Cameras, points: Tensor) -> Tensor:
    """[B, T, P, 12]: a ray's origin, direction and moment, and the bearing of the point 4 m along it."""
    start, direction = rays(cameras.relative_to(origin), points)
    bearing = F.normalize(start + 4 * direction, dim=-1)
    # Linear within a few metres and bounded beyond, so that a far camera cannot drown the others.
    start = start / (4 + start.square().sum(-1, keepdim=True) / 4).sqrt()
    return torch.cat([start, direction, torch.linalg.cross(start, direction), bearing], -1).float()


def pose_features(cameras: Cameras, origin: Cameras) -> Tensor:
    """[B, T, 12]: the position, then the rotation row by row, relative to `origin`."""
    relative = cameras.relative_to(origin)
    return torch.cat([relative.positions, relative.rotations.flatten(-2)], -1).float()


def unreal_pose_features(cameras: Cameras, origin: Cameras) -> Tensor:
    """`pose_features` as the GIM-World release has them: Unreal's axes, with z mirrored in rotations only."""
    axes = UNREAL_TO_OPENCV * torch.tensor([1.0, 1.0, -1.0], dtype=torch.float64, device="cpu")
    rotation, first = axes.T @ cameras.rotations @ axes, axes.T @ origin.rotations @ axes
    offset = (cameras.positions - origin.positions) @ UNREAL_TO_OPENCV
    return torch.cat([(offset[..., None, :] @ first)[..., 0, :], (first.mT @ rotation).flatten(-2)], -1).float()
