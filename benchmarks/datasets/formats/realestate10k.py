"""RealEstate10K: the video's address, and then a line a frame."""

from pathlib import Path

import numpy as np

from memops import MemopsError

from .tables import read_table
from .trajectory import Poses, Reading

_MICROSECOND = 1e-6


def read_realestate10k(path: Path, reading: Reading) -> Poses:
    """A line has the time in the video, fx/W, fy/H, cx/W, cy/H, two zeros, and a row-major 3×4 matrix."""
    rows = read_table(path, (19,), is_path=reading.is_path).values
    times, intrinsics, matrices = rows[:, 0], rows[:, 1:5], rows[:, 7:].reshape(-1, 3, 4)
    if (wrong := ~((intrinsics > 0).all(1) & (intrinsics[:, 2:] < 1).all(1))).any():
        raise MemopsError(
            f"{path}: the lens of frame {wrong.argmax()} is not fx/W fy/H cx/W cy/H, with a centre below 1"
        )
    in_time = (np.diff(times) > 0).all()  # paths that are made up for a model put zeros there
    return Poses(
        c2w=reading.to_c2w(matrices, path),
        intrinsics=intrinsics,
        lens_file=path,
        times=times * _MICROSECOND if in_time else None,
    )
