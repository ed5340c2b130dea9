"""A walk in a level: look around, leave for a place out of sight, come back, and go on between the two."""

import cmath
import math
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import attrs
import numpy as np

from memops import MemopsError

from .level import CELL, Level

STEP, TURN = 8, 9.6
"""What one key does in a frame, in map units and degrees. A full circle ends on a new heading."""
_FORWARD, _LEFT, _RIGHT = 1, 1, 2
_ON_COURSE = 35
"""The walker turns on the spot while it is more degrees than this off course."""
_LOOK_AHEAD = 20
_ASIDE = 6
"""How many cells from the first trip's ends the later ones may end."""
_SHORTEST = 0.6
"""The first route's least length, as a share of the reach."""
_ROOM, _HIDDEN = 0.4, 0.9
"""The walker has left its room when walls hide nine tenths of the floor within 0.4 of the reach from home."""
_HOMES_TRIED, _GOALS_TRIED, _ROOM_SAMPLES = 5000, 12, 20

Row = tuple[int, int, complex, float]
"""The `ws` and `lr` keys, and after them the position and the heading in degrees, anticlockwise."""


class Trip(NamedTuple):
    """Two nodes of a level, at most `reach` cells' walk apart."""

    home: int
    goal: int
    reach: float


def choose_trip(rng: np.random.Generator, level: Level, reach: float) -> Trip:
    """Two nodes, each outside the other's room, and a walk of at most `reach` map units apart."""
    reach /= CELL
    for home in rng.choice(level.indoors, _HOMES_TRIED):
        distances = level.distances(home, reach)
        goals = np.flatnonzero((distances >= _SHORTEST * reach) & (distances <= reach))
        if not len(goals):
            continue
        goals = rng.choice(goals, _GOALS_TRIED)
        for goal in goals[_outside(rng, level, goals, distances <= _ROOM * reach)]:
            if _outside(rng, level, np.array([home]), level.distances(goal, reach) <= _ROOM * reach):
                return Trip(int(home), int(goal), reach)
    raise MemopsError("found no walk that leaves a room within data.reach. Use a value nearer its default.")


def _outside(rng: np.random.Generator, level: Level, eyes: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Whether walls hide `room`, a mask of nodes, from each of `eyes`."""
    return level.hidden(eyes, rng.choice(np.flatnonzero(room), _ROOM_SAMPLES)).mean(1) >= _HIDDEN


@attrs.define
class _Walker:
    at: complex
    heading: float

    def _press(self, ws: int, lr: int) -> Row:
        self.heading += {0: 0, _LEFT: TURN, _RIGHT: -TURN}[lr]
        if ws:
            self.at += cmath.rect(STEP, math.radians(self.heading))
        return ws, lr, self.at, self.heading

    def look(self, lr: int, degrees: int) -> Iterator[Row]:
        return (self._press(0, lr) for _ in range(round(degrees / TURN)))

    def follow(self, points: np.ndarray) -> Iterator[Row]:
        for x, y in points:
            while abs(offset := complex(x, y) - self.at) > _LOOK_AHEAD:
                error = (math.degrees(cmath.phase(offset)) - self.heading + 180) % 360 - 180
                lr = 0 if abs(error) <= TURN else _LEFT if error > 0 else _RIGHT
                yield self._press(_FORWARD if abs(error) <= _ON_COURSE else 0, lr)


def _endless_walk(rng: np.random.Generator, level: Level, trip: Trip) -> Iterator[Row]:
    home, goal, reach = trip
    longest = reach + 2 * _ASIDE
    route = level.path(home, goal, longest)
    walker = _Walker(complex(*route[0]), int(rng.integers(360)))
    yield from walker.look(int(rng.choice([_LEFT, _RIGHT])), 360)
    yield from walker.follow(route)

    # Later trips have ends and lanes of their own, so that a frame is seldom a copy of an earlier one.
    ends = [np.flatnonzero(level.distances(end, _ASIDE) <= _ASIDE) for end in (home, goal)]
    here = goal
    for nearby in cycle(ends):
        yield from walker.look(int(rng.choice([_LEFT, _RIGHT])), int(rng.integers(60, 240)))
        there = int(rng.choice(nearby))
        lane = cmath.rect(math.sqrt(rng.random()), rng.uniform(0, math.tau))
        yield from walker.follow(level.path(here, there, longest, lane))
        here = there


def plan(rng: np.random.Generator, level: Level, trip: Trip, frames: int) -> tuple[np.ndarray, ...]:
    """Keys [F, 4], and after each the position [F, 2] in whole map units and the heading [F] in degrees."""
    ws, lr, places, headings = map(np.array, zip(*islice(_endless_walk(rng, level, trip), frames)))
    actions = np.stack([ws, 0 * ws, 0 * ws, lr], 1).astype(np.int64)
    return actions, np.rint([places.real, places.imag]).T.astype(int), headings
