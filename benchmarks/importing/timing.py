"""Poses at the times of the frames, from a log with a rate and a span of its own."""

from pathlib import Path

import attrs
import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from memops import MemopsError

from ..datasets.formats.trajectory import Poses

_UNIT_RATIOS = [1000.0**power for power in range(-3, 4)]
_ROUNDING = 0.1
"""Times that differ by less than this share of a step are the same time, printed with fewer digits."""
_GAP_POSES, _GAP_FRAMES = 5, 3
"""A log has a gap where it skips this many of its own steps, and this many frames."""
_MOST_REPEATS = 0.1


def step(times: np.ndarray) -> float:
    """The usual time from one to the next, or 1 if there is no next."""
    steps = np.diff(np.unique(times))
    return float(np.median(steps)) if len(steps) else 1.0


def on_clock_of(frames: np.ndarray, log: np.ndarray) -> np.ndarray | None:
    """The frames' times in the log's unit, or None if they meet the log in no unit.

    Images are often named in nanoseconds, beside a log in seconds. Where both start at 0 they meet in every unit, and
    the right one gives them the most alike rates and lengths.
    """

    def mismatch(times: np.ndarray) -> float:
        rates = step(times) / step(log)
        lengths = (np.ptp(times) + step(times)) / (np.ptp(log) + step(log))
        return float(abs(np.log(rates)) + abs(np.log(lengths)))

    candidates = [frames * ratio for ratio in _UNIT_RATIOS]
    meeting = [times for times in candidates if times.min() <= log.max() and times.max() >= log.min()]
    return min(meeting, key=mismatch, default=None)


def nearest(times: np.ndarray, log: np.ndarray) -> np.ndarray:
    """For each time, the index of the closest one in a sorted log."""
    return np.searchsorted((log[:-1] + log[1:]) / 2, times)


def interpolate(poses: Poses, times: np.ndarray, path: Path) -> tuple[np.ndarray, Poses]:
    """The indices of the `times` [F] that the log covers, and the poses at those times."""
    assert poses.times is not None
    log, first = np.unique(poses.times, return_index=True)
    if len(log) < max(2, (1 - _MOST_REPEATS) * len(poses.times)):
        raise MemopsError(
            f"{path}: its {len(poses.times)} poses have only {len(log)} different times, so they cannot be matched "
            "by time. A spreadsheet rounds long numbers: use the original file."
        )
    poses = poses.take(first)
    closest = nearest(times, log)
    on_a_pose = np.abs(log[closest] - times) <= _ROUNDING * min(step(log), step(times))
    after = np.searchsorted(log, times).clip(1, len(log) - 1)
    longest = max(_GAP_POSES * step(log), _GAP_FRAMES * step(times))
    between_poses = (times >= log[0]) & (times <= log[-1]) & (log[after] - log[after - 1] <= longest)
    covered = np.flatnonzero(on_a_pose | between_poses)
    if not len(covered):
        return covered, poses.take(covered)

    at = times[covered].clip(log[0], log[-1])
    c2w = np.tile(np.eye(4), (len(at), 1, 1))
    c2w[:, :3, :3] = Slerp(log, Rotation.from_matrix(poses.c2w[:, :3, :3]))(at).as_matrix()
    for axis in range(3):
        c2w[:, axis, 3] = np.interp(at, log, poses.c2w[:, axis, 3])
    return covered, attrs.evolve(poses.take(closest[covered]), c2w=c2w, times=at)
