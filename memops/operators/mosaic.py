"""Mosaic memory (Riemann-Dynamics/Matrix-Game-3.5): latent cells, lifted by depth and projected into the targets."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import between
from ..geometry import cell_centres, project, unproject
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..nn.layers import like
from ..nn.transfer import upload
from ..values import Cameras, Frames, Tokens

_METRES_A_RADIAN = 4.0
"""Moving this far counts as much as turning by about a radian."""
_LAST_RESORT = 1e6
"""Added to the distance of a view that is taken only when no other is left."""


@attrs.frozen
class MosaicConfig:
    views: int = between(5, 1, 64)
    """How many frames are projected into each target."""
    duplicate: float = between(0.1, 0)
    """A view this close in pose to a chosen one, in radians or their worth in metres, is passed over."""


def _pose_points(cameras: Cameras) -> Tensor:
    """[B, T, 6], whose distances are distances in pose."""
    return torch.cat([cameras.positions / _METRES_A_RADIAN, cameras.rotations[..., 2]], -1)


def splat(views: Frames, target: Cameras) -> tuple[Tensor, Tensor]:
    """Project the cells of `views` into one `target` camera a batch item, and keep the nearest in each cell.

    Gives latents [B, C, H, W], which mean nothing in the holes, and the holes [B, 1, H, W].
    """
    batch, _, channels, height, width = views.latents.shape
    cells = height * width
    cameras, target = views.cameras.relative_to(target), target.relative_to(target)
    depth = _depth(views).flatten(2)
    points = cameras.positions[:, :, None] + depth[..., None] * unproject(cameras, cell_centres(height, width))
    points = points.flatten(1, 2)

    image, in_view = (part[:, 0] for part in project(target, points[:, None]))
    column = (image[..., 0] * width).long().clamp(0, width - 1)
    row = (image[..., 1] * height).long().clamp(0, height - 1)
    cell = row * width + column
    z = points[..., 2].masked_fill(~in_view | (depth.flatten(1) <= 0), torch.inf)

    nearest = z.new_full((batch, cells), torch.inf).scatter_reduce(1, cell, z, "amin")
    # Of points at one depth, that of the earliest view wins.
    last = z.shape[1] - 1
    claims = torch.where(z == nearest.gather(1, cell), torch.arange(last + 1, device="cpu"), last)
    winner = claims.new_full((batch, cells), last).scatter_reduce(1, cell, claims, "amin")
    latents = views.latents.transpose(1, 2).flatten(2)
    found = latents.take_along_dim(upload(winner[:, None], latents.device), 2)
    return found.view(batch, channels, height, width), nearest.isinf().view(batch, 1, height, width)


def _depth(frames: Frames) -> Tensor:
    """[B, T, H, W] on the host, at the latents' resolution, and 0 where it is unknown."""
    size = frames.latents.shape[3:]
    if frames.depth is None:
        return torch.zeros(*frames.observed.shape, *size, device="cpu")
    return F.interpolate(frames.depth.cpu(), size, mode="nearest-exact")


def _shown(targets: int, slots: int) -> list[int]:
    """The targets that get a mosaic. Generated frames have no depth, so the newest keeps a slot of its own."""
    count = min(targets, max(slots - 1, 1))
    return [(2 * i + 1) * targets // (2 * count) for i in range(count)]


class Mosaic(MemoryOperator):
    """Mosaic memory: each target's nearest views, projected into it by their depth, and the newest frames.

    The nearest cell wins, and the mosaic enters at the target's own time. Source: Riemann-Dynamics/Matrix-Game-3.5.
    Departures:

    - Holes are marked, by a learned latent and a learned token. The original drops them.
    - Nearness is one distance, in which 4 m count as a radian. The original shortlists by angle, which in a building
      shortlists other rooms.
    - All the views are used. The original stops once the mosaic is nearly full.
    - Only observed frames have depth, so generated frames never enter a mosaic.
    - The newest frames take at least one slot. With as many targets as slots, one target has no mosaic.
    """

    Config = MosaicConfig
    needs_depth = True

    def __init__(self, config: MosaicConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.hole_latent = nn.Parameter(torch.zeros(latent_shape[0], 1, 1))
        self.hole_token = nn.Parameter(torch.zeros(width))

    def choose(self, history: Frames, target: Cameras) -> Tensor:
        """Indices [B, L, S] of the views nearest to each target, of those that have depth and are no duplicates."""
        poses = _pose_points(history.cameras)
        distance = torch.cdist(_pose_points(target), poses)
        if history.depth is not None:
            has_depth = history.depth.flatten(2).amax(-1).cpu() > 0
            distance = distance + 2 * _LAST_RESORT * ~has_depth[:, None]
        picks = []
        passed_over = torch.zeros_like(distance, dtype=torch.bool)
        for _ in range(min(self.config.views, len(history))):
            pick = (distance + _LAST_RESORT * passed_over).argmin(-1, keepdim=True)
            picks.append(pick)
            distance = distance.scatter(-1, pick, torch.inf)
            passed_over |= torch.cdist(poses.take_along_dim(pick, 1), poses) < self.config.duplicate
        return torch.cat(picks, -1)

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots, rows, columns = self.grid(embed)
        times = _shown(len(target), slots)
        spare = slots - len(times)
        parts = [self.select(state, slice(-spare, None), embed)] if spare else []

        chosen = self.choose(state, target.take(times))
        for time, index in zip(times, chosen.unbind(1)):
            camera = target.take([time])
            latents, holes = splat(state.take(index), camera)
            holes = upload(holes, self.hole_latent.device)
            latents = torch.where(holes, self.hole_latent, like(latents, self.hole_latent))
            missing = F.adaptive_avg_pool2d(holes.to(self.hole_token), (rows, columns))
            values = embed.patches(latents[:, None]) + missing[..., None] * self.hole_token
            # A mosaic takes the position of the target that it shows.
            parts.append(Tokens.from_grid(values, slots + time, camera, index[:, :1]))
        return Tokens.cat(parts)

    def sources(self, state: Frames, target: Cameras, tokens: Tokens) -> Tensor:
        """The newest frames, and every view of every mosaic."""
        assert tokens.source is not None
        token_times = tokens.positions[0, :, 0]
        tokens_a_frame = int((token_times == token_times[0]).sum())
        times = _shown(len(target), self.budget // tokens_a_frame)
        return torch.cat([tokens.source[:, ::tokens_a_frame], self.choose(state, target.take(times)).flatten(1)], 1)
