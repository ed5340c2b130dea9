"""MIND's eight keys as camera paths, and camera paths as keys."""

import math
import re
from collections.abc import Sequence

import attrs
import numpy as np
from scipy.spatial.transform import Rotation

from memops import MemopsError
from memops.errors import suggest

from . import video

_WS, _AD, _UD, _LR = range(4)
_KEYS = {
    "w": (_WS, 1),
    "s": (_WS, 2),
    "a": (_AD, 1),
    "d": (_AD, 2),
    "up": (_UD, 1),
    "down": (_UD, 2),
    "left": (_LR, 1),
    "right": (_LR, 2),
}
"""Each key's column among the actions, and its code."""
_WAIT = "wait"
_SIGN = np.array([0, 1, -1])
"""By code. Forward, left and up are positive."""
_RUN = re.compile(r"([a-z+]+)(?:\*([0-9]{1,9}))?")
_BARELY = 0.1
"""Under this share of the usual pace, a key counts as not pressed."""
_DIAGONAL = math.sin(math.pi / 8)
_LEVEL = 1e-3


@attrs.frozen(kw_only=True)
class Pace:
    """What a key does in one frame: `step` in metres, `turn` and `tilt` in degrees.

    A third-person camera turns about a point `orbit` metres ahead of it.
    """

    step: float
    turn: float
    tilt: float
    orbit: float = 0.0


def _codes(names: Sequence[str], run: str) -> list[int]:
    codes = [0, 0, 0, 0]
    for name in names:
        if name == _WAIT:
            continue
        if name not in _KEYS:
            known = ", ".join([*_KEYS, _WAIT])
            hint = suggest(name, _KEYS) if suggest(name, _KEYS).startswith("Did") else "Write w*8 or w+left*4."
            raise MemopsError(f"keys: '{name}' in '{run}' is not one of {known}. {hint}")
        column, code = _KEYS[name]
        if codes[column] not in (0, code):
            raise MemopsError(f"keys: '{run}' presses opposite keys together")
        codes[column] = code
    return codes


def parse_keys(text: str) -> np.ndarray:
    """Codes [T, 4] from runs such as `w*8,w+left*4,wait`."""
    codes, counts = [], []
    for run in filter(None, re.split(r"[,\s]+", re.sub(r"\s*([*+])\s*", r"\1", text.lower()))):
        if not (match := _RUN.fullmatch(run)):
            raise MemopsError(f"keys: expected KEY or KEY*FRAMES, as in w*8,w+left*4, not '{run:.40}'")
        codes.append(_codes(match[1].split("+"), run))
        counts.append(int(match[2] or 1))
    if not 0 < sum(counts) <= video.MAX_FRAMES:
        raise MemopsError(f"keys: give from 1 to {video.MAX_FRAMES} frames, not {sum(counts)}")
    return np.repeat(np.array(codes, dtype=np.int64), counts, axis=0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def vertical(c2w: np.ndarray) -> np.ndarray:
    """The direction of down for cameras [T, 4, 4]: the world's y if none is rolled about it, or else their mean."""
    rights, mean_down = c2w[:, :3, 0], c2w[:, :3, 1].mean(0)
    if np.abs(rights[:, 1]).max() < _LEVEL and abs(mean_down[1]) > 0.5:
        return np.array([0, np.sign(mean_down[1]), 0])
    return _unit(mean_down)


def _level_axes(c2w: np.ndarray, down: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Right and forward [..., 3] along the ground."""
    forward = _unit(np.cross(c2w[..., :3, 0], down))
    return np.cross(down, forward), forward


def drive(start: np.ndarray, codes: np.ndarray, pace: Pace, down: np.ndarray) -> np.ndarray:
    """The cameras [T, 4, 4] after each of `codes` [T, 4]. A frame turns first, and then moves along the ground."""
    signs = _SIGN[codes]
    first_right, first_forward = _level_axes(start, down)
    yaws = Rotation.from_rotvec(np.outer(-pace.turn * signs[:, _LR].cumsum(), down), degrees=True)
    pitches = Rotation.from_rotvec(np.outer(pace.tilt * signs[:, _UD].cumsum(), first_right), degrees=True)
    right, forward = yaws.apply(first_right), yaws.apply(first_forward)
    moves = pace.step * _unit(signs[:, [_WS]] * forward - signs[:, [_AD]] * right)

    c2w = np.tile(np.eye(4), (len(codes), 1, 1))
    c2w[:, :3, :3] = (yaws * pitches).as_matrix() @ start[:3, :3]
    c2w[:, :3, 3] = start[:3, 3] + moves.cumsum(0) + pace.orbit * (first_forward - forward)
    return c2w


def _motions(c2w: np.ndarray, down: np.ndarray, orbit: float) -> np.ndarray:
    """[T - 1, 4], in the keys' order: metres forward and left, and degrees up and left."""
    right, forward = _level_axes(c2w, down)
    moves = np.diff(c2w[:, :3, 3] + orbit * forward, axis=0)
    pitches = np.arcsin((-c2w[:, :3, 2] @ down).clip(-1, 1))
    yaws = np.arctan2(-(forward[1:] * right[:-1]).sum(1), (forward[1:] * forward[:-1]).sum(1))
    ahead, left = (moves * forward[1:]).sum(1), -(moves * right[1:]).sum(1)
    return np.stack([ahead, left, np.degrees(np.diff(pitches)), np.degrees(yaws)], 1)


def keys_along(c2w: np.ndarray, pace: Pace, down: np.ndarray) -> np.ndarray:
    """The codes [T - 1, 4] that best lead from each of the cameras [T, 4, 4] to the next."""
    motions = _motions(c2w, down, pace.orbit)
    pressed = np.abs(motions) > _BARELY * np.array([pace.step, pace.step, pace.tilt, pace.turn])
    pressed[:, :2] &= np.abs(_unit(motions[:, :2])) > _DIAGONAL
    return np.where(pressed, np.where(motions > 0, 1, 2), 0)


def keys_of_any_pace(c2w: np.ndarray) -> np.ndarray:
    """Guess codes [T, 4] for cameras [T, 4, 4] that have none, measuring each motion against the clip's own."""
    down = vertical(c2w)
    motions = np.abs(_motions(c2w, down, 0.0))
    forward, left, tilt, turn = motions.mean(0).clip(_LEVEL) if len(motions) else np.ones(4)
    codes = keys_along(c2w, Pace(step=math.hypot(forward, left), turn=turn, tilt=tilt), down)
    return np.concatenate([np.zeros((1, 4), codes.dtype), codes])


def pace_of(c2w: np.ndarray, codes: np.ndarray, usual: Pace) -> Pace:
    """What the keys [T, 4] did to cameras [T, 4, 4]: the median while each was held, or else as `usual`."""

    def typical(amounts: np.ndarray, default: float) -> float:
        return float(np.median(np.abs(amounts))) if np.any(amounts) else default

    down, held = vertical(c2w), codes[1:] != 0
    walking = held[:, :2].any(1)
    motions, orbit = _motions(c2w, down, 0.0), usual.orbit
    if orbit:
        swings = motions[~walking & held[:, _LR] & (motions[:, _LR] != 0)]
        chords = 2 * np.sin(np.radians(swings[:, _LR]) / 2)
        orbit = typical(np.hypot(swings[:, _WS], swings[:, _AD]) / chords, orbit)
        motions = _motions(c2w, down, orbit)
    return Pace(
        step=typical(np.hypot(motions[walking, _WS], motions[walking, _AD]), usual.step) or usual.step,
        turn=typical(motions[held[:, _LR], _LR], usual.turn) or usual.turn,
        tilt=typical(motions[held[:, _UD], _UD], usual.tilt) or usual.tilt,
        orbit=orbit,
    )
