"""Warp remembered frames into the target views, at the depth where they agree."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..config import between
from ..geometry import cell_centres, project, unproject
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..values import Cameras, Frames, Tokens

_STEP = 2.0
"""Moving this many metres counts as much as turning by 60°."""


@attrs.frozen
class SweepConfig:
    bank: int = between(256, 2)
    views: int = between(6, 1, 64)
    depths: int = between(8, 1, 128)
    near: float = between(1.0, 1e-3)
    prefer_observed: bool = True
    doubt: bool = True


def _pose_points(cameras: Cameras) -> Tensor:
    return torch.cat([cameras.positions / _STEP, cameras.rotations[..., 2]], -1)


def _regrouped(cameras: Cameras, parts: int) -> Cameras:
    """[B, parts · S] cameras as [B · parts, S]."""
    return Cameras(*(x.unflatten(1, (parts, -1)).flatten(0, 1) for x in attrs.astuple(cameras, recurse=False)))


class Sweep(MemoryOperator):
    """Plane-sweep stereo over a bounded bank of keyframes: the memory is its guess at the target frames."""

    Config = SweepConfig

    def __init__(self, config: SweepConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.depth_prior = nn.Parameter(torch.zeros(config.depths, 1, 1))
        self.sharpness = nn.Parameter(torch.tensor([0.7, 0.7]))
        self.doubt = nn.Linear(3, width, bias=False) if config.doubt else None
        if self.doubt is not None:
            nn.init.zeros_(self.doubt.weight)

    def write(self, state: dict[str, Any] | None, frames: Frames, embed: Embed) -> dict[str, Any]:
        seen = 0 if state is None else state["seen"]
        source = (seen + torch.arange(len(frames))).expand(len(frames.latents), -1)
        bank = attrs.evolve(frames, actions=None)
        if state is not None:
            bank, source = Frames.cat([state["bank"], bank]), torch.cat([state["source"], source], 1)
        if len(bank) > self.config.bank:
            keep = self._most_distinct(bank)
            bank, source = bank.take(keep), source.gather(1, keep)
        return {"bank": bank, "source": source, "seen": seen + len(frames)}

    def _most_distinct(self, bank: Frames) -> Tensor:
        """Farthest-point sampling in pose from the newest frame; a generated frame must be farther to stay."""
        points, batch = _pose_points(bank.cameras), torch.arange(len(bank.latents))
        worth = torch.where(bank.observed | (not self.config.prefer_observed), 1.0, 0.1)
        nearest = torch.full_like(points[..., 0], torch.inf)
        picks = [torch.full_like(batch, len(bank) - 1)]
        while len(picks) < self.config.bank:
            nearest = nearest.minimum((points - points[batch, picks[-1], None]).norm(dim=-1) + 1e-6)
            nearest[batch, picks[-1]] = -1
            picks.append((nearest * worth).argmax(1))
        return torch.stack(picks, 1).sort().values

    def _choose(self, bank: Frames, cameras: Cameras, target: Cameras) -> tuple[Tensor, Tensor]:
        """For each target, the bank's best views [B, L, S], and how far each is from it [B, L, S].

        Greedy cover of a few points in the target's view: nearer views count for more, and so do the points
        that few chosen views see.
        """
        points = target.positions[:, :, None] + 4 * unproject(target, cell_centres(3, 6))
        sees = project(cameras, points.flatten(1, 2)[:, None].float())[1]
        sees = rearrange(sees.float(), "b t (l p) -> b l t p", l=len(target))
        distance = torch.cdist(target.positions, cameras.positions).float() / _STEP
        distance += 0.25 * torch.cdist(target.rotations[..., 2], cameras.rotations[..., 2]).float()
        if self.config.prefer_observed:
            distance += 2.0 * ~bank.observed[:, None]
        merit, need, picks = (-distance).exp(), torch.ones_like(sees[:, :, 0]), []
        for _ in range(min(self.config.views, len(bank))):
            picks.append((merit * ((sees @ need[..., None])[..., 0] + 1e-3)).argmax(-1, keepdim=True))
            merit = merit.scatter(-1, picks[-1], -1.0)
            need = need * (1 - 0.6 * sees.take_along_dim(picks[-1][..., None], 2)[:, :, 0])
        index = torch.cat(picks, -1)
        return index, distance.gather(-1, index)

    def _sweep(self, latents: Tensor, views: Cameras, target: Cameras) -> tuple[Tensor, Tensor]:
        """What each of S views shows along each target ray, at D depths: [N, S, C, D, H, W]; and if it does."""
        _, height, width = self.latent_shape
        device, sources = self.depth_prior.device, views.relative_to(target)
        rays = unproject(target.relative_to(target), cell_centres(height, width))[:, 0].to(device, torch.float32)
        # In a view's grid coordinates, the point at inverse depth ρ along a ray r is K Rᵀ (r - ρ t).
        lens = torch.zeros(*sources.times.shape, 3, 3, dtype=torch.float64)
        lens[..., 0, 0], lens[..., 1, 1] = (2 * sources.intrinsics[..., :2]).unbind(-1)
        lens[..., 2] = F.pad(2 * sources.intrinsics[..., 2:] - 1, (0, 1), value=1.0)
        matrix = (lens @ sources.rotations.mT).to(rays)
        inverse = (torch.arange(self.config.depths, device=device) + 0.5) / self.config.depths / self.config.near
        if self.config.depths == 1:
            inverse = 0 * inverse
        offset = matrix @ sources.positions.to(rays)[..., None]
        x, y, z = ((matrix @ rays.mT[:, None])[:, :, :, None] - (offset * inverse)[..., None]).unbind(2)
        z = z.clamp_min(1e-4)
        x, y = x / z, y / z
        inside = ((1.05 - torch.maximum(x.abs(), y.abs())) * 10).clamp(0, 1)
        latents, grid = latents.flatten(0, 1).to(rays), torch.stack([x, y], -1).flatten(0, 1)
        found = F.grid_sample(latents, grid, padding_mode="border", align_corners=False)
        shape = (len(rays), len(views), -1, self.config.depths, height, width)
        return found.view(shape), inside.view(shape)

    def _blend(self, found: Tensor, inside: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The views' mean [N, C, H, W] over a soft choice of depth, and three measures of doubt [N, 3, H, W].

        A depth costs more where the views disagree, or where fewer than two of them see the point.
        """
        by_view, by_match = self.sharpness.float().exp()
        distance = distance.to(found)[..., None, None, None, None]
        with torch.no_grad():
            weight = inside * (-distance).exp() + 1e-6
            total = weight.sum(1)
            mean = (weight * found).sum(1) / total
            spread = (weight * (found - mean[:, None]).square().mean(2, keepdim=True)).sum(1) / total
            support = inside.sum(1).clamp(0, 2)
            cost = (spread + 0.02 + 0.1 * (2 - support))[:, 0]
            cost = F.avg_pool2d(cost, 3, 1, 1, count_include_pad=False).log()
            cost = cost + F.avg_pool2d(cost, 7, 1, 3, count_include_pad=False)
        belief = (self.depth_prior - by_match * cost).softmax(1)[:, None]
        weight = (inside + 1e-4) * (-2 * by_view * distance).softmax(1) + 1e-12
        guess = (belief * (weight * found).sum(1) / weight.sum(1)).sum(2)
        return guess, (belief * torch.cat([spread.sqrt(), 2 - support, (-total).exp()], 1)).sum(2)

    def read(self, state: dict[str, Any], target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        bank: Frames = state["bank"]
        slots, rows, columns = self.grid(embed)
        count = min(len(target), slots)
        times = (2 * torch.arange(count) + 1) * len(target) // (2 * count)
        target, origin = target.take(times), target.take([0])
        index, distance = self._choose(bank, bank.cameras.relative_to(origin), target.relative_to(origin))

        views = bank.take(index.flatten(1))
        with torch.autocast("cuda" if self.depth_prior.is_cuda else "cpu", enabled=False):  # rays need float32
            found, inside = self._sweep(views.latents, _regrouped(views.cameras, count), _regrouped(target, count))
        guess, doubt = self._blend(found, inside, distance.flatten(0, 1))

        values = embed.patches(guess.unflatten(0, (-1, count)))
        if self.doubt is not None:
            doubt = F.adaptive_avg_pool2d(doubt, (rows, columns)).movedim(1, -1).unflatten(0, (-1, count))
            values = values + self.doubt(doubt.to(self.doubt.weight))
        tokens = Tokens.from_grid(values, 0, target, state["source"].gather(1, index[..., 0]))
        # Each guess takes the position of the target that it is a guess at.
        positions = tokens.positions.clone()
        positions[..., 0] = slots + times.repeat_interleave(rows * columns)
        return attrs.evolve(tokens, positions=positions)
