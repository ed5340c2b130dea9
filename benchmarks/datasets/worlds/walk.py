"""Paths under MIND's eight keys: look all around, wander off, and come back."""

import math

import numpy as np

ROAM = 1.5
"""How far from the room's centre the walker goes, in metres."""
_STEP, _TURN, _TILT, _MOST_TILT = 0.2, 15.0, 5.0, 15.0
_MOVES = {(1, 0): 0.0, (2, 0): 180.0, (0, 1): -90.0, (0, 2): 90.0}
"""(ws, ad) codes, and their bearings from the view."""


def _turns(rng: np.random.Generator, frames: int) -> list[int]:
    """`lr` codes: one direction for 70% of the frames, in a few runs."""
    turning, runs = math.ceil(0.7 * frames), max(frames // 12, 1)
    direction, codes = int(rng.integers(1, 3)), []
    lengths = rng.multinomial(turning, np.full(runs, 1 / runs))
    pauses = rng.multinomial(frames - turning, np.full(runs + 1, 1 / (runs + 1)))
    for pause, length in zip(pauses, [*lengths, 0]):
        codes += [0] * pause + [direction] * length
    return codes


def walk(rng: np.random.Generator, context: int, future: int, speed: float) -> tuple[np.ndarray, ...]:
    """Keys [F, 4], and after each the position [F, 2] in metres and (pitch, yaw) [F, 2] in degrees."""
    home = rng.uniform(-0.7, 0.7, 2)
    at, pitch, yaw = complex(*home), 0.0, rng.uniform(-180, 180)
    move, tilt, rows = (0, 0), 0, []

    def after(key: tuple[int, int]) -> complex:
        return at + speed * _STEP * complex(np.exp(1j * math.radians(yaw + _MOVES[key]))) if any(key) else at

    for frame, turn in enumerate(_turns(rng, context) + _turns(rng, future)):
        yaw += speed * _TURN * (0, -1, 1)[turn]
        if frame % 4 == 0:
            move = list(_MOVES)[rng.integers(4)] if rng.random() < 0.5 else (0, 0)
            tilt = int(rng.integers(1, 3)) if rng.random() < 0.15 else (pitch < 0) + 2 * (pitch > 0)
        if not turn and not any(move):
            move = list(_MOVES)[rng.integers(4)]
        if frame >= context + future // 2:
            move = min([(0, 0), *_MOVES], key=lambda key: abs(after(key) - complex(*home)))
        elif abs(after(move)) > ROAM:
            move = min(_MOVES, key=lambda key: abs(after(key)))
        raised = pitch + _TILT * (0, 1, -1)[tilt]
        if abs(raised) > _MOST_TILT or (pitch == 0 and frame % 4):
            tilt, raised = 0, pitch
        at, pitch = after(move), raised
        rows.append((*move, tilt, turn, at.real, at.imag, pitch, yaw))
    table = np.array(rows)
    return table[:, :4].astype(np.int64), table[:, 4:6], table[:, 6:]
