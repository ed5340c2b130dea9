"""`change`: walls are repainted and crates move, and are seen again before the mark. The newer sight is right."""

from collections.abc import Iterator

import attrs
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops import Cameras
from memops.config import between
from memops.interfaces import Size

from .. import presets
from ..base import ClipOptions
from ..clip import Clip
from .focus import focused, seen_before
from .rendering import Rendering
from .room import WALL_PAINTS, Room
from .walk import walk
from .world import World

CONTEXT_TIMES = 2
"""How many times `room`'s context it takes to look around before the change and after it."""
_DARKEST, _RANGE = 0.1, 0.8
_CRATE_DEGREES = (20, 35)
"""How far round the room's centre a crate moves: by more than its own width."""


@attrs.frozen(slots=False)
class ChangeConfig:
    changes: int = between(4, 0, 12)
    """How many of the room's eight painted panels and four crates change."""


def _altered(rng: np.random.Generator, room: Room, changes: int) -> Room:
    colours, crates = room.colours.clone(), room.crates.clone()
    for thing in rng.permutation(len(WALL_PAINTS) + len(crates))[:changes]:
        if thing < len(WALL_PAINTS):
            # Each channel goes about half way round its range, so that the new colour is never like the old.
            shift = torch.from_numpy(_RANGE * rng.uniform(0.25, 0.75, 3))
            colours[WALL_PAINTS[thing]] = _DARKEST + (colours[WALL_PAINTS[thing]] - _DARKEST + shift) % _RANGE
        else:
            crate = crates[thing - len(WALL_PAINTS)]
            centre = crate.mean(0).double().numpy()
            turn = Rotation.from_euler("y", rng.choice([-1, 1]) * rng.uniform(*_CRATE_DEGREES), degrees=True)
            crate += torch.from_numpy(turn.apply(centre) - centre).float()
    return attrs.evolve(room, colours=colours, crates=crates)


@attrs.frozen(eq=False)
class ChangingRoom:
    """One room until the frame `when`, and another from then on."""

    before: Room
    after: Room
    when: int

    def render(self, cameras: Cameras, size: Size, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        early = int((cameras.times[0] < self.when).sum())
        parts = ((self.before, cameras.take(slice(early))), (self.after, cameras.take(slice(early, None))))
        pixels, depth = zip(*(room.render(part, size) for room, part in parts if len(part)))
        return torch.cat(pixels), torch.cat(depth)


@attrs.frozen(eq=False)
class ChangingRendering(Rendering):
    scene: ChangingRoom

    def differs_from(self, room: Room, frames: slice, size: Size) -> Tensor:
        """[T, h, w]: where these frames would look different in another room."""
        cameras = self.cameras.take(frames)
        return (self.scene.render(cameras, size)[0] != room.render(cameras, size)[0]).any(-1)

    def current_since(self, frames: slice, size: Size) -> Tensor:
        """See `visibility.Changing`. A crate that has moved needs no entry: depth tells its places apart."""
        scene = self.scene
        repainted = self.differs_from(attrs.evolve(scene.after, colours=scene.before.colours), frames, size)
        return scene.when * (repainted & (self.cameras.times[0, frames] >= scene.when)[:, None, None])


def _what_changed(footage: ChangingRendering, mark: int) -> Iterator[Tensor]:
    for frame, seen_again in enumerate(seen_before(footage, mark, start=footage.scene.when), mark):
        yield seen_again & footage.differs_from(footage.scene.before, slice(frame, frame + 1), footage.info.size)[0]


class Change(World):
    """A room that changes when the walker has done half of its looking around."""

    Config = ChangeConfig
    task = "change"
    question = "Does the newer sight win? What was repainted or moved, and then seen again, is scored."
    label = "built-in world: change (not MIND)"
    defaults = presets.CHANGE

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        world = options.world
        path = walk(self.random(split, number, options, "walk"), world.context, world.future, speed=1.0)
        turned = np.cumsum(path[0][: world.context, 3] > 0)
        when = int(np.searchsorted(turned, turned[-1] / 2))

        rng = self.random(split, number, options, "scene")
        room = Room.random(rng)
        scene = ChangingRoom(room, _altered(rng, room, self.config.changes), when)
        clip = self.filmed(scene, path, split, number, options, self.config.changes)
        footage = ChangingRendering(
            scene=scene, cameras=clip.cameras, walker=None, info=clip.footage.info, digest=clip.footage.digest
        )
        return focused(attrs.evolve(clip, footage=footage), self.question, _what_changed)
