"""A clip's depth on disk: one NumPy array [F, h, w] of z-depth in metres, with 0 where it is unknown.

The maps cover the whole frame, at any resolution.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.files.storage import atomic

from ..provenance.fingerprints import file_digest, fingerprint
from .clip import VideoFile

FILE = "depth.npy"
_STORED = np.dtype("<f2")
"""Good to 0.05%, at half the size of single precision."""
_FARTHEST = float(np.finfo(_STORED).max)


def known(depth: np.ndarray) -> np.ndarray:
    """The depth in single precision, with 0 for all that sensors and renderers write where they saw nothing."""
    return np.where((depth > 0) & (depth <= _FARTHEST), depth, 0).astype(np.float32)


def map_array(path: Path) -> np.ndarray:
    """The array of a .npy file, which is read from the disk only as it is used."""
    try:
        return np.load(path, mmap_mode="r").view()
    except Exception as error:  # NumPy's, the system's, and those of the parser of its header
        raise MemopsError(f"{path}: is cut off, or is not a .npy file of numbers ({one_line(error)})") from None


def check(path: Path, frames: int) -> None:
    maps = map_array(path)
    if maps.ndim != 3 or 0 in maps.shape:
        raise MemopsError(f"{path}: has shape {list(maps.shape)}, not [frames, height, width]")
    if maps.dtype.kind != "f":
        raise MemopsError(f"{path}: holds {maps.dtype}, and depth must be floating-point numbers, in metres")
    if len(maps) < frames:
        raise MemopsError(f"{path}: has {len(maps)} depth maps, and the clip has {frames} frames")


def write(path: Path, maps: Iterable[Tensor], count: int) -> None:
    """The first `count` of the maps [h, w], one at a time."""
    shapes = []
    with atomic(path) as draft, draft.open("wb") as file:
        for depth in islice(maps, count):
            shapes.append(tuple(depth.shape))
            if len(shapes) == 1:
                header = {"descr": _STORED.str, "fortran_order": False, "shape": (count, *shapes[0])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(known(depth.float().cpu().numpy()).astype(_STORED).tobytes())
        if len(shapes) < count or len(set(shapes)) > 1:
            raise MemopsError(f"{path}: needs {count} depth maps of one size, not {len(shapes)} of {set(shapes)}")


@attrs.frozen(slots=False)
class VideoWithDepth(VideoFile):
    depth_path: Path
    count: int
    """The clip's frames. Both files may go on after them."""

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint(file_digest(self.path), file_digest(self.depth_path))

    def depth(self) -> Iterator[Tensor]:  # type: ignore[override]
        """A map [h, w] for each frame."""
        for depth in map_array(self.depth_path)[: self.count]:
            yield torch.from_numpy(np.ascontiguousarray(known(depth)))
