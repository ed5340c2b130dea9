"""`gap`: a place is seen, and then left for a long time."""

import math
from collections.abc import Iterator

import attrs
import numpy as np
from torch import Tensor

from memops.config import between

from .. import presets, visibility
from ..base import TRAIN, ClipOptions
from ..clip import Clip
from .building import Building
from .focus import focused, seen_before
from .rendering import Rendering
from .room import HEIGHT, Room
from .walk import LEFT, RIGHT, ROAM, STEP, YAW, Walker, turns
from .world import World

GAPS = (256, 16, 1024, 64)
PLACE_ENDS = -2.0
"""The place is the end of the hall: everything whose z is below this."""
_HALF_BAY = 4.5
_HALF_VIEW = 55.0
"""Half of the field of view in degrees, seen from above, at the steepest pitch."""
_CORNERS = np.array([[1, 0, 1], [1, 0, -1], [-1, 0, 1], [-1, 0, -1]])
_SURE_STEP = STEP * math.cos(math.pi / 4)
"""The best of four keys gains at least this much towards any goal."""
_OPPOSITE = {0: 0, LEFT: RIGHT, RIGHT: LEFT}


@attrs.frozen(slots=False)
class GapConfig:
    gap: int | None = between(None, 1, 20_000)
    """How many frames are spent away. By default the clips take 256, 16, 1,024 and 64 in turn."""
    train_gap: int = between(32, 1, 20_000)
    """The same for training clips, of which only a short window is ever used."""


def _hall(rng: np.random.Generator, length: float) -> Building:
    """Bays the size of `room`, each in its own colours, with nothing between them."""
    bays = []
    for bay in range(math.ceil(length / (2 * _HALF_BAY)) + 1):
        middle = np.array([0, 0, 2 * _HALF_BAY * bay])
        walls = middle + np.array([[-_HALF_BAY, -HEIGHT, -_HALF_BAY], [_HALF_BAY, 0, _HALF_BAY]])
        spots = middle + _CORNERS * rng.uniform([2.4, 0, 0.8], [3.5, 0, 3.5], (len(_CORNERS), 3))
        bays.append(Room.furnished(rng, walls, spots, middle))
    return Building(bays, [[b for b in (a - 1, a + 1) if 0 <= b < len(bays)] for a in range(len(bays))])


def _widest_yaw(at: complex) -> float:
    """How far the walker may turn from facing down the hall and, a step later, still see none of the place."""
    away, across = at.real - STEP - PLACE_ENDS, _HALF_BAY + abs(at.imag) + STEP
    return 90 - _HALF_VIEW + math.degrees(math.atan2(away, across))


def _look_around(walker: Walker, codes: list[int]) -> None:
    for code in codes:
        walker.turn(code)
        walker.keep_near_centre()
        walker.advance()


def _stay_away(walker: Walker, frames: int) -> None:
    """Down the hall and, walking backwards, home again, looking from side to side."""
    home, returning, reversed_ = walker.at, False, False
    for left, code in zip(range(frames, 0, -1), turns(walker.rng, frames)):
        turn = _OPPOSITE[code] if reversed_ else code
        if abs(walker.yaw + YAW[turn]) > _widest_yaw(walker.at):
            turn = LEFT if walker.yaw > 0 else RIGHT
            reversed_ = turn != code if code else reversed_
        walker.turn(turn)
        returning = returning or abs(walker.at - home) + STEP >= _SURE_STEP * (left - 1)
        walker.head_for(home if returning else complex(walker.at.real + ROAM, home.imag), may_stop=True)
        walker.advance()


def _walk(rng: np.random.Generator, context: int, gap: int, future: int) -> tuple[np.ndarray, ...]:
    codes = turns(rng, context)
    turned = sum(YAW[code] for code in codes)
    # It starts so that its look around ends just as the place has gone out of view.
    last_yaw = -math.copysign(rng.uniform(20, 90 - _HALF_VIEW), turned)
    walker = Walker(rng, complex(*rng.uniform(-0.7, 0.7, 2)), last_yaw - turned)
    _look_around(walker, codes)
    _stay_away(walker, gap)
    shorter_way = RIGHT if walker.yaw > 0 else LEFT
    _look_around(walker, [shorter_way if code else 0 for code in turns(rng, future)])
    return walker.path()


def _the_place(footage: Rendering, mark: int, context: int) -> Iterator[Tensor]:
    for frame, (depth, seen) in enumerate(zip(footage.depth(mark), seen_before(footage, mark, stop=context)), mark):
        points = visibility.surface_points(footage.cameras.take([frame]), depth[None])[0]
        yield seen & (points[..., 2] < PLACE_ENDS)


class Gap(World):
    """The end of a hall is seen for `world.context` frames, kept out of view for `gap` more, and seen again."""

    Config = GapConfig
    task = "gap"
    question = "Does it forget during a long absence? The end of the hall that it left is scored."
    label = "built-in world: gap (not MIND)"
    caption = "A hall with painted walls."
    defaults = presets.GAP

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        world = options.world
        chosen = self.config.train_gap if split == TRAIN else self.config.gap
        gap = chosen or GAPS[number % len(GAPS)]
        path = _walk(self.random(split, number, options, "walk"), world.context, gap, world.future)
        hall = _hall(self.random(split, number, options, "scene"), length=max(path[1][:, 0].max(), ROAM))
        clip = self.filmed(hall, path, split, number, options, gap)
        if chosen is None:
            clip = attrs.evolve(clip, name=f"{clip.name}-away-{gap}")
        return focused(clip, self.question, _the_place, context=world.context)
