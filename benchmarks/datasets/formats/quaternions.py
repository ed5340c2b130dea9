"""A position and a quaternion a row: with a time in TUM's and EuRoC's logs, and with none in others."""

from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError

from .headers import Column
from .order import in_any_case
from .tables import read_table
from .trajectory import Poses, Reading, from_quaternions
from .units import METRES

# Beside the short titles, these are EuRoC's and those of ROS's exports.
_POSITION = r"(t|p|prsr|.*pos|.*position|.*trans|.*translation)?"
_ROTATION = r"(q|qrs|.*quat|.*quaternion|.*rot|.*rotation|.*orientation)"
_TIME = Column("timestamp", r"t|ts|time|timestamp|stamp", must_be_named=False)
_POSE = (
    *(Column(f"t{axis}", _POSITION + axis, must_be_named=False) for axis in "xyz"),
    *(Column(f"q{axis}", _ROTATION + axis, must_be_named=False) for axis in "xyz"),
    Column("qw", _ROTATION + "?w"),  # tools differ on whether it comes first or last
)
_EUROC_TITLE = "prsrx"
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "us": 1e-6, "usec": 1e-6, "ns": 1e-9, "nsec": 1e-9}
FRAME_NUMBERS = "indexes.txt"
_LATEST_SECONDS = 1e10
"""Since 1970. A larger time is in a finer unit."""


def _length_unit(units: list[str], path: Path) -> float | None:
    stated = set(units) - {""}
    if not stated:
        return None
    if len(stated) > 1 or not stated <= set(METRES):
        raise MemopsError(
            f"{path}: its header gives positions in {' and '.join(sorted(stated))}. Use one of m, cm, mm."
        )
    return METRES[stated.pop()]


def _seconds(times: np.ndarray, unit: str) -> np.ndarray:
    times = times * _SECONDS.get(unit, 1.0)
    while np.abs(times).max() > _LATEST_SECONDS:
        times = times / 1000
    return times


def read_tum(path: Path, reading: Reading) -> Poses:
    """`timestamp tx ty tz qx qy qz qw` a line, or the columns that a header names."""
    table = read_table(path, (8,), (_TIME, *_POSE), is_path=reading.is_path)
    times, positions, quaternions = table.values[:, 0], table.values[:, 1:4], table.values[:, 4:]
    if (back := np.diff(times) < 0).any():
        raise MemopsError(f"{path}: the timestamp of pose {back.argmax() + 1} is before that of the one above it")
    return Poses(
        c2w=reading.to_c2w(from_quaternions(quaternions, positions, path), path),
        unit=_length_unit(table.units[1:4], path),
        times=_seconds(times, table.units[0]),
        of_body=table.titles[1] == _EUROC_TITLE,
    )


def read_untimed(path: Path, reading: Reading) -> Poses:
    """`tx ty tz qx qy qz qw` a line."""
    table = read_table(path, (7,), _POSE, is_path=reading.is_path)
    positions, quaternions = table.values[:, :3], table.values[:, 3:]
    c2w = reading.to_c2w(from_quaternions(quaternions, positions, path), path)
    return Poses(c2w=c2w, unit=_length_unit(table.units[:3], path))


def read_spatialvid(path: Path, reading: Reading) -> Poses:
    """Read the poses of every few frames. A line of the file beside them has a pose's number, and its frame's."""
    poses, beside = read_untimed(path, reading), in_any_case(path.with_name(FRAME_NUMBERS))
    if not beside.exists():
        return poses
    frames = read_table(beside, (2,)).values[:, 1]
    if len(frames) != len(poses.c2w) or (np.diff(frames) <= 0).any() or (frames % 1).any():
        raise MemopsError(f"{beside}: needs a rising frame number for each of the {len(poses.c2w)} poses")
    return attrs.evolve(poses, numbers=frames, sparse=True)
