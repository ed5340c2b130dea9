"""Matrices: in text, in NumPy's files, in JSON, or in a folder with a file a frame."""

import re
from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError

from .. import layout
from . import arrays, lenses, order, text
from .documents import Document, is_document, numbers_in, read_document
from .tables import read_table
from .trajectory import Lenses, Poses, Reading, check_count

_SUFFIXES = (".txt", ".csv", ".npy")
_SHAPES = {(4, 4): (4, 4), (3, 4): (3, 4), (16,): (4, 4), (12,): (3, 4)}
"""A pose's shape as it is stored, and as a matrix."""
_CAMERA_TO_WORLD = re.compile(r"c2w|cam(era)?_?(2|to)_?world", re.IGNORECASE)
_WORLD_TO_CAMERA = re.compile(r"w2c|world_?(2|to)_?cam", re.IGNORECASE)


def _read_text(path: Path, is_path: bool = False) -> np.ndarray:
    """[T, 3 or 4, 4] from a row-major matrix a line, or from a line for each row."""
    rows = read_table(path, (16, 12, 4), is_path=is_path).values
    if rows.shape[1] > 4:
        return rows.reshape(len(rows), -1, 4)
    corners = np.isclose(rows[3::4, 3], 1)  # of 4×4 matrices, by row or by column
    if len(rows) % 3 == 0 and 2 * corners.sum() <= len(corners):
        return rows.reshape(-1, 3, 4)
    if len(rows) % 4:
        raise MemopsError(f"{path}: {len(rows)} rows of 4 numbers are not a whole number of matrices")
    return rows.reshape(-1, 4, 4)


def _as_matrices(array: np.ndarray | None) -> np.ndarray | None:
    for stored in () if array is None else (array.shape[1:], array.shape):
        if stored in _SHAPES:
            return np.asarray(array, dtype=np.float64).reshape(-1, *_SHAPES[stored])
    return None


def _choose(found: dict[str, np.ndarray], path: Path, reading: Reading) -> tuple[str, np.ndarray]:
    """Find the name and matrices of the array of poses. A name that says which way they map is obeyed."""
    stacks = {name: _as_matrices(array) for name, array in found.items() if not lenses.NAME.fullmatch(name)}
    candidates = {name: stack for name, stack in stacks.items() if stack is not None and name != "inds"}
    if not candidates:
        has_rows = any(array.shape[-1:] in ((7,), (8,)) for array in found.values())
        raise MemopsError(
            f"{path}: has no array [frames, 4, 4] or [frames, 3, 4]. It has {arrays.describe(found):.200}."
            + (" For positions and quaternions, use --format tum|tartanair|spatialvid." if has_rows else "")
        )
    longest = max(map(len, candidates.values()))
    names = [name for name, stack in candidates.items() if len(stack) == longest]
    if reading.camera is not None and not (names := [name for name in candidates if name.lower() == reading.camera]):
        raise MemopsError(f"{path}: has no poses named '{reading.camera}'. It has {', '.join(candidates):.200}.")
    wanted, opposite = _CAMERA_TO_WORLD, _WORLD_TO_CAMERA
    if reading.world_to_camera:
        wanted, opposite = opposite, wanted
    names = [name for name in names if wanted.search(name)] or names
    if len(names) > 1:
        raise MemopsError(f"{path}: {' and '.join(names[:2])} could each be the poses. Add --camera {'|'.join(names)}.")
    if opposite.search(names[0]):
        remedy = "Leave out" if reading.world_to_camera else "Add"
        raise MemopsError(
            f"{path}: the name '{names[0]}' says that its poses map the other way. {remedy} --world-to-camera."
        )
    return names[0], candidates[names[0]]


def _to_c2w(matrices: np.ndarray, reading: Reading, path: Path) -> np.ndarray:
    acts_on_rows = reading.axes == "unreal" and matrices.shape[1] == 4 and not matrices[:, :3, 3].any()
    return reading.to_c2w(matrices.swapaxes(1, 2) if acts_on_rows else matrices, path)


def _read_archive(path: Path, reading: Reading) -> Poses:
    found = arrays.read_arrays(path)
    _, matrices = _choose(found, path, reading)
    poses = Poses(c2w=_to_c2w(matrices, reading, path)).with_lenses(lenses.in_arrays(found, reading.size, path), path)
    if "inds" not in found or found["inds"].shape != (len(matrices),):
        return poses
    numbers = found["inds"].astype(np.float64)  # ViPE's frame numbers
    return attrs.evolve(poses, numbers=numbers).take(numbers.argsort())


def _in_document(document: Document, reading: Reading) -> np.ndarray:
    """Take the matrices [T, 3 or 4, 4] from the records, or from one list of them all."""
    values = document.first or document.shared
    rotation = numbers_in(values.get("rotation"))
    if document.records and reading.camera in values:  # even if it is damaged, which the column then says
        name = reading.camera
    elif document.records and rotation is not None and rotation.size == 9:  # Gaussian splatting's
        rotations, positions = document.column("rotation", (3, 3), (9,)), document.column("position", (3,))
        return np.array([np.column_stack([turn.reshape(3, 3), place]) for turn, place in zip(rotations, positions)])
    else:
        found = {key: array for key, value in values.items() if (array := numbers_in(value)) is not None}
        name, matrices = _choose(found, document.path, reading)
        if not document.records:
            return matrices
    return np.array([[*matrix.reshape(-1, 4), (0, 0, 0, 1)][:4] for matrix in document.column(name, *_SHAPES)])


def read_json(path: Path, reading: Reading, key: str | None = None) -> Poses:
    """Read a JSON file's matrices, lenses and names of images. A format may fix the `key` of its matrices."""
    document = read_document(path, reading.camera)
    camera = None if reading.camera == document.holder else reading.camera
    matrices = _in_document(document, attrs.evolve(reading, camera=camera or key))
    poses = Poses(c2w=_to_c2w(matrices, reading, path), names=document.names, numbers=document.numbers)
    return poses.with_lenses(lenses.in_document(document, reading.size), path)


def read_worldplay(path: Path, reading: Reading) -> Poses:
    """Read HY-WorldPlay's JSON, whose lens is for a frame twice as large as its centre."""
    poses = read_json(path, reading, "extrinsic")
    if poses.intrinsics is None or not (poses.intrinsics > 0).all():
        raise MemopsError(f"{path}: each frame needs a K, with its centre in the frame")
    return poses.with_lenses(Lenses(poses.intrinsics / np.tile(2 * poses.intrinsics[:, 2:], 2)), path)


def read_llff(path: Path, reading: Reading) -> Poses:
    """Read rows of a 3×5 matrix and two bounds. Its columns are down, right, back, the position, and (H, W, focal)."""
    rows = read_table(path, (17,), is_path=reading.is_path).values
    down, right, back, position, lens = np.moveaxis(rows[:, :15].reshape(-1, 3, 5), 2, 0)
    if not (lens >= 1).all():
        raise MemopsError(f"{path}: its heights, widths and focal lengths are not all positive")
    height, width, focal = lens.T
    intrinsics = np.column_stack([focal / width, focal / height, np.full((len(rows), 2), 0.5)])
    poses = Poses(c2w=reading.to_c2w(np.stack([right, -down, back, position], 2), path))
    return poses.with_lenses(Lenses(intrinsics, lens[:, :2].round()), path)


def _read_one(path: Path, reading: Reading) -> np.ndarray | None:
    """[4, 4], or None for a matrix of -inf or NaN, which is how ScanNet marks a frame that it lost."""
    if arrays.is_array_file(path):
        _, matrices = _choose(arrays.read_arrays(path), path, reading)
        if not np.isfinite(matrices[:, :3]).any():
            return None
    else:
        cells = [cell for _, line in text.read_lines(path) for cell in text.split(line)]
        if cells and all(map(text.is_missing, cells[:12])):
            return None
        matrices = _read_text(path)
    if len(matrices) != 1:
        raise MemopsError(f"{path}: has {len(matrices)} poses, and a folder of poses needs one in each file")
    return _to_c2w(matrices, reading, path)[0]


def _read_folder(folder: Path, reading: Reading) -> Poses:
    files = [path for path in layout.visible(folder) if path.suffix.lower() in _SUFFIXES and path.is_file()]
    files = order.largest_series(files)
    if not files:
        raise MemopsError(f"{folder}: has no numbered files of poses ({' '.join(_SUFFIXES)})")
    check_count(len(files), folder)
    found = [_read_one(path, reading) for path in files]
    numbers = order.numbers_in([path.stem for path in files])
    return Poses(
        c2w=np.stack([np.eye(4) if pose is None else pose for pose in found]),
        numbers=numbers,
        tracked=np.array([pose is not None for pose in found]),
    )


def read_matrices(path: Path, reading: Reading) -> Poses:
    """Read 4×4 or 3×4 matrices from a file, or from a folder with a file a frame.

    In a `.npz` or JSON file, the poses are the array of that shape, or the matrix in each record. A name with `c2w` or
    `w2c` in it is obeyed, and ViPE's `inds` number the frames. Unreal's matrices, with the position in the last row,
    are read too. In a folder, a matrix of `-inf` marks a lost frame, which is left out.
    """
    if path.is_dir():
        return _read_folder(path, reading)
    if arrays.is_array_file(path):
        return _read_archive(path, reading)
    if is_document(path):
        return read_json(path, reading)
    return Poses(c2w=_to_c2w(_read_text(path, reading.is_path), reading, path))
