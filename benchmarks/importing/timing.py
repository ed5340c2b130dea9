"""Poses at the times of the frames, from a log with a rate and a span of its own."""

from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError

from ..datasets.formats.trajectory import Poses, interpolated, nearest

_UNIT_RATIOS = [1000.0**power for power in range(-3, 4)]
_ROUNDING = 0.1
"""Times that differ by less than this share of a step are the same time, printed with fewer digits."""
_GAP_POSES, _GAP_FRAMES = 5, 3
"""A log has a gap where it skips this many of its own steps, and this many frames."""
_MOST_REPEATS = 0.1
_MOST_FRAMES_A_POSE = 200
_JITTER = 0.25
"""Two clocks of the same frames differ by one offset, to within this share of a step."""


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

    def meets(ratio: float) -> bool:
        """In a wrong unit, a whole clip can fall between two poses, or a whole log between two frames."""
        times = frames * ratio
        is_likely = ratio == 1 or (step(log) < _MOST_FRAMES_A_POSE * step(times) and step(times) <= np.ptp(log))
        return bool(is_likely and times.min() <= log.max() and times.max() >= log.min())

    return min((frames * ratio for ratio in _UNIT_RATIOS if meets(ratio)), key=mismatch, default=None)


def differ_by_an_offset(frames: np.ndarray, log: np.ndarray) -> bool:
    """Tell whether these are the same moments, on clocks that may have other starts and other units."""
    if len(frames) != len(log):
        return False
    drifts = ((frames - frames[0]) * ratio - (log - log[0]) for ratio in _UNIT_RATIOS)
    return any(np.abs(drift - np.median(drift)).max() <= _JITTER * step(log) for drift in drifts)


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
    return covered, attrs.evolve(interpolated(poses, log, at), times=at)
