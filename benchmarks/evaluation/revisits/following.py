"""How well a video turns as its path does."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from .detail import Detail, turned

IGNORES_PATH = 0.5
"""A video that follows less of its path's turning than this is flagged."""
_LEAST_TURN = 10.0
"""Frames are compared once the path has turned this many degrees, which is several pixels."""
_MOST_TURNS = 32
_YAWS = torch.arange(-36.0, 36.1, 1.0, device="cpu")


def _turns(rotations: Tensor) -> list[tuple[int, int, float]]:
    """Cut a path [F, 3, 3] into turns: a first frame, a last frame, and the degrees to the right between them."""
    cameras = Rotation.from_matrix(rotations.numpy())
    steps = (cameras[:-1].inv() * cameras[1:]).as_rotvec(degrees=True)[:, 1]
    turns, first, yaw = [], 0, 0.0
    for frame, step in enumerate(steps.tolist(), 1):
        yaw += step
        if abs(yaw) >= _LEAST_TURN:
            turns.append((first, frame, yaw))
            first, yaw = frame, 0.0
    chosen = np.linspace(0, len(turns) - 1, min(len(turns), _MOST_TURNS)).round().astype(int)
    return [turns[number] for number in chosen]


def _yaws_between(before: Tensor, after: Tensor, lens: Tensor) -> Tensor:
    """Find the turn to the right [N], in degrees, that best takes each of the frames [N, 3, h, w] to its partner."""
    views, inside = turned(before.flatten(0, 1), lens, [(0, yaw, 0) for yaw in _YAWS.tolist()])
    views, after = views.unflatten(1, (-1, 3)), after.flatten(2)
    shared = (views * after).sum((2, 3))
    total = views.square().sum((2, 3)) + inside @ after.square().sum(1).T
    agreement = shared / total.clamp_min(1e-6) - 1e-6 * _YAWS.abs()[:, None]  # blank frames have not turned
    return _YAWS[agreement.argmax(0)]


def path_following(detail: Detail, rotations: Tensor) -> float:
    """Give the share of the turning of a path [F, 3, 3] that a video makes.

    It is 1 for a video that turns as asked, 0.5 for one that turns half as far, and 0 for one that stands still,
    turns the other way or jumps about. Walking is not judged, since a distant scene does not show it.
    """
    first, last, asked = (torch.tensor(column) for column in zip(*_turns(rotations)))
    before, after = (F.avg_pool2d(detail.frames[frames], 2) for frames in (first, last))
    missed = (_yaws_between(before, after, detail.lens) - asked).abs()
    return max(1 - float(missed.sum() / asked.abs().sum()), 0.0)
