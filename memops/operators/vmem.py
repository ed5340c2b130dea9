"""VMem (runjiali-rl/vmem): surfels remember which frames saw them, so retrieval does not look through walls."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import between
from ..geometry import cell_centres, unproject
from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens

_RADIANS_A_METRE = 0.1
"""The weight of position in a distance between poses."""
_VOXEL_BITS = 20
"""For each axis of a voxel's key. Keys repeat only after a million voxels."""
_VOXEL_SHIFT = 0.382
"""Walls often stand at round coordinates, where rounding errors would split them between two voxels."""
_LEAST_RADIUS = 0.7
"""In voxels. A surfel stands for its whole voxel, or a wall would have gaps."""
_LEAST_SHARE = 0.3
"""Of the best frame's votes, for a candidate. A few rays slip between discs, and vote for what is behind a wall."""
_UNSEEN = -1

# The columns of a table of surfels.
_CENTRE, _NORMAL, _RADIUS = slice(0, 3), slice(3, 6), 6


@attrs.frozen
class VmemConfig:
    grid: tuple[int, int] = between((8, 12), 1, 256)
    """The rows and columns at which a frame is lifted, and a target rendered."""
    voxel: float = between(0.5, 1e-3)
    """Surfels merge if they face the same way within one cube of this many metres."""
    candidates: int = between(14, 1)
    """How many of the frames with most votes each target chooses from."""
    spacing: float = between(0.3, 0)
    """A candidate this close in pose to a chosen frame, in radians, is passed over."""
    space_newest: bool = False
    """Also pass over candidates that are close to the newest frame. VMem does not: its nearest always stays."""


def _slope(inverse: Tensor, centre: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The change in `inverse` [..., cells] a cell, on the gentler side, which is not the one across an edge."""
    back, ahead = inverse[..., centre] - inverse[..., before], inverse[..., after] - inverse[..., centre]
    use_back = ((back.abs() < ahead.abs()) & (before != centre)) | (after == centre)
    return torch.where(use_back, back, ahead)


def lift(depth: Tensor, cameras: Cameras, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Surfels [B, T, P, 7] at a `grid` of the cells of `depth` [B, T, H, W], and which of them have a depth."""
    height, width = depth.shape[2:]
    grid = min(grid[0], height), min(grid[1], width)
    u, v = cell_centres(*grid).unbind(-1)
    row, column = (v * height).long(), (u * width).long()
    cell = row * width + column
    image = cell_centres(height, width)[cell]
    z = depth.flatten(2)[..., cell]
    focal, centre = cameras.intrinsics[:, :, None].float().chunk(2, -1)
    flat = (image.float() - centre) / focal

    # On a plane, inverse depth is n · (x, y, 1) for a multiple n of its normal, which points away from the camera.
    inverse = 1 / depth.flatten(2).clamp_min(1e-6)
    across = _slope(inverse, cell, cell - (column > 0).long(), cell + (column < width - 1).long())
    down = _slope(inverse, cell, cell - width * (row > 0), cell + width * (row < height - 1))
    tilt = torch.stack([across * width, down * height], -1) * focal
    normal = torch.cat([tilt, inverse[..., cell, None] - (tilt * flat).sum(-1, keepdim=True)], -1)
    normal = F.normalize(normal, dim=-1)

    ray = F.pad(flat, (0, 1), value=1.0)
    cosine = (F.normalize(ray, dim=-1) * normal).sum(-1)
    radius = 0.5 * z / (focal[..., 0] * grid[1]) / (0.2 + 0.8 * cosine.abs())
    to_world = cameras.rotations.mT.float()
    points = cameras.positions[:, :, None].float() + (z[..., None] * ray) @ to_world
    return torch.cat([points, normal @ to_world, radius[..., None]], -1), z > 0


def _keys(surfels: Tensor, voxel: float) -> Tensor:
    """One integer for each of [..., 7] surfels: its voxel, and the one of six directions that it faces most."""
    normal = surfels[..., _NORMAL]
    axis = normal.abs().max(-1, keepdim=True).indices
    key = (2 * axis + (normal.gather(-1, axis) > 0))[..., 0]
    for coordinate in (surfels[..., _CENTRE] / voxel + _VOXEL_SHIFT).floor().long().unbind(-1):
        key = (key << _VOXEL_BITS) | (coordinate & (2**_VOXEL_BITS - 1))
    return key


def _merge(scene: dict[str, Tensor] | None, surfels: Tensor, keys: Tensor, known: Tensor) -> dict[str, Tensor]:
    """One clip's scene, after frames with `surfels` [T, P, 7]. A surfel that is there already only gains a frame.

    A scene has `surfels` [N, 7], their `keys` [N], and `seen` [T, P]: the surfels that each frame saw.
    """
    scene = scene or {"surfels": surfels[:0, 0], "keys": keys[:0, 0], "seen": keys[:0]}
    old = len(scene["keys"])
    distinct, place = torch.cat([scene["keys"], keys[known]]).unique(return_inverse=True)
    order = torch.arange(len(place), device="cpu")
    first = torch.zeros_like(distinct).scatter_reduce(0, place, order, "amin", include_self=False)

    # Surfels are numbered in the order of their first sight, so old ones keep their numbers.
    is_first = first[place] == order
    numbers = (is_first.cumsum(0) - 1)[first[place[old:]]]
    added = is_first[old:]
    return {
        "surfels": torch.cat([scene["surfels"], surfels[known][added]]),
        "keys": torch.cat([scene["keys"], keys[known][added]]),
        "seen": torch.cat([scene["seen"], torch.full_like(keys, _UNSEEN).masked_scatter(known, numbers)]),
    }


def render(surfels: Tensor, eye: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest of [N, 7] discs that each of `rays` [P, 3] from `eye` meets from the front, and its z-depth.

    The depth is infinite, and the index means nothing, for a ray that meets none.
    """
    centres, normals, radii = surfels[:, _CENTRE] - eye, surfels[:, _NORMAL], surfels[:, _RADIUS]
    heights = (centres * normals).sum(-1)
    near = ((heights > 0) & (centres @ rays.mean(0) > -radii)).nonzero()[:, 0]
    if not len(near):
        return torch.zeros(len(rays), dtype=torch.long, device="cpu"), rays.new_full((len(rays),), torch.inf)
    centres, normals, radii = centres[near], normals[near], radii[near]

    depth = heights[near] / (rays @ normals.T).clamp_min(1e-6)
    # |depth · ray - centre|², multiplied out so that no [P, N, 3] tensor is made.
    miss = depth * (depth * rays.square().sum(-1, keepdim=True) - 2 * rays @ centres.T) + centres.square().sum(-1)
    depth, index = depth.masked_fill(miss > radii.square(), torch.inf).min(-1)
    return near[index], depth


def _pose_distance(a: Cameras, b: Cameras) -> Tensor:
    """[B, A, T]: the angle between two cameras' rotations, plus a share of the way between them."""
    trace = a.rotations.flatten(2) @ b.rotations.flatten(2).mT
    return ((trace - 1) / 2).clamp(-1, 1).acos() + _RADIANS_A_METRE * torch.cdist(a.positions, b.positions)


class Vmem(MemoryOperator):
    """VMem: the newest frame, and those that saw the surfaces which the targets will see.

    Depth is lifted to surfels, which are discs that remember the frames that saw them. Rendered into a target, they
    vote for those frames. A wall hides the surfels behind it. Source: runjiali-rl/vmem. Departures:

    - Depth is given, and only for observed frames; the original also estimates it for generated ones. So ours never
      retrieves a generated frame. It always keeps the newest, and fills unused slots with the next newest.
    - Surfels merge when they share a voxel and the axis that they face most. The original searches a ball, and compares
      normals.
    - Each target is rendered, and the targets take turns to choose. The original renders their average pose.
    - A candidate needs 30% of the best frame's votes, since a few rays slip between discs.
    - `spacing` is a setting. The original takes it from its first five frames.
    """

    Config = VmemConfig
    needs_depth = True

    def write(self, state: dict[str, Any] | None, frames: Frames, embed: Embed) -> dict[str, Any]:
        history = super().write(state and state["history"], attrs.evolve(frames, depth=None), embed)
        size = self.latent_shape[1:]
        depth = torch.zeros(*frames.observed.shape, *size, device="cpu") if frames.depth is None else frames.depth
        depth = F.interpolate(depth.detach().cpu().float(), size, mode="nearest-exact")

        cameras = frames.cameras.relative_to(history.cameras.take([0]))
        with torch.autocast("cpu", enabled=False):
            surfels, known = lift(depth, cameras, self.config.grid)
        surfels[..., _RADIUS].clamp_(min=_LEAST_RADIUS * self.config.voxel)
        keys = _keys(surfels, self.config.voxel)
        scenes = [None] * len(depth) if state is None else state["scenes"]
        return {"history": history, "scenes": [_merge(*clip) for clip in zip(scenes, surfels, keys, known)]}

    def votes(self, state: dict[str, Any], target: Cameras) -> Tensor:
        """[B, L, T]: each pixel of a target votes cos / (1 + depth) for every frame that saw its surfel."""
        target = target.relative_to(state["history"].cameras.take([0]))
        all_rays = unproject(target, cell_centres(*self.config.grid)).float()
        votes = torch.zeros(*target.times.shape, len(state["history"]), device="cpu")
        for clip, scene in enumerate(state["scenes"]):
            surfels = scene["surfels"]
            if not len(surfels):
                continue
            seen = scene["seen"].sort(-1).values
            is_repeat = F.pad(seen[:, 1:] == seen[:, :-1], (1, 0))
            seen = seen.masked_fill(is_repeat, _UNSEEN)
            for time, (eye, rays) in enumerate(zip(target.positions[clip].float(), all_rays[clip])):
                index, depth = render(surfels, eye, rays)
                cosine = (F.normalize(rays, dim=-1) * surfels[index, _NORMAL]).sum(-1)
                # One more place, which stays 0, is the one that _UNSEEN picks.
                by_surfel = rays.new_zeros(len(surfels) + 1).index_add(0, index, cosine / (1 + depth))
                votes[clip, time] = by_surfel[seen].sum(-1)
        return votes

    def retrieve(self, state: dict[str, Any], target: Cameras, slots: int) -> Tensor:
        """Ascending indices [B, slots]. The targets take turns to add their nearest candidate that is no duplicate."""
        history: Cameras = state["history"].cameras
        count = min(len(target), slots - 1)
        target = target.take([(2 * i + 1) * len(target) // (2 * count) for i in range(count)])
        votes = self.votes(state, target)
        least = votes.topk(min(self.config.candidates, len(history))).values[..., -1:]
        is_candidate = (votes >= least) & (votes > _LEAST_SHARE * votes.amax(-1, keepdim=True))
        distance = _pose_distance(target, history)
        order = torch.arange(len(history), device="cpu")

        # Generated frames have no depth and get no votes, so the newest frame keeps a place of its own.
        picks = order[-1:].expand(len(votes), 1)
        # It counts as chosen only where VMem would choose it first, as the nearest candidate.
        is_nearest = distance[:, 0].masked_fill(~is_candidate[:, 0], torch.inf).argmin(1, keepdim=True) == picks
        counts_as_chosen = is_nearest | self.config.space_newest
        apart = _pose_distance(history.take(picks), history)[:, 0].where(counts_as_chosen, torch.inf)
        for turn in range(slots - 1):
            unused = torch.ones_like(is_candidate[:, 0]).scatter(1, picks, False)
            allowed = is_candidate[:, turn % count] & unused
            distinct = allowed & (apart >= self.config.spacing)
            nearest_distinct = distance[:, turn % count].masked_fill(~distinct, torch.inf).argmin(1)
            least_alike = apart.masked_fill(~allowed, -1).argmax(1)
            newest_unused = (order * unused).argmax(1)
            pick = torch.where(allowed.any(1), least_alike, newest_unused)
            pick = torch.where(distinct.any(1), nearest_distinct, pick)
            picks = torch.cat([picks, pick[:, None]], 1)
            apart = apart.minimum(_pose_distance(history.take(pick[:, None]), history)[:, 0])
        return picks.sort().values

    def read(self, state: dict[str, Any], target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots = self.grid(embed)[0]
        if len(state["history"]) <= slots or slots == 1:
            return self.select(state["history"], slice(-slots, None), embed)
        with torch.autocast("cpu", enabled=False):
            index = self.retrieve(state, target, slots)
        return self.select(state["history"], index, embed)
