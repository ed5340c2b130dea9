"""`parallax`: crates stand close to the path, so no one plane explains two views of a place."""

import attrs
import numpy as np
import torch

from memops.config import between

from ..base import ClipOptions
from ..clip import Clip
from .room import Room
from .world import RoomVariant

_CLEARANCE = 0.4
"""The least distance in metres from a new crate to the camera's path."""
_REACH = 2.6
"""How far from the room's centre a new crate may stand: nearer than those of `room`."""
_SPACING = 1.0
"""The least distance between the middles of two crates, along x or z."""
_TRIES = 256
_GROUND = np.array([1, 0, 1])


@attrs.frozen(slots=False)
class ParallaxConfig:
    crates: int = between(6, 0, 16)
    """How many crates are added near the path. A walk that leaves no space for them all gets fewer."""


def _crowded(rng: np.random.Generator, room: Room, path: np.ndarray, count: int) -> Room:
    """Add up to `count` crates like the room's own, clear of each other and of the positions `path` [F, 3]."""
    radius, bearing = rng.uniform(0, _REACH, (_TRIES, 1)), rng.uniform(0, 2 * np.pi, _TRIES)
    spots = radius * np.stack([np.cos(bearing), 0 * bearing, np.sin(bearing)], 1)
    candidates = Room.furnished(rng, room.walls.numpy(), spots)

    taken = list(room.crates.mean(1).numpy() * _GROUND)
    chosen: list[int] = []
    for number, (spot, (low, high)) in enumerate(zip(spots, candidates.crates.numpy())):
        if len(chosen) == count:
            break
        to_path = np.linalg.norm((path - path.clip(low, high)) * _GROUND, axis=1).min()
        to_others = np.abs(np.array(taken) - spot).max(1).min()
        if to_path >= _CLEARANCE and to_others >= _SPACING:
            chosen.append(number)
            taken.append(spot)
    return attrs.evolve(
        room,
        crates=torch.cat([room.crates, candidates.crates[chosen]]),
        colours=torch.cat([room.colours, candidates.colours[-1 - len(chosen) : -1]]),  # any crates' paints
    )


class Parallax(RoomVariant):
    """The rooms and walks of `room`, with more crates, from arm's length to a few metres away."""

    Config = ParallaxConfig
    task = "parallax"
    question = "Does it know depth? Near things shift as the camera moves, and all that was seen is scored."
    label = "built-in world: parallax (not MIND)"

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        clip, footage = self.in_room(split, number, options)
        rng = self.random(split, number, options, "crates")
        assert isinstance(footage.scene, Room)
        room = _crowded(rng, footage.scene, clip.cameras.positions[0].numpy(), self.config.crates)
        return self.refilmed(clip, footage, room, self.config.crates)
