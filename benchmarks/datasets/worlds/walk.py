"""Paths under MIND's eight keys: look all around, wander off, and come back."""

import math

import attrs
import numpy as np

ROAM = 1.5
"""How far from the room's centre the walker goes, in metres."""
STEP, TURN, _TILT, _MOST_TILT = 0.2, 15.0, 5.0, 15.0
LEFT, RIGHT = 1, 2
YAW = (0, -TURN, TURN)
"""What each `lr` code adds to the yaw."""
_STILL = (0, 0)
_MOVES = {(1, 0): 0.0, (2, 0): 180.0, (0, 1): -90.0, (0, 2): 90.0}
"""(ws, ad) codes, and their bearings from the view."""


def turns(rng: np.random.Generator, frames: int) -> list[int]:
    """`lr` codes: one direction for 70% of the frames, in a few runs."""
    turning, runs = math.ceil(0.7 * frames), max(frames // 12, 1)
    direction, codes = int(rng.integers(1, 3)), []
    lengths = rng.multinomial(turning, np.full(runs, 1 / runs))
    pauses = rng.multinomial(frames - turning, np.full(runs + 1, 1 / (runs + 1)))
    for pause, length in zip(pauses, [*lengths, 0]):
        codes += [0] * pause + [direction] * length
    return codes


@attrs.define
class Walker:
    """Each frame: `turn`, which also picks a move at random; perhaps `head_for` somewhere instead; then `advance`.

    A position is a complex number in metres. Its real part is the way that a yaw of 0 faces, the world's z.
    """

    rng: np.random.Generator
    at: complex
    yaw: float
    speed: float = 1.0
    pitch: float = 0.0
    rows: list[tuple[float, ...]] = attrs.field(factory=list)
    _move: tuple[int, int] = _STILL
    _tilt: int = 0
    _turn: int = 0

    def _after(self, move: tuple[int, int]) -> complex:
        if move == _STILL:
            return self.at
        return self.at + self.speed * STEP * complex(np.exp(1j * math.radians(self.yaw + _MOVES[move])))

    def turn(self, code: int) -> None:
        rng = self.rng
        self._turn = code
        self.yaw += self.speed * YAW[code]
        if len(self.rows) % 4 == 0:
            self._move = list(_MOVES)[rng.integers(4)] if rng.random() < 0.5 else _STILL
            levelling = 1 if self.pitch < 0 else 2 if self.pitch > 0 else 0
            self._tilt = int(rng.integers(1, 3)) if rng.random() < 0.15 else levelling
        if not code and self._move == _STILL:
            self._move = list(_MOVES)[rng.integers(4)]

    def head_for(self, goal: complex, may_stop: bool = False) -> None:
        moves = [_STILL, *_MOVES] if may_stop else list(_MOVES)
        self._move = min(moves, key=lambda move: abs(self._after(move) - goal))

    def keep_near_centre(self) -> None:
        if abs(self._after(self._move)) > ROAM:
            self.head_for(0)

    def advance(self) -> None:
        raised = self.pitch + _TILT * (0, 1, -1)[self._tilt]
        if abs(raised) > _MOST_TILT or (self.pitch == 0 and len(self.rows) % 4):
            self._tilt, raised = 0, self.pitch
        self.at, self.pitch = self._after(self._move), raised
        self.rows.append((*self._move, self._tilt, self._turn, self.at.real, self.at.imag, self.pitch, self.yaw))

    def path(self, start: int = 0) -> tuple[np.ndarray, ...]:
        """Keys [F, 4], and after each the position [F, 2] in metres and (pitch, yaw) [F, 2] in degrees."""
        table = np.array(self.rows[start:])
        return table[:, :4].astype(np.int64), table[:, 4:6], table[:, 6:]


def walk(rng: np.random.Generator, context: int, future: int, speed: float) -> tuple[np.ndarray, ...]:
    """A walk in one room, as `Walker.path` gives it."""
    home = complex(*rng.uniform(-0.7, 0.7, 2))
    walker = Walker(rng, home, rng.uniform(-180, 180), speed)
    for frame, code in enumerate(turns(rng, context) + turns(rng, future)):
        walker.turn(code)
        if frame >= context + future // 2:
            walker.head_for(home, may_stop=True)
        else:
            walker.keep_near_centre()
        walker.advance()
    return walker.path()
