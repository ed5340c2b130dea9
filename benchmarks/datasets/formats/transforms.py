"""NeRF's `transforms.json`, as Blender's scenes, instant-ngp and nerfstudio have it."""

from pathlib import Path
from typing import Any

import numpy as np

from memops import MemopsError
from memops.errors import one_line
from memops.interfaces import Size
from memops.storage import read_json

from . import lenses, order
from .colmap import PINHOLES
from .trajectory import Convention, Poses

_OTHER_LENSES = ("is_fisheye", "equirectangular", "latlong")
"""instant-ngp's flags."""
_DISTORTION = ("k1", "k2", "k3", "k4", "p1", "p2")


def _check_pinhole(frame: dict[str, Any], path: Path) -> None:
    flagged = [key for key in _OTHER_LENSES if frame.get(key)]
    model = flagged[0] if flagged else str(frame.get("camera_model") or "PINHOLE")
    if model.upper() not in PINHOLES:
        raise MemopsError(f"{path}: {lenses.refusal(model)}")


def _lens(frame: dict[str, Any], size: Size) -> list[float]:
    width, height = float(frame.get("w", size[1])), float(frame.get("h", size[0]))
    fx = frame["fl_x"] if "fl_x" in frame else width / 2 / np.tan(frame["camera_angle_x"] / 2)
    if "fl_y" in frame:
        fy = frame["fl_y"]
    elif "camera_angle_y" in frame:
        fy = height / 2 / np.tan(frame["camera_angle_y"] / 2)
    else:
        fy = fx
    return [fx / width, fy / height, frame.get("cx", width / 2) / width, frame.get("cy", height / 2) / height]


def _lenses(frames: list[dict[str, Any]], size: Size, path: Path) -> tuple[np.ndarray | None, Size | None]:
    """The normalised lenses [T, 4], and the size of frame that the file states."""
    known = ["fl_x" in frame or "camera_angle_x" in frame for frame in frames]
    if not any(known):
        return None, None
    if not all(known):
        raise MemopsError(f"{path}: {frames[known.index(False)]['file_path']} has no fl_x, and other frames have one")
    try:
        with np.errstate(all="ignore"):
            found = np.array([_lens(frame, size) for frame in frames], dtype=np.float64)
        stated = (int(frames[0]["h"]), int(frames[0]["w"])) if {"w", "h"} <= set(frames[0]) else None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise MemopsError(f"{path}: w, h, fl_x, fl_y, cx and cy must be numbers ({one_line(error)})") from None
    if not (np.isfinite(found).all() and (found[:, :2] > 0).all()) or (stated and min(stated) < 1):
        raise MemopsError(f"{path}: its focal lengths and sizes are not all positive numbers")
    return found, stated


def read_transforms(path: Path, convention: Convention, size: Size) -> Poses:
    """Frames go by name. A value at the top holds for each frame that has none of its own."""
    path = path / "transforms.json" if path.is_dir() else path
    data = read_json(path)
    try:
        shared = {key: value for key, value in data.items() if key != "frames"}
        frames = order.in_order((shared | frame for frame in data["frames"]), lambda frame: frame["file_path"])
        rows = [[*frame["transform_matrix"], [0, 0, 0, 1]][:4] for frame in frames]
        matrices = np.array(rows, dtype=np.float64).reshape(max(len(frames), 1), 4, 4)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise MemopsError(
            f"{path}: expected 'frames', each with a file_path and a 4×4 transform_matrix ({one_line(error)})"
        ) from None
    for frame in frames:
        _check_pinhole(frame, path)
    intrinsics, stated = _lenses(frames, size, path)
    distorted = any(frame.get(key) for frame in frames for key in _DISTORTION)
    return Poses(
        c2w=convention.to_c2w(matrices, path),
        intrinsics=intrinsics,
        lens_sizes=None if stated is None else np.tile(stated, (len(frames), 1)),
        names=[frame["file_path"] for frame in frames],
        warnings=[lenses.DISTORTED] if distorted else [],
    )
