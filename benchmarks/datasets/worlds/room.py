"""A room with painted walls and crates, and a ray caster for it. Axes are OpenCV's: y points down."""

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from memops import Cameras
from memops.geometry import cell_centres
from memops.interfaces import Size

HEIGHT = 4.5
WALL_PAINTS = (0, 1, 2, 3, 8, 9, 10, 11)
"""The rows of `Room.colours` that are on walls."""
_CRATES, _PAINTS = 4, 12
_WALKER = torch.tensor([[-0.13, -1.45, -0.13], [0.13, 0.0, 0.13]], device="cpu")


def camera_rays(cameras: Cameras, size: Size) -> tuple[Tensor, Tensor]:
    """Eyes [3, T, 1], and rays [3, T, H · W] to unit z-depth."""
    focal, centre = cameras.intrinsics[0, ..., None].chunk(2, 1)
    local = F.pad((cell_centres(*size).T.contiguous() - centre) / focal, (0, 0, 0, 1), value=1.0)
    rays = (cameras.rotations[0] @ local).float().transpose(0, 1).contiguous()
    return cameras.positions[0].float().T[..., None], rays


@attrs.frozen(eq=False)
class Room:
    """walls [2, 3] and crates [n, 2, 3] are lower and upper corners. Each wall is painted in two colours that
    meet at its `seam`. `colours` has two rows for each of the room's six faces, one a crate, and the walker's.
    """

    walls: Tensor
    crates: Tensor
    seams: Tensor
    colours: Tensor
    waves: Tensor

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Room":
        x, z = rng.uniform(4, 5, (2, 2))
        bearing = 2 * np.pi * (np.arange(_CRATES) + rng.uniform(0, 0.7, _CRATES) + rng.random()) / _CRATES
        centres = rng.uniform(3.0, 3.5, (_CRATES, 1)) * np.stack([np.cos(bearing), 0 * bearing, np.sin(bearing)], 1)
        return cls.furnished(rng, [[-x[0], -HEIGHT, -z[0]], [x[1], 0, z[1]]], centres)

    @classmethod
    def furnished(
        cls, rng: np.random.Generator, walls: ArrayLike, spots: np.ndarray, middle: ArrayLike = (0, 0, 0)
    ) -> "Room":
        """A room in new colours, with a crate on each of `spots` [n, 3], and seams near the point `middle`."""
        half = rng.uniform(0.3, 0.45, (len(spots), 1)) * [1, 0, 1]
        tall = rng.uniform(1.2, 3.2, (len(spots), 1)) * [0, 1, 0]
        colours = rng.uniform(0.1, 0.9, (_PAINTS + len(spots) + 1, 3))
        colours[[5, 7]] = colours[[4, 6]]  # the ceiling and the floor have no seam
        directions = rng.normal(size=(4, 3))
        waves = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(3, 7, (4, 1))
        # The two faces across x have their seams along z, and the others along x.
        seams = rng.uniform(-1.5, 1.5, 6) + np.take(middle, [2, 2, 0, 0, 0, 0])
        crates = np.stack([spots - half - tall, spots + half], 1)
        parts = (walls, crates, seams, colours, waves)
        return cls(*(torch.tensor(np.array(part), dtype=torch.float32, device="cpu") for part in parts))

    def render(self, cameras: Cameras, size: Size, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """uint8 frames [T, H, W, 3] and z-depth [T, H, W]. `walker` [T, 3] is where a figure stands, if any."""
        pixels, depth = self.cast(*camera_rays(cameras, size), walker)
        return pixels.view(-1, *size, 3), depth.view(-1, *size)

    def cast(self, eye: Tensor, rays: Tensor, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The colours [T · P, 3] and depths [T, P] at which `rays` [3, T, P] from `eye` [3, T, 1 or P] end."""
        inverse = 1 / (rays + 1e-12)

        def slabs(box: Tensor) -> tuple[Tensor, Tensor]:
            a, b = (box[0] - eye) * inverse, (box[1] - eye) * inverse
            return a.minimum(b), a.maximum(b)

        leave = slabs(self.walls[..., None, None])[1]
        depth = leave.amin(0)
        on_x, on_y = leave[0] == depth, leave[1] == depth
        face = torch.where(on_x, rays[0] > 0, torch.where(on_y, 2 + (rays[1] > 0), 4 + (rays[2] > 0)))
        along = torch.where(on_x, eye[2] + depth * rays[2], eye[0] + depth * rays[0])
        paint = 2 * face + (along > self.seams[face])

        boxes = [crate[..., None, None] for crate in self.crates]
        if walker is not None:
            boxes.append(_WALKER[..., None, None] + walker.float().T[..., None])
        shade = torch.ones_like(depth)
        for i, box in enumerate(boxes):
            enters, leave = slabs(box)
            enter = enters.amax(0)
            hit = (enter > 0) & (enter < leave.amin(0).minimum(depth))
            depth = torch.where(hit, enter, depth)
            paint.masked_fill_(hit, _PAINTS + i)
            shade = torch.where(hit, 1 - 0.2 * (enters[0] == enter), shade)

        # A faint grain, fixed in space, gives pose estimators something to track.
        grain = (self.waves @ (eye + depth * rays).flatten(1)).sin().sum(0).view_as(depth)
        light = 255 * shade * (1 + 0.05 * grain)
        pixels = self.colours.index_select(0, paint.flatten()) * light.view(-1, 1)
        return pixels.add_(0.5).clamp_(0, 255).byte(), depth
