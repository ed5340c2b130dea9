"""Plain matrices: in a text file, a .npy or .npz file, or a folder with a file a frame."""

import re
from pathlib import Path

import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from .. import layout
from . import arrays, lenses, order, text
from .tables import read_table
from .trajectory import Convention, Poses

_SUFFIXES = (".txt", ".csv", ".npy")
_SHAPES = {(4, 4): (4, 4), (3, 4): (3, 4), (16,): (4, 4), (12,): (3, 4)}
"""A pose's shape as it is stored, and as a matrix."""
_CAMERA_TO_WORLD = re.compile(r"c2w|cam(era)?_?(2|to)_?world", re.IGNORECASE)
_WORLD_TO_CAMERA = re.compile(r"w2c|world_?(2|to)_?cam", re.IGNORECASE)


def read_text(path: Path) -> np.ndarray:
    """[T, 3 or 4, 4] from a row-major matrix a line, or from a line for each row."""
    rows = read_table(path, (16, 12, 4)).values
    if rows.shape[1] > 4:
        return rows.reshape(len(rows), -1, 4)
    corners = np.isclose(rows[3::4, 3], 1)  # of 4×4 matrices, by row or by column
    if len(rows) % 3 == 0 and 2 * corners.sum() <= len(corners):
        return rows.reshape(-1, 3, 4)
    if len(rows) % 4:
        raise MemopsError(f"{path}: {len(rows)} rows of 4 numbers are not a whole number of matrices")
    return rows.reshape(-1, 4, 4)


def _as_matrices(array: np.ndarray) -> np.ndarray | None:
    for stored in (array.shape[1:], array.shape):
        if stored in _SHAPES:
            return np.asarray(array, dtype=np.float64).reshape(-1, *_SHAPES[stored])
    return None


def _choose(found: dict[str, np.ndarray], path: Path, world_to_camera: bool) -> np.ndarray:
    """The array of poses. A name that says which way they map is obeyed."""
    stacks = {name: _as_matrices(array) for name, array in found.items() if array is not lenses.among(found)}
    candidates = {name: stack for name, stack in stacks.items() if stack is not None and name != "inds"}
    longest = max(map(len, candidates.values()), default=0)
    names = [name for name, stack in candidates.items() if len(stack) == longest]
    if not names:
        raise MemopsError(f"{path}: has no array [frames, 4, 4] or [frames, 3, 4]. It has {arrays.describe(found)}.")
    wanted, opposite = _CAMERA_TO_WORLD, _WORLD_TO_CAMERA
    if world_to_camera:
        wanted, opposite = opposite, wanted
    names = [name for name in names if wanted.search(name)] or names
    if len(names) > 1:
        raise MemopsError(f"{path}: {' and '.join(names)} could each be the poses. Save the right one as a .npy file.")
    if opposite.search(names[0]):
        remedy = "Leave out" if world_to_camera else "Add"
        raise MemopsError(
            f"{path}: the name '{names[0]}' says that its poses map the other way. {remedy} --world-to-camera."
        )
    return candidates[names[0]]


def _to_c2w(matrices: np.ndarray, convention: Convention, path: Path) -> np.ndarray:
    acts_on_rows = convention.axes == "unreal" and matrices.shape[1] == 4 and not matrices[:, :3, 3].any()
    return convention.to_c2w(matrices.swapaxes(1, 2) if acts_on_rows else matrices, path)


def _read_archive(path: Path, convention: Convention, size: Size) -> Poses:
    found = arrays.read_arrays(path)
    c2w = _to_c2w(_choose(found, path, convention.world_to_camera), convention, path)
    intrinsics = None
    if (given := lenses.among(found)) is not None:
        intrinsics = lenses.from_array(given, size, path)
        if len(intrinsics) not in (1, len(c2w)):
            raise MemopsError(f"{path}: has {len(c2w)} poses and {len(intrinsics)} lenses")
        intrinsics = np.broadcast_to(intrinsics, (len(c2w), 4)).copy()
    if "inds" not in found or found["inds"].shape != (len(c2w),):
        return Poses(c2w=c2w, intrinsics=intrinsics)
    numbers = found["inds"].astype(np.float64)  # ViPE's frame numbers
    return Poses(c2w=c2w, intrinsics=intrinsics, numbers=numbers).take(numbers.argsort())


def _read_one(path: Path, convention: Convention) -> np.ndarray | None:
    """[4, 4], or None for a matrix of -inf or NaN, which is how ScanNet marks a frame that it lost."""
    if arrays.is_array_file(path):
        matrices = _choose(arrays.read_arrays(path), path, convention.world_to_camera)
        if not np.isfinite(matrices[:, :3]).any():
            return None
    else:
        cells = [cell for _, line in text.read_lines(path) for cell in text.split(line)]
        if cells and all(map(text.is_missing, cells[:12])):
            return None
        matrices = read_text(path)
    if len(matrices) != 1:
        raise MemopsError(f"{path}: has {len(matrices)} poses, and a folder of poses needs one in each file")
    return _to_c2w(matrices, convention, path)[0]


def _read_folder(folder: Path, convention: Convention) -> Poses:
    files = [path for path in layout.visible(folder) if path.suffix.lower() in _SUFFIXES and path.is_file()]
    files = order.largest_series(files)
    if not files:
        raise MemopsError(f"{folder}: has no numbered files of poses ({' '.join(_SUFFIXES)})")
    found = [_read_one(path, convention) for path in files]
    numbers = order.numbers_in([path.stem for path in files])
    return Poses(
        c2w=np.stack([np.eye(4) if pose is None else pose for pose in found]),
        numbers=numbers,
        tracked=np.array([pose is not None for pose in found]),
    )


def read_matrices(path: Path, convention: Convention, size: Size) -> Poses:
    if path.is_dir():
        return _read_folder(path, convention)
    if arrays.is_array_file(path):
        return _read_archive(path, convention, size)
    return Poses(c2w=_to_c2w(read_text(path), convention, path))
