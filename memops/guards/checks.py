"""Checks of the numbers that users hand in. They read every value, so they belong where data enters."""

import torch
from torch import Tensor

from ..errors import MemopsError

ROUNDING = 0.02
"""How far a pose's RᵀR may be from the identity: enough for poses printed with two decimals."""
LONGEST_FOCAL = 20.0
"""In frame widths or heights. That is a view of 3°, so more must be a length in pixels."""
FARTHEST_CENTRE = 2.0
"""In frame widths or heights from the middle. A crop can leave the principal point outside the frame."""


def _refuse(wrong: Tensor, fault: str) -> None:
    """Name the first camera that `wrong` [B, T] marks."""
    if wrong.any():
        item, camera = wrong.nonzero()[0].tolist()
        where = f" of batch item {item}" if len(wrong) > 1 else ""
        raise MemopsError(f"camera {camera}{where} {fault}")


def check_finite_poses(c2w: Tensor) -> None:
    """Refuse matrices [B, T, 4, 4] that hold NaN or infinity."""
    _refuse(~c2w.isfinite().flatten(2).all(2), "is not finite: its pose holds NaN or infinity")


def check_poses(c2w: Tensor) -> None:
    """Refuse matrices [B, T, 4, 4] that are not rigid motions."""
    check_finite_poses(c2w)
    identity = torch.eye(4, dtype=c2w.dtype, device=c2w.device)
    odd_row = (c2w[..., 3, :] - identity[3]).abs().amax(-1) > 1e-4
    plain_column = (c2w[..., 3] - identity[3]).abs().amax(-1) <= 1e-4
    _refuse(odd_row & plain_column, "is transposed: its position is in the last row, and belongs in the last column")
    _refuse(odd_row, "has a last row that is not (0, 0, 0, 1): the matrix is scaled, or is a projection")

    rotations = c2w[..., :3, :3]
    error = (rotations.mT @ rotations - identity[:3, :3]).abs().flatten(2).amax(2)
    _refuse(error > ROUNDING, "is scaled or sheared: its rotation's columns must be perpendicular and of unit length")
    _refuse(torch.linalg.det(rotations) < 0, "is mirrored: its axes must be x right, y down and z forward")


def check_intrinsics(intrinsics: Tensor) -> None:
    """Refuse [B, T, 4] that cannot be (fx / W, fy / H, cx / W, cy / H)."""
    _refuse(~intrinsics.isfinite().all(-1), "has intrinsics that are not finite (NaN or infinity)")
    focal, centre = intrinsics.chunk(2, -1)
    _refuse((focal <= 0).any(-1), "has intrinsics whose focal length is zero or negative; it must be positive")
    in_pixels = (focal > LONGEST_FOCAL) | ((centre - 0.5).abs() > FARTHEST_CENTRE)
    _refuse(in_pixels.any(-1), "has intrinsics in pixels. Divide by the frame's size: (fx / W, fy / H, cx / W, cy / H)")


def check_times(times: Tensor) -> None:
    _refuse(~times.isfinite(), "has a time that is not finite")


def check_actions(codes: Tensor) -> None:
    """Refuse any action code but 0, 1 and 2, which a backbone would take for idle."""
    wrong = (codes != 0) & (codes != 1) & (codes != 2)
    if wrong.any():
        raise MemopsError(
            f"action code {codes[wrong][0].item():g} at {wrong.nonzero()[0].tolist()} must be 0 (idle), 1 or 2"
        )


def check_depth(depth: Tensor) -> None:
    if not (depth.is_floating_point() and (depth.isfinite() & (depth >= 0)).all()):
        raise MemopsError("depth must be finite floats in metres, never negative, with 0 where it is unknown")
