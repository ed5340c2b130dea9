"""Lenses as other tools give them: in a table, an array, or the records of a JSON or YAML file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from . import arrays
from .documents import Document, Record, is_document, numbers_in, read_document
from .headers import Column
from .tables import read_table
from .text import plain
from .trajectory import Lenses

COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "r8")
"""OpenCV's eight, and that of r⁸, which nerfstudio calls k4."""
_COLUMNS = (
    Column("fx", r"fx|fu|flx|focal(length)?x"),
    Column("fy", r"fy|fv|fly|focal(length)?y"),
    Column("cx", r"cx|cu|px|ppx|u0|principal(point)?x"),
    Column("cy", r"cy|cv|py|ppy|v0|principal(point)?y"),
)
NAME = re.compile(r"ks?|camera_?matrix|mtx|.*intrinsic.*", re.IGNORECASE)
_DISTORTION_NAME = re.compile(r"d|dist(ortion)?(_?(coef[a-z]*|params))?", re.IGNORECASE)
_MODEL_KEYS = ("camera_model", "camera_type", "distortion_model")
_PINHOLE = re.compile(r"(simple_)?(pinhole|radial)|(full_)?opencv|perspective|rad.*tan[a-z]*|plumb_bob|rational.*|none")
_OTHER_LENSES = ("is_fisheye", "equirectangular", "latlong")
"""instant-ngp's flags."""
_WIDTHS, _HEIGHTS = ("w", "width", "image_width", "render_width"), ("h", "height", "image_height", "render_height")
_NORMALISED_BELOW = 1.0
"""No frame has its centre within a pixel of its corner."""


def refusal(model: str) -> str:
    """Why a camera model that is no pinhole cannot be imported."""
    kind = "a fisheye" if re.search("fisheye|equidistant", model.lower()) else "not a pinhole"
    return f"its lens is {kind} ({model:.40}). Undistort the images first, as `colmap image_undistorter` does."


def coefficients(values: Any, where: object) -> np.ndarray:
    """Pad distortion coefficients in OpenCV's order to [9]."""
    found = np.ravel(values)
    if found[8:].any() or not np.isfinite(found).all():
        raise MemopsError(f"{where}: its distortion must be up to 8 finite numbers, {' '.join(COEFFICIENTS[:8])}")
    return np.pad(found[:8].astype(np.float64), (0, len(COEFFICIENTS) - len(found[:8])))


def from_array(values: np.ndarray, size: Size, path: Path) -> Lenses:
    """Read N camera matrices or rows of fx fy cx cy, in pixels of `size` or already normalised."""
    values = np.asarray(values, dtype=np.float64)
    padded = values.shape[-2:] in ((3, 4), (4, 4)) and not values[..., 1, 0].any()  # ScanNet's 4×4, or K with a column
    if values.shape[-2:] == (3, 3) or padded or values.shape[-1:] == (9,):
        matrices = (values[..., :3, :3] if padded else values).reshape(-1, 3, 3)
        if not matrices[:, :2, 2].any():  # Open3D, ARKit and MATLAB list the columns
            matrices = matrices.swapaxes(1, 2)
        if matrices[:, [1, 2, 2], [0, 0, 1]].any() or (matrices[:, 2, 2] != 1).any():
            raise MemopsError(f"{path}: expected the rows fx 0 cx, 0 fy cy and 0 0 1")
        values = matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]]
    if values.shape[-1:] != (4,) or values.ndim > 2 or not values.size:
        raise MemopsError(f"{path}: expected the rows fx 0 cx, 0 fy cy and 0 0 1, or one row fx fy cx cy")
    values = values.reshape(-1, 4)
    if not (np.isfinite(values).all() and (values[:, :2] > 0).all()):
        raise MemopsError(f"{path}: its focal lengths are not positive numbers")
    if (values[:, 2:] < _NORMALISED_BELOW).all():
        return Lenses(values)
    return Lenses(values / np.tile(size[::-1], 2), in_pixels=np.ones(len(values), bool))


def _only(found: dict[str, Any], name: re.Pattern[str]) -> Any:
    """Return the value whose key is such a name, if there is just one."""
    named = [value for key, value in found.items() if name.fullmatch(key)]
    return named[0] if len(named) == 1 else None


def in_arrays(found: dict[str, np.ndarray], size: Size, path: Path) -> Lenses | None:
    """Take the lenses from an archive's arrays, if one is named as intrinsics."""
    if (values := _only(found, NAME)) is None:
        return None
    lenses, distortion = from_array(values, size, path), _only(found, _DISTORTION_NAME)
    if distortion is None or distortion.size not in (4, 5, 8, 12, 14):
        return lenses
    return lenses._replace(distortion=np.tile(coefficients(distortion, path), (len(lenses.intrinsics), 1)))


def _number(record: Record, keys: Sequence[str], default: Any = None) -> Any:
    return next((np.float64(float(record[key])) for key in keys if key in record), default)


def _stated_size(record: Record) -> tuple[Any, Any]:
    width, height = map(float, record["resolution"]) if isinstance(record.get("resolution"), list) else (None, None)
    return _number(record, _HEIGHTS, height), _number(record, _WIDTHS, width)


def _intrinsics(record: Record, size: Size, path: Path) -> Lenses | None:
    """Read a lens from focal lengths, fields of view, or a matrix."""
    height, width = size
    fx, fy = _number(record, ("fl_x", "fx")), _number(record, ("fl_y", "fy"))
    if fx is None and "camera_angle_x" in record:
        fx = width / 2 / np.tan(float(record["camera_angle_x"]) / 2)
    if fy is None and "camera_angle_y" in record:
        fy = height / 2 / np.tan(float(record["camera_angle_y"]) / 2)
    if fx is None and "fov" in record and "render_height" in record:  # nerfstudio's is vertical, and in degrees
        fx = height / 2 / np.tan(np.radians(float(record["fov"])) / 2)
    if fx is not None:
        centre = _number(record, ("cx",), width / 2), _number(record, ("cy",), height / 2)
        return from_array(np.array([fx, fx if fy is None else fy, *centre]), size, path)
    if (given := _only(record, NAME)) is None:
        return None
    if isinstance(given, dict) and "data" not in given:
        return _intrinsics(given, size, path)
    return from_array(np.array(numbers_in(given), dtype=np.float64), size, path)


def _distortion(record: Record, path: Path) -> np.ndarray:
    if (listed := _only(record, _DISTORTION_NAME)) is not None:
        return coefficients(np.array(numbers_in(listed), dtype=np.float64), path)
    found = coefficients([float(record.get(key) or 0) for key in COEFFICIENTS[:8]], path)
    if "k5" not in record:
        found[[5, 8]] = found[[8, 5]]
    return found


def _check_pinhole(record: Record, path: Path) -> None:
    models = [str(record[key]) for key in _MODEL_KEYS if record.get(key)]
    for model in [key for key in _OTHER_LENSES if record.get(key)] + models:
        if not _PINHOLE.fullmatch(plain(model).strip(" .").lower()):
            raise MemopsError(f"{path}: {refusal(model)}")


def _in_record(record: Record, size: Size, path: Path) -> Lenses | None:
    _check_pinhole(record, path)
    height, width = _stated_size(record)
    if not all(side is None or 1 <= side < np.inf for side in (height, width)):
        raise MemopsError(f"{path}: its width and height are not positive numbers")
    with np.errstate(all="ignore"):
        found = _intrinsics(record, (height or size[0], width or size[1]), path)
    if found is None:
        return None
    rows = (len(found.intrinsics), 1)
    sizes = np.tile([int(height), int(width)], rows) if height and width else None
    return found._replace(lens_sizes=sizes, distortion=np.tile(_distortion(record, path), rows))


def in_document(document: Document, size: Size) -> Lenses | None:
    """Take a lens from each record. A value at the top holds for each record that has none of its own."""
    path, found = document.path, []
    for frame, own in enumerate(document.records or [{}]):
        try:
            lenses = _in_record(document.shared | own, size, path)
        except MemopsError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise MemopsError(f"{path}: the lens and size of frame {frame} must be numbers ({error})") from None
        if lenses is not None and len(lenses.intrinsics) > 1:  # the top lists a lens for each pose
            return lenses
        found.append(lenses)
    if not (known := [lenses for lenses in found if lenses is not None]):
        return None
    if len(known) < len(found):
        raise MemopsError(f"{path}: frame {found.index(None)} has no lens, and other frames have one")
    fields = [None if any(part is None for part in parts) else np.concatenate(parts) for parts in zip(*known)]
    return Lenses(*fields)  # type: ignore[arg-type]


def _in_table(path: Path, size: Size) -> Lenses:
    named = [Column(name, name) for name in COEFFICIENTS[:8]]
    table = read_table(path, (3, 4, 9), _COLUMNS, optional=named)
    if not (extra := [title for title in table.titles[4:] if title in COEFFICIENTS]):
        return from_array(table.values, size, path)
    distortion = np.zeros((len(table.values), len(COEFFICIENTS)))
    distortion[:, [COEFFICIENTS.index(title) for title in extra]] = table.values[:, -len(extra) :]
    return from_array(table.values[:, : -len(extra)], size, path)._replace(distortion=distortion)


def read_lenses(path: Path, size: Size) -> Lenses:
    """Read a file of one lens, or of one for each pose."""
    if is_document(path):
        document = read_document(path)
        if set(document.shared) == {""}:  # a bare list of numbers
            document = Document(path, {"k": document.shared[""]})
        if (found := in_document(document, size)) is None:
            raise MemopsError(f"{path}: has no lens: no fx or fl_x, and nothing named K, intrinsics or camera_matrix")
        return found
    if not arrays.is_array_file(path):
        return _in_table(path, size)
    named = arrays.read_arrays(path)
    if unnamed := [name for name in ("data", "") if name in named and _only(named, NAME) is None]:
        named["K"] = named[unnamed[0]]
    if (found := in_arrays(named, size, path)) is None:
        raise MemopsError(f"{path}: has no array named intrinsics, K or data. It has {arrays.describe(named)}.")
    if "inds" in named and named["inds"].shape == found.intrinsics.shape[:1]:
        return found._replace(intrinsics=found.intrinsics[named["inds"].argsort()])
    return found
