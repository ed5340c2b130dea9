"""Rooms that open into one another."""

import attrs
import torch
from torch import Tensor

from memops import Cameras
from memops.interfaces import Size

from .room import Room, camera_rays

_NUDGE = 1e-3
"""How far past a room's wall a ray is followed, to learn whether another room begins there."""


def _inside(box: Tensor, points: Tensor) -> Tensor:
    """Whether a box [2, 3] holds each of `points` [3, N]."""
    return ((points >= box[0, :, None]) & (points <= box[1, :, None])).all(0)


@attrs.frozen(eq=False)
class Building:
    """Where two rooms that are `neighbours` touch, there is no wall. A doorway is a very small room."""

    rooms: list[Room]
    neighbours: list[list[int]]

    def render(self, cameras: Cameras, size: Size, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """uint8 frames [T, H, W, 3] and z-depth [T, H, W]. No figure is drawn."""
        eye, rays = camera_rays(cameras, size)
        boxes = torch.stack([room.walls for room in self.rooms])[..., None]  # [rooms, 2, 3, 1]
        outside_by = torch.maximum(boxes[:, 0] - eye[..., 0], eye[..., 0] - boxes[:, 1]).amax(1)
        starts = outside_by.argmin(0)
        eye, rays = eye.expand_as(rays).flatten(1), rays.flatten(1)
        numbers = torch.arange(rays.shape[1], device="cpu").view(len(cameras), -1)

        pixels = torch.empty(rays.shape[1], 3, dtype=torch.uint8, device="cpu")
        depth = rays.new_empty(rays.shape[1])
        waiting = [(room, -1, numbers[starts == room].flatten()) for room in starts.unique().tolist()]
        while waiting:
            room, entered_from, which = waiting.pop()
            origins, directions = eye.index_select(1, which), rays.index_select(1, which)
            colours, distances = self.rooms[room].cast(origins[:, None], directions[:, None])
            pixels.index_copy_(0, which, colours)
            depth.index_copy_(0, which, distances[0])
            beyond = origins + (distances + _NUDGE) * directions
            for other in self.neighbours[room]:
                if other != entered_from:
                    passing = which[_inside(self.rooms[other].walls, beyond)]
                    if len(passing):
                        waiting.append((other, room, passing))
        return pixels.view(-1, *size, 3), depth.view(-1, *size)
