"""Depth maps as other tools store them: a file a frame, in a folder or a zip, or one array of them all."""

import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import numpy as np

from memops import MemopsError
from memops.errors import one_line

from ..datasets import depth, layout, video
from ..datasets.formats import images, order

_NAMES = ("depth", "depths")
_EXR_CHANNELS = ("Z", "Y", "R", "V")
_BGRA = [2, 1, 0, 3]
_LEAST_TOP_BYTE, _MOST_TOP_BYTE = 0x3A, 0x4F
"""Of a float32 from half a millimetre up. In an ordinary picture that byte, the alpha, is 255."""


@attrs.frozen(eq=False)
class StoredMaps:
    """`read` gives a map [h, w] by its index, as it is stored. `files` is empty for one array."""

    count: int
    read: Callable[[int], np.ndarray]
    files: list[Path] = attrs.field(factory=list)


def _read_exr(path: Path) -> np.ndarray:
    import OpenEXR

    try:
        with OpenEXR.File(str(path), separate_channels=True) as file:
            channels = {name: np.array(channel.pixels) for name, channel in file.channels().items()}
    except Exception as error:  # OpenEXR's are of several kinds
        raise MemopsError(f"{path}: is cut off, or is not an EXR image ({one_line(error)})") from None
    names = [name for name in _EXR_CHANNELS if name in channels][:1] or list(channels)
    if len(names) != 1:
        raise MemopsError(f"{path}: has no channel Z. It has {', '.join(channels):.100}.")
    return channels[names[0]]


def _read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() != ".npz":
        return depth.map_array(path)
    try:
        with path.open("rb") as file, np.load(file) as archive:
            present = archive.files
            names = [name for name in present if name.lower() in _NAMES] or present
            if len(names) == 1:
                return np.asarray(archive[names[0]])
    except Exception as error:  # zipfile's, zlib's and NumPy's
        raise MemopsError(f"{path}: is cut off, or is not a .npz file ({one_line(error)})") from None
    raise MemopsError(f"{path}: has no array named depth. It has {', '.join(present):.100}.")


def _is_packed(path: Path) -> bool:
    """Tell whether an image's four bytes a pixel are one float32, as in TartanAir V2."""
    with images.opened(path) as image:
        return image.mode == "RGBA" and _LEAST_TOP_BYTE <= np.median(np.array(image)[..., 3]) <= _MOST_TOP_BYTE


def _read_file(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".exr":
        values = _read_exr(path)
    elif path.suffix.lower() in (".npy", ".npz"):
        values = _read_array(path)
    else:
        with images.opened(path) as image:
            values = np.array(image)
        if values.shape[2:] == (4,):  # OpenCV wrote it, and has blue first
            values = np.ascontiguousarray(values[..., _BGRA]).view("<f4")
    if values.squeeze().ndim != 2 or values.dtype.kind not in "fiu":
        raise MemopsError(f"{path}: holds {values.dtype} of shape {list(values.shape)}, not one depth map")
    return values.squeeze()


def _in_folder(folder: Path) -> StoredMaps:
    pictures = images.find(folder)
    files = [path for path in layout.visible(folder) if path.suffix.lower() == ".npy"]
    files += [path for path in pictures if images.is_depth(path)]
    files = files or [path for path in layout.visible(folder) if path.suffix.lower() in (".exr", ".npz")]
    files = files or [path for path in pictures if _is_packed(path)]
    registered = [path for path in files if path.stem.endswith(".proj")]  # beside 7-Scenes' own maps
    if not (files := order.largest_series(registered or files)):
        cause = " Its images have 8 bits a channel, which show depth and do not measure it." if pictures else ""
        raise MemopsError(f"{folder}: has no numbered depth maps: .npy, .npz, EXR, 16-bit PNG, or TIFF.{cause}")
    return StoredMaps(len(files), lambda index: _read_file(files[index]), files)


def _in_array(path: Path) -> StoredMaps:
    stack = _read_array(path)
    stack = stack.squeeze() if stack.ndim > 3 else stack
    if stack.ndim != 3 or stack.dtype.kind not in "fiu":
        raise MemopsError(f"{path}: holds {stack.dtype} of shape {list(stack.shape)}, not [frames, height, width]")
    return StoredMaps(len(stack), stack.__getitem__)


def _unpack(path: Path, folder: Path) -> Path:
    """Unpack a zip, and return the folder that holds its files."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size <= (limit := min(video.MAX_BYTES, shutil.disk_usage(folder).free)):
                archive.extractall(folder)
    except Exception as error:  # zipfile's and zlib's
        raise MemopsError(f"{path}: is cut off, or is not a zip ({one_line(error)})") from None
    if size > limit:
        raise MemopsError(f"{path}: unpacks to {size / 2**30:.1f} GB, over the limit of {limit / 2**30:.1f} GB here")
    entries = layout.visible(folder)
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


@contextmanager
def opened(path: Path) -> Iterator[StoredMaps]:
    if not path.exists():
        raise MemopsError(f"{path}: no such file or folder")
    if path.is_dir() or path.suffix.lower() != ".zip":
        yield _in_folder(path) if path.is_dir() else _in_array(path)
        return
    with TemporaryDirectory(prefix="memops-") as scratch:
        try:
            yield _in_folder(_unpack(path, Path(scratch)))
        except MemopsError as error:
            raise MemopsError(str(error).replace(scratch, str(path))) from None
