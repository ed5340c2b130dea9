"""Camera paths that see a place, leave it, and come back to the very same poses.

A path turns by whole steps, so its heading is an integer. With a view that is `view` steps wide:

    heading 0             the start image
    view … view + place   the place, of which the start image shows nothing, so that the model must invent it
    the rest of a circle  where the camera waits, looking around, with all of the place out of view
"""

import math

import attrs
import numpy as np
import torch

from memops import Cameras, MemopsError
from memops.geometry import project

from .. import steering
from ..clip import Revisit

RETURNS = {
    "back": "turning back",
    "circle": "completing a circle",
    "loop": "walking a loop",
}
"""The ways in which a camera comes back."""
_PLACE_DEGREES = 30.0
_MOST_PAIRS = 5
_PLACE_METRES = 4.0
"""A view is out of sight while the point this far ahead of its camera is."""
_FORWARD, _LEFT, _RIGHT = 1, 1, 2


@attrs.frozen
class Compass:
    """In steps of one frame's turn: a whole `circle`, the width of a `view`, and the length of the `place`."""

    circle: int
    view: int
    place: int

    @classmethod
    def of(cls, degrees_a_frame: float, fov: float) -> "Compass":
        """Round the turn so that a circle closes exactly."""
        circle = round(360 / degrees_a_frame)
        view, place = (math.ceil(round(degrees * circle / 360, 6)) for degrees in (fov, _PLACE_DEGREES))
        if 2 * view + place >= circle:
            raise MemopsError(f"a view of {fov:g}° is too wide for a path to turn away from a place. Lower data.fov.")
        return cls(circle, view, place)

    @property
    def clear(self) -> int:
        """The first heading from which nothing of the place is seen. The last is `circle`."""
        return 2 * self.view + self.place

    def least_frames(self, kind: str) -> int:
        """Count the frames of the shortest path of this kind, with its start image."""
        return 1 + self.view + self.place + (self.clear + self.place if kind == "back" else self.circle)

    def least_away(self, kind: str) -> int:
        """Estimate for how many frames the middle of the place is out of view on that path."""
        return self.view + self.place if kind == "back" else self.circle - self.view


@attrs.frozen
class Route:
    """For each frame after the start image, its turn (-1, 0 or 1) and whether it walks. `pairs` share a pose."""

    turns: list[int]
    walks: list[bool]
    pairs: list[tuple[int, int]]


def _look_around(rng: np.random.Generator, frames: int, low: int, high: int) -> list[int]:
    """Turn from side to side for exactly `frames`, from heading 0 back to it, staying within [low, high]."""
    turns: list[int] = []
    heading, goals = 0, np.arange(low, high + 1)
    while True:
        lengths = np.abs(goals - heading)
        can_get_home = lengths + np.abs(goals) <= frames - len(turns)
        weights = lengths**2 * can_get_home  # long sweeps, as a person would make
        if not weights.any():
            return turns + [0] * (frames - len(turns))
        goal = int(rng.choice(goals, p=weights / weights.sum()))
        turns += [1 if goal > heading else -1] * abs(goal - heading)
        heading = goal


def route(rng: np.random.Generator, compass: Compass, kind: str, frames: int, absence: float) -> Route:
    """Plan a path of `frames`, with the start image.

    `absence` runs from 0, for the quickest return, to 1, for the latest that fits, on a logarithmic scale.
    """
    spare, least = frames - compass.least_frames(kind), compass.least_away(kind)
    wait = round(least * ((least + spare) / least) ** absence) - least
    before = int(rng.integers(spare - wait + 1))
    stop = compass.clear if kind == "back" else int(rng.integers(compass.clear, compass.circle + 1))
    outward = [1] * stop
    if kind == "back":
        way, homeward = -1, stop - compass.view
        # A halt on the way out alone, so that no video played backwards meets the place at the right time.
        halt = compass.view + compass.place
        outward[halt:halt] = [0] * compass.place
    else:
        way, homeward = 1, compass.circle - stop + compass.view + compass.place

    walking = kind == "loop"
    legs = [
        (_look_around(rng, before, compass.clear - compass.circle, 0), False),
        (outward, walking),
        (_look_around(rng, wait, compass.clear - stop, compass.circle - stop), False),
        ([way] * homeward, walking),
        ([way * turn for turn in _look_around(rng, spare - wait - before, 0, compass.circle // 2)], False),
    ]
    headings = np.linspace(compass.view, compass.view + compass.place, min(compass.place + 1, _MOST_PAIRS))
    leaves = before + len(outward) + wait
    pairs = [
        (before + heading, leaves + (stop - heading if kind == "back" else compass.circle + heading - stop))
        for heading in headings.round().astype(int).tolist()
    ]
    return Route([turn for turns, _ in legs for turn in turns], [walk for turns, walk in legs for _ in turns], pairs)


def drive(start: Cameras, planned: Route, compass: Compass, radius: float, left: bool) -> tuple[Cameras, torch.Tensor]:
    """Follow a route from the camera `start`. Returns the cameras and keys [F, 4], with the start's first."""
    turns = np.array([0, *planned.turns]) * (1 if left else -1)
    codes = np.zeros((len(turns), 4), dtype=np.int64)
    codes[1:, 0] = _FORWARD * np.array(planned.walks)
    codes[:, 3] = np.select([turns > 0, turns < 0], [_LEFT, _RIGHT])
    pace = steering.Pace(step=2 * radius * math.sin(math.pi / compass.circle), turn=360 / compass.circle, tilt=0)
    c2w = start.c2w[0].numpy()
    path = steering.drive(c2w[0], codes, pace, steering.vertical(c2w))
    return Cameras.from_c2w(path, start.intrinsics[0, 0]), torch.from_numpy(codes)


def revisit(cameras: Cameras, first: int, again: int, kind: str) -> Revisit:
    """Describe two frames at one pose, with the number of frames between them that do not show its middle."""
    middle = cameras.positions[0, first] + _PLACE_METRES * cameras.rotations[0, first, :, 2]
    _, in_view = project(cameras.take(slice(first, again)), middle.view(1, 1, 1, 3))
    return Revisit(first=first, again=again, away=int((~in_view).sum()), kind=kind)
