"""Finds where a tracker lost its place: the pose leaps, and the picture goes on as before."""

import numpy as np
from scipy.ndimage import rank_filter

from ..datasets import video
from ..datasets.clip import Clip
from ..datasets.formats.units import typical
from ..evaluation.metrics.poses import steps

_AROUND = 4
"""Steps on each side that a step is compared with."""
_TIMES_USUAL = 10
_LEAST_TURN, _LEAST_MOVE = np.radians(10), 0.01
_CUT = 1.5
"""The picture jumps too if it changes this many times more than at the steps around."""
_MOST_CHECKED = 5
_THUMBNAIL = (24, 32)


def _outliers(lengths: np.ndarray, least: float) -> np.ndarray:
    usual = typical(np.sort(lengths)[:-2])  # without a leap and its way back, which may be all the motion there is
    nearby = rank_filter(lengths, rank=-3, size=2 * _AROUND + 1, mode="constant")  # the longest but for those two
    return lengths > np.maximum(_TIMES_USUAL * np.maximum(nearby, usual), least)


def leaps(c2w: np.ndarray) -> np.ndarray:
    """[T - 1]: whether each step of the cameras [T, 4, 4] is far longer, or turns far more, than the others."""
    turns, moves = steps(c2w)
    if len(moves) < _AROUND:
        return np.zeros(len(moves), bool)
    return _outliers(turns.magnitude(), _LEAST_TURN) | _outliers(np.linalg.norm(moves, axis=1), _LEAST_MOVE)


def _is_cut(clip: Clip, step: int) -> bool:
    start, stop = max(step - _AROUND, 0), min(step + _AROUND + 2, len(clip))
    small = np.stack([video.resize(frame, _THUMBNAIL).float().numpy() for frame in clip.pixels(None, start, stop)])
    changes = np.abs(np.diff(small, axis=0)).mean((1, 2, 3))
    return bool(changes[step - start] > _CUT * np.quantile(np.delete(changes, step - start), 0.75))


def doubt(clip: Clip) -> str | None:
    """A cut or a teleport is no fault, since the picture leaps with the pose."""
    c2w = clip.cameras.c2w[0].numpy()
    candidates = np.flatnonzero(leaps(c2w))[:_MOST_CHECKED]
    found = [int(step) for step in candidates if not _is_cut(clip, int(step))]
    if not found:
        return None
    turn, move = steps(c2w[found[0] : found[0] + 2])
    others = f", and again at frame {', '.join(str(step + 1) for step in found[1:])}" if found[1:] else ""
    return (
        f"the pose jumps by {np.linalg.norm(move):.3g} m and {np.degrees(turn.magnitude()[0]):.0f}° at frame "
        f"{found[0] + 1}{others}, and the picture does not. The tracker probably lost its place: cut the clip there."
    )
