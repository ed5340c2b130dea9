"""Intrinsics as other tools give them, and whether they can be those of the frames."""

import re
from fractions import Fraction
from pathlib import Path

import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from . import arrays
from .headers import Column
from .tables import read_table

DISTORTED = "the lens distortion is dropped. Undistort the images first if it is strong."
_COLUMNS = (
    Column("fx", r"fx|fu|flx|focal(length)?x"),
    Column("fy", r"fy|fv|fly|focal(length)?y"),
    Column("cx", r"cx|cu|px|ppx|u0|principal(point)?x"),
    Column("cy", r"cy|cv|py|ppy|v0|principal(point)?y"),
)
_ARRAY_NAMES = re.compile(r"ks?|.*intrinsic.*", re.IGNORECASE)
_NORMALISED_BELOW = 1.0
"""No frame has its centre within a pixel of its corner."""
# How far a centre may be from the middle, as a share of the frame. Real lenses are off by up to about 3%.
_BOTH_OFF, _ONE_OFF, _IMPOSSIBLE = 0.03, 0.08, 0.2
_STRETCHED = 1.05


def refusal(model: str) -> str:
    """Why a camera model that is no pinhole cannot be imported."""
    kind = "a fisheye" if "fisheye" in model.lower() else "not a pinhole"
    return f"its lens is {kind} ({model:.40}). Undistort the images first, as `colmap image_undistorter` does."


def from_array(values: np.ndarray, size: Size, path: Path) -> np.ndarray:
    """Normalised [N, 4] from N camera matrices or rows of fx fy cx cy, in pixels of `size` or already normalised."""
    values = np.asarray(values, dtype=np.float64)
    padded = values.shape[-2:] in ((3, 4), (4, 4)) and not values[..., 1, 0].any()  # ScanNet's 4×4, or K with a column
    if values.shape[-2:] == (3, 3) or padded or values.shape[-1:] == (9,):
        matrices = (values[..., :3, :3] if padded else values).reshape(-1, 3, 3)
        if matrices[:, [1, 2, 2], [0, 0, 1]].any() or (matrices[:, 2, 2] != 1).any():
            raise MemopsError(f"{path}: expected the rows fx 0 cx, 0 fy cy and 0 0 1")
        values = matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]]
    if values.shape[-1:] != (4,) or values.ndim > 2:
        raise MemopsError(f"{path}: expected the rows fx 0 cx, 0 fy cy and 0 0 1, or one row fx fy cx cy")
    values = values.reshape(-1, 4)
    if not (np.isfinite(values).all() and (values[:, :2] > 0).all()):
        raise MemopsError(f"{path}: its focal lengths are not positive numbers")
    if (values[:, 2:] < _NORMALISED_BELOW).all():
        return values
    return values / np.tile(size[::-1], 2)


def among(found: dict[str, np.ndarray]) -> np.ndarray | None:
    """The array of an archive that is named as intrinsics, if there is just one."""
    named = [array for name, array in found.items() if _ARRAY_NAMES.fullmatch(name)]
    return named[0] if len(named) == 1 else None


def read_intrinsics(path: Path, size: Size) -> np.ndarray:
    """Normalised [N, 4]: one lens, or one for each pose."""
    if not arrays.is_array_file(path):
        return from_array(read_table(path, (3, 4, 9), _COLUMNS).values, size, path)
    found = arrays.read_arrays(path)
    values = among(found)
    if values is None:
        values = found.get("data", found.get(""))
    if values is None:
        raise MemopsError(f"{path}: has no array named intrinsics, K or data. It has {arrays.describe(found)}.")
    if "inds" in found and found["inds"].shape == values.shape[:1]:
        values = values[found["inds"].argsort()]
    return from_array(values, size, path)


def is_sideways(size: Size, other: Size) -> bool:
    """Whether one is clearly tall and the other clearly wide."""
    shapes = sorted(height / width for height, width in (size, other))
    return shapes[0] < 1 / _STRETCHED and shapes[1] > _STRETCHED


def doubt_of_centre(lenses: np.ndarray, size: Size, path: Path) -> str | None:
    """For lenses [N, 4] that were taken to be in pixels of `size`. A centre is near the middle of its own frame."""
    centre = np.median(lenses[:, 2:], axis=0)
    offset = centre - 0.5
    both_off = np.abs(offset).min() > _BOTH_OFF and offset[0] * offset[1] > 0
    if not both_off and np.abs(offset).max() <= _ONE_OFF:
        return None
    x, y = centre * size[::-1]
    doubt = f"{path}: the centre of its lens, ({x:g}, {y:g}), "
    if min(x, y) < 1:
        raise MemopsError(doubt + "is not inside the frame. Count it in pixels from the top left corner.")
    doubt += (
        f"fits frames of {2 * x:.0f}×{2 * y:.0f}, and these are {size[1]}×{size[0]}. "
        f"If it was found at that size, add --intrinsics-size {2 * x:.0f}x{2 * y:.0f}."
    )
    if np.abs(offset).max() > _IMPOSSIBLE:
        raise MemopsError(doubt)
    return doubt


def doubt_of_shape(lenses: np.ndarray, size: Size, pixel_aspect: Fraction, path: Path) -> str | None:
    """Normalised lenses [N, 4] survive any resizing, but no cropping."""
    shape = float(np.median(lenses[:, 1] / lenses[:, 0]))
    shown = size[1] * float(pixel_aspect) / size[0]
    if 1 / _STRETCHED < shape / shown < _STRETCHED:
        return None
    return (
        f"{path}: its lens fits frames {shape:.2f} times as wide as high, and these are {shown:.2f}. "
        "That is right if they were stretched. If they were cropped, give their own --intrinsics or --fov."
    )
