"""NumPy's .npy and .npz files. Nothing here reads a pickle."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from memops import MemopsError
from memops.errors import one_line
from memops.files.storage import MAX_TEXT_BYTES

from ..depth import map_array


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def _members(path: Path) -> dict[str, np.ndarray]:
    """Read an archive's arrays, passing over Python objects and anything as large as the frames."""
    found = {}
    with path.open("rb") as file, np.load(file) as archive:
        for member in archive.zip.infolist():
            if member.file_size <= MAX_TEXT_BYTES:
                with suppress(ValueError):
                    found[member.filename.removesuffix(".npy")] = np.asarray(archive[member.filename])
    return found


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of numbers by name, without a leading batch axis of one. That of a .npy file is named ""."""
    if not path.is_file():
        raise MemopsError(f"{path}: no such file")
    if path.suffix.lower() == ".npy":
        found = {"": map_array(path)}
    else:
        try:
            found = _members(path)
        except Exception as error:  # zipfile's, zlib's and NumPy's
            raise MemopsError(f"{path}: is cut off, or is not a .npz file ({one_line(error)})") from None
    numeric = {name: array for name, array in found.items() if array.dtype.kind in "fiu" and array.size}
    return {name: array[0] if array.ndim == 4 and len(array) == 1 else array for name, array in numeric.items()}


def describe(arrays: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {list(array.shape)}".strip() for name, array in arrays.items()) or "no array of numbers"
