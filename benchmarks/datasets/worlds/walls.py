"""`walls`: rooms joined by doors, so that the frames that face the right way are often behind a wall."""

import math
from collections.abc import Iterator
from itertools import chain, count

import attrs
import numpy as np

from memops.config import between

from .. import presets
from ..base import ClipOptions
from ..clip import Clip
from .building import Building
from .focus import focused, often_hidden
from .room import HEIGHT, Room
from .walk import STEP, Walker, turns
from .world import World

CONTEXT_TIMES = 3
"""How many times `room`'s context it takes to see a few rooms."""
_SIDE, _WALL = 4.5, 0.3
_DOOR_WIDTH, _DOOR_HEIGHT, _DOOR_SHIFT = 1.4, 2.6, 0.5
_CRATES, _CRATE_OFFSET = 2, 1.75
_CORNERS = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])
_THRESHOLD = 0.7
"""How far in front of a door the walker lines up with it."""
_KNOWN_AFTER, _LEAST_CONTEXT = 20, 64
"""A room is known after 20 frames in it. To have left it as well takes up to 64."""
_TURNING_RUN = 40

Doors = dict[tuple[int, int], complex]
"""The middle of the door from one room to another, under both orders."""


@attrs.frozen(slots=False)
class WallsConfig:
    rooms: int = between(4, 2, 256)
    """Four have the floor of `room`."""


def _floor_plan(rng: np.random.Generator, rooms: int) -> tuple[list[complex], Doors]:
    """The rooms' centres on a grid, and doors that leave one way between any two."""
    columns = math.ceil(math.sqrt(rooms))
    cells = [complex(*divmod(room, columns)) for room in range(rooms)]
    centres = [(_SIDE + _WALL) * cell for cell in cells]
    doors: Doors = {}
    joined = {0}
    while len(joined) < rooms:
        sides = [(room, room + step) for room in sorted(joined) for step in (-columns, -1, 1, columns)]
        sides = [(a, b) for a, b in sides if 0 <= b < rooms and b not in joined and abs(cells[a] - cells[b]) == 1]
        a, b = sides[rng.integers(len(sides))]
        along_wall = 1j * (cells[b] - cells[a])
        doors[a, b] = doors[b, a] = (centres[a] + centres[b]) / 2 + along_wall * rng.uniform(-_DOOR_SHIFT, _DOOR_SHIFT)
        joined.add(b)
    return centres, doors


def _point(ground: complex) -> np.ndarray:
    return np.array([ground.imag, 0, ground.real])


def _box(centre: complex, extent: complex, height: float) -> np.ndarray:
    half = np.abs(_point(extent)) / 2
    return np.stack([_point(centre) - half - [0, height, 0], _point(centre) + half])


def _build(rng: np.random.Generator, centres: list[complex], doors: Doors) -> Building:
    rooms = []
    for centre in centres:
        spots = np.stack([_point(centre + _CRATE_OFFSET * corner) for corner in rng.permutation(_CORNERS)[:_CRATES]])
        rooms.append(Room.furnished(rng, _box(centre, complex(_SIDE, _SIDE), HEIGHT), spots, _point(centre)))
    neighbours: list[list[int]] = [[] for _ in centres]
    for (a, b), door in doors.items():
        if a < b:
            through = (centres[b] - centres[a]) / (_SIDE + _WALL)
            walls = _box(door, through * complex(_WALL, _DOOR_WIDTH), _DOOR_HEIGHT)
            neighbours[a].append(len(rooms))
            neighbours[b].append(len(rooms))
            neighbours.append([a, b])
            rooms.append(Room.furnished(rng, walls, np.empty((0, 3))))
    return Building(rooms, neighbours)


def _tour(walker: Walker, room: int, centres: list[complex], doors: Doors) -> Iterator[int]:
    """Walks on for ever, turning as in `room`, always to the neighbour left longest ago. Yields each frame's room."""
    rng = walker.rng
    codes = chain.from_iterable(turns(rng, _TURNING_RUN) for _ in count())
    left_at = -rng.random(len(centres))
    while True:
        onward = min((b for a, b in doors if a == room), key=lambda other: left_at[other])
        door, through = doors[room, onward], (centres[onward] - centres[room]) / (_SIDE + _WALL)
        inside = centres[onward] + complex(*rng.uniform(-0.7, 0.7, 2))
        for goal in (door - _THRESHOLD * through, door + _THRESHOLD * through, inside):
            while abs(goal - walker.at) > STEP:
                walker.turn(next(codes))
                walker.head_for(goal)
                walker.advance()
                yield onward if ((walker.at - door) / through).real > 0 else room
        left_at[room], room = len(walker.rows), onward


class Walls(World):
    """Rooms joined by doors. At the mark, the walker steps back into a room that it knows."""

    Config = WallsConfig
    task = "walls"
    question = "Does it look through walls? Surface that was often hidden behind one is scored."
    label = "built-in world: walls (not MIND)"
    caption = "Rooms with painted walls."
    defaults = presets.WALLS

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        context, future = options.world.context, options.world.future
        rng = self.random(split, number, options, "scene")
        centres, doors = _floor_plan(rng, self.config.rooms)
        building = _build(rng, centres, doors)

        rng = self.random(split, number, options, "walk")
        start = int(rng.integers(len(centres)))
        walker = Walker(rng, centres[start], rng.uniform(-180, 180))
        tour = _tour(walker, start, centres, doors)
        rooms: list[int] = []
        for room in tour:
            entering = len(rooms) >= context and room != rooms[-1]
            if entering and rooms[-max(context, _LEAST_CONTEXT) :].count(room) >= _KNOWN_AFTER:
                break
            rooms.append(room)
        for _ in range(future - 1):
            next(tour)
        clip = self.filmed(building, walker.path(len(rooms) - context), split, number, options, self.config.rooms)
        return focused(clip, self.question, often_hidden)
