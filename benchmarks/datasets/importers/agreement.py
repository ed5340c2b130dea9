"""Warnings where a clip's poses, keys and video do not tell the same story."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ...evaluation.estimators.direct import Direct, DirectConfig
from ...evaluation.metrics.poses import steps
from ...experiment.progress import say
from ..clip import Clip

_WINDOW = 25
_LEAST_TURN, _LEAST_MOVE = np.radians(0.3), 0.005
"""A frame, on average. Less than this cannot be told from the estimator's noise."""


def _agreement(seen: np.ndarray, recorded: np.ndarray) -> float:
    """The cosine between two sequences of vectors."""
    return float((seen * recorded).sum() / (np.linalg.norm(seen) * np.linalg.norm(recorded) + 1e-12))


def disagreement(clip: Clip) -> str | None:
    """Estimates the motion where the poses turn most, and where they move most, and compares."""
    if len(clip) < 3:
        return None
    turns, moves = steps(clip.cameras.c2w[0].numpy())
    length = min(_WINDOW, len(clip)) - 1
    for kind, recorded, least in (("turn", turns.as_rotvec(), _LEAST_TURN), ("move", moves, _LEAST_MOVE)):
        # A turn hides a move, and neither can be followed across a jump.
        amount = np.linalg.norm(recorded, axis=1)
        merit = amount * (turns.magnitude() < np.radians(20)) / (1 + (kind == "move") * 50 * turns.magnitude())
        start = int(np.convolve(merit, np.ones(length), "valid").argmax())
        if amount[start : start + length].mean() < least:
            continue
        frames = clip.pixels(None, start, start + length + 1)
        estimate = Direct(DirectConfig())(frames, clip.cameras.intrinsics[0, start])
        turn, move = steps(estimate.cameras.c2w[0].numpy())
        found = _agreement(turn.as_rotvec() if kind == "turn" else move, recorded[start : start + length])
        if found < (0.7 if kind == "turn" else 0.0):
            return f"the poses {kind} one way and the video another at frames {start}-{start + length}"
    return None


def warn(clip: Clip, decode_all: bool, where: object = None) -> None:
    if decode_all:
        deque(clip.pixels(), maxlen=0)
    if found := disagreement(clip):
        say(f"warning: {where or clip.folder}: {found}. Check the axes, and that the poses are camera-to-world.")


def warn_of_records(clips: Sequence[Clip]) -> None:
    def level(clip: Clip) -> bool:
        heights = clip.cameras.rotations[0, :, 1, 2]
        return bool(clip.actions[:, 2].any() and heights.max() - heights.min() < 1e-6)

    if found := list(filter(level, clips)):
        say(f"warning: in {len(found)} clips, such as {found[0].folder}, 'ud' is pressed and the pitch never changes")
