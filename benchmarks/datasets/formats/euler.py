"""Unreal's positions and angles in JSON: MIND's `action.json`, and Context-as-Memory's paths."""

from pathlib import Path

import numpy as np

from memops import MemopsError

from .. import records, unreal
from .documents import read_document
from .trajectory import Lenses, Poses, Reading, rigid

ANGLES = {"roll-pitch-yaw": [0, 1, 2], "pitch-roll-yaw": [1, 0, 2]}
"""Where each order has the roll, the pitch and the yaw."""
_LEVEL_DEGREES = 0.01
_ANY_LENS = (1.0, 1.0, 0.5, 0.5)


def _in_centimetres(c2w: np.ndarray) -> np.ndarray:
    c2w[:, :3, 3] *= 100
    return c2w


def read_mind(path: Path, reading: Reading) -> Poses:
    """Read every record, whatever the mark. Where it has both a camera and an actor, take the camera."""
    document = read_document(path)
    fields = {key: value for key, value in document.shared.items() if key != "mark_time"}
    try:
        found = records.parse_records(fields, "3rd", _ANY_LENS, needs_mark=False)
    except MemopsError as error:
        raise MemopsError(f"{path}: {error}") from None
    c2w, actions = found.cameras.c2w[0].numpy().copy(), found.actions.numpy()
    poses = Poses(c2w=_in_centimetres(c2w), actions=actions if actions.any() else None)
    has_lens = "intrinsics" in document.shared | document.first
    return poses.with_lenses(Lenses(found.cameras.intrinsics[0].numpy()) if has_lens else None, path)


def read_context_as_memory(path: Path, reading: Reading) -> Poses:
    """Read a position and a rotation a frame. The yaw is last; tools differ on the order of the other two."""
    document = read_document(path, reading.camera)
    if not document.records:
        raise MemopsError(f"{path}: has no numbered frames, each with a position and a rotation")
    positions, angles = (np.array(document.column(key, (3,))) for key in ("position", "rotation"))
    if not (finite := np.isfinite(np.hstack([positions, angles])).all(1)).all():
        raise MemopsError(f"{path}: the pose of frame {finite.argmin()} has a number that is not finite")
    if reading.angles is None and np.abs(angles[:, :2]).max() > _LEVEL_DEGREES:
        raise MemopsError(f"{path}: does not say which angle is the pitch. Add --angles {'|'.join(ANGLES)}.")
    c2w = unreal.to_c2w(positions, angles[:, ANGLES[reading.angles or "roll-pitch-yaw"]])
    return Poses(c2w=_in_centimetres(rigid(c2w, path)), numbers=document.numbers)
