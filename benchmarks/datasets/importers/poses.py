"""Other tools' pose files, as OpenCV camera-to-world matrices in the file's own unit."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np
from scipy.spatial.transform import Rotation

from memops import MemopsError
from memops.errors import one_line
from memops.interfaces import Size
from memops.storage import read_json

from .. import unreal
from .order import natural
from .text import is_comment, numbers, read_lines, table

Axes = Literal["opencv", "opengl", "unreal"]
_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
_ONE_FOCAL = ("SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_TWO_FOCALS = ("PINHOLE", "OPENCV", "FULL_OPENCV")


@attrs.frozen(eq=False)
class Poses:
    """`c2w` [T, 4, 4] in frame order; normalised `intrinsics` [T, 4] and image `names`, if the format has them."""

    c2w: np.ndarray
    intrinsics: np.ndarray | None = None
    names: Sequence[str] | None = None
    distorted: bool = False


def _rigid(matrices: np.ndarray, path: Path) -> np.ndarray:
    """The matrices with rounding taken out of their rotations, if that is all that is wrong with them."""
    rotations = matrices[:, :3, :3]
    faults = {
        "has a number that is not finite, or is absurdly large": ~(np.abs(matrices) < 1e9).all((1, 2)),
        "does not end in 0 0 0 1: matrices are read row by row": np.abs(matrices[:, 3] - [0, 0, 0, 1]).max(1) > 1e-4,
    }
    with np.errstate(all="ignore"):
        faults["is not a rotation and a translation"] = np.abs(rotations.mT @ rotations - np.eye(3)).max((1, 2)) > 0.02
        faults["is a reflection: check its axes"] = np.linalg.det(rotations) < 0
    for fault, found in faults.items():
        if found.any():
            raise MemopsError(f"{path}: the pose of frame {found.argmax()} {fault}")
    matrices = matrices.copy()
    matrices[:, :3, :3] = Rotation.from_matrix(rotations).as_matrix()
    return matrices


def _from_quaternions(xyzw: np.ndarray, positions: np.ndarray, path: Path) -> np.ndarray:
    if (wrong := np.abs(np.linalg.norm(xyzw, axis=1) - 1) > 0.02).any():
        raise MemopsError(f"{path}: the quaternion of frame {wrong.argmax()} is not of unit length")
    matrices = np.tile(np.eye(4), (len(xyzw), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = Rotation.from_quat(xyzw).as_matrix(), positions
    return matrices


def _to_opencv(c2w: np.ndarray, axes: Axes) -> np.ndarray:
    if axes == "unreal":
        return unreal.from_matrices(c2w[:, :3, :3], 100 * c2w[:, :3, 3])
    return c2w @ _OPENGL if axes == "opengl" else c2w


def read_matrices(path: Path, axes: Axes, world_to_camera: bool) -> Poses:
    """A row-major 4×4 or 3×4 matrix a line, or 4×4 matrices of four lines each."""
    rows = table(path, 16, 12, 4)
    if rows.shape[1] == 12:
        rows = np.hstack([rows, np.tile([0, 0, 0, 1], (len(rows), 1))])
    if rows.size % 16:
        raise MemopsError(f"{path}: {len(rows)} rows of 4 numbers are not a whole number of matrices")
    matrices = rows.reshape(-1, 4, 4)
    if axes == "unreal" and not matrices[:, :3, 3].any():  # Unreal's own matrices act on row vectors
        matrices = matrices.mT
    matrices = _rigid(matrices, path)
    return Poses(_to_opencv(np.linalg.inv(matrices) if world_to_camera else matrices, axes))


def read_tum(path: Path, axes: Axes = "opencv") -> Poses:
    """`timestamp tx ty tz qx qy qz qw` a line, camera-to-world."""
    rows = table(path, 8, names=("timestamp|time|t", "tx|x", "ty|y", "tz|z", "qx", "qy", "qz", "qw"))
    if (back := np.diff(rows[:, 0]) <= 0).any():
        raise MemopsError(f"{path}: the timestamp of frame {back.argmax() + 1} is not after the one before")
    return Poses(_to_opencv(_rigid(_from_quaternions(rows[:, 4:], rows[:, 1:4], path), path), axes))


def _colmap_images(path: Path) -> Iterator[tuple[str, float, list[float]]]:
    for line, text in read_lines(path):
        fields = text.split(maxsplit=9)
        # A line of 2D points has only numbers, in threes. It may be empty, so its place says nothing.
        if is_comment(text) or (len(text.split()) % 3 == 0 and re.fullmatch(r"[-+.\deE\s]*", text)):
            continue
        if len(fields) < 10:
            raise MemopsError(f"{path}, line {line}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
        values = numbers(fields[:9], path, line)
        yield fields[9], values[8], values[1:8]


def _colmap_cameras(path: Path) -> dict[float, tuple[np.ndarray, bool]]:
    cameras = {}
    for line, text in read_lines(path):
        if is_comment(text):
            continue
        number, model, *rest = [*text.split(), ""][: max(len(text.split()), 2)]
        focals = 1 if model in _ONE_FOCAL else 2
        key, *values = numbers([number, *rest], path, line)
        if model not in _ONE_FOCAL + _TWO_FOCALS or len(values) < 4 + focals or min(values[: 2 + focals]) <= 0:
            raise MemopsError(f"{path}, line {line}: not a whole {' or '.join(_ONE_FOCAL + _TWO_FOCALS)} camera")
        lens = np.array([values[2], values[1 + focals], *values[2 + focals : 4 + focals]]) / (values[:2] * 2)
        cameras[key] = lens, any(values[4 + focals :])
    return cameras


def read_colmap(path: Path, lenses: bool = True) -> Poses:
    """`images.txt` (world-to-camera), or its folder, with the `cameras.txt` beside it. Frames go by name."""
    path = path / "images.txt" if path.is_dir() else path
    if not (images := sorted(_colmap_images(path), key=lambda image: natural(image[0]))):
        raise MemopsError(f"{path}: has no images")
    names, keys, values = zip(*images)
    rows = np.array(values)
    c2w = np.linalg.inv(_rigid(_from_quaternions(rows[:, [1, 2, 3, 0]], rows[:, 4:], path), path))
    if not lenses or not (beside := path.with_name("cameras.txt")).exists():
        return Poses(c2w, None, names)
    cameras = _colmap_cameras(beside)
    if unknown := set(keys) - set(cameras):
        raise MemopsError(f"{beside}: has no camera {min(unknown):g}")
    return Poses(c2w, np.stack([cameras[key][0] for key in keys]), names, any(cameras[key][1] for key in keys))


def _transforms_lens(frame: dict[str, Any], size: Size) -> list[float]:
    width, height = float(frame.get("w", size[1])), float(frame.get("h", size[0]))
    fx = frame["fl_x"] if "fl_x" in frame else width / 2 / np.tan(frame["camera_angle_x"] / 2)
    fy = frame.get("fl_y", height / 2 / np.tan(frame["camera_angle_y"] / 2) if "camera_angle_y" in frame else fx)
    return [fx / width, fy / height, frame.get("cx", width / 2) / width, frame.get("cy", height / 2) / height]


def read_transforms(path: Path, size: Size) -> Poses:
    """NeRF's `transforms.json`: camera-to-world with OpenGL's axes. Frames go by name."""
    data = read_json(path)
    try:
        shared = {key: value for key, value in data.items() if key != "frames"}
        frames = sorted((shared | frame for frame in data["frames"]), key=lambda frame: natural(frame["file_path"]))
        rows = [[*frame["transform_matrix"], [0, 0, 0, 1]][:4] for frame in frames]
        c2w = np.array(rows, dtype=np.float64).reshape(max(len(frames), 1), 4, 4)
        known = all("fl_x" in frame or "camera_angle_x" in frame for frame in frames)
        with np.errstate(all="ignore"):
            lenses = np.array([_transforms_lens(frame, size) for frame in frames], dtype=np.float64) if known else None
        if any(frame.get("camera_model", "PINHOLE") not in _ONE_FOCAL + _TWO_FOCALS for frame in frames):
            raise ValueError("its camera_model is not a pinhole")
        if lenses is not None and not (np.isfinite(lenses).all() and (lenses[:, :2] > 0).all()):
            raise ValueError("its focal lengths are not positive numbers")
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise MemopsError(
            f"{path}: expected 'frames', each with a file_path and a 4×4 transform_matrix ({one_line(error)})"
        ) from None
    distorted = any(frame.get(key) for frame in frames for key in ("k1", "k2", "p1", "p2"))
    return Poses(_to_opencv(_rigid(c2w, path), "opengl"), lenses, [frame["file_path"] for frame in frames], distorted)


def read_intrinsics(path: Path, size: Size) -> np.ndarray:
    """A 3×3 matrix, or `fx fy cx cy`, in pixels of a frame of `size`; normalised."""
    values = table(path, 3, 4, 9, names=("fx", "fy", "cx", "cy")).flatten()
    if len(values) == 9 and not values[[3, 6, 7]].any() and values[8] == 1:
        values = values[[0, 4, 2, 5]]
    if len(values) != 4 or values[:2].min() <= 0:
        raise MemopsError(f"{path}: expected the rows fx 0 cx, 0 fy cy and 0 0 1, or one row fx fy cx cy")
    lens = values / np.tile(size[::-1], 2)
    if np.abs(lens[2:] - 0.5).max() > 0.2:
        raise MemopsError(
            f"{path}: its centre ({values[2]:g}, {values[3]:g}) is far from that of a {size[1]}×{size[0]} frame. "
            "Give it in pixels of these frames."
        )
    return lens
