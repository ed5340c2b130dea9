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
from ..nn.layers import like
from ..values import Cameras, Frames, Tokens

# Keeping and choosing views.
_STEP = 2.0
"""In the bank, moving this many metres counts as much as turning by 60°. It is a view's unit of distance too."""
_GENERATED_WORTH = 0.1
"""A generated frame must be ten times as far from the others to stay in the bank."""
_GENERATED_DISTANCE = 2.0
"""How much farther from a target a generated frame counts."""
_TURN_DISTANCE = 0.25
"""What a turn of 60° adds to a view's distance from a target."""
_PROBES, _PROBE_DEPTH = (3, 6), 4.0
"""Views are chosen to cover a grid of points this many metres in front of the target."""
_NEED_MET = 0.6
"""The share of a point's need that each chosen view of it meets."""

# Matching and blending them.
_EDGE, _EDGE_FADE = 1.05, 0.1
"""A view's picture spans ±1. Its weight fades to nothing over this much, up to that edge."""
_ENOUGH_VIEWS = 2
_MISSING_VIEW_COST = 0.1
"""What a depth costs for each view short of enough."""
_LEAST_COST = 0.02
"""Views that disagree by less than this are as good as equal."""
_FINE_WINDOW, _COARSE_WINDOW = 3, 7
_INITIAL_LOG_SHARPNESS = 0.7
_DOUBTS = 3


@attrs.frozen
class SweepConfig:
    bank: int = between(256, 2)
    """The most keyframes that it holds."""
    views: int = between(6, 1, 64)
    """How many of them a guess is made from."""
    depths: int = between(8, 1, 128)
    """How many depths are tried on each ray."""
    near: float = between(1.0, 1e-3)
    """The nearest of those, in metres."""
    prefer_observed: bool = True
    """Count generated frames as farther away."""
    doubt: bool = True
    """Tell the backbone how sure each token is."""


def _regrouped(cameras: Cameras, parts: int) -> Cameras:
    """[B, parts · S] cameras as [B · parts, S]."""
    fields = attrs.astuple(cameras, recurse=False)
    return Cameras(*(rearrange(field, "b (n s) ... -> (b n) s ...", n=parts) for field in fields))


def _grid_matrices(cameras: Cameras) -> Tensor:
    """K Rᵀ [B, T, 3, 3], which takes a direction to the coordinates of `grid_sample`, up to scale."""
    focal, centre = cameras.intrinsics.chunk(2, -1)
    lens = torch.diag_embed(F.pad(2 * focal, (0, 1), value=1.0))
    lens[..., :2, 2] = 2 * centre - 1
    return lens @ cameras.rotations.mT


def _smoothed(maps: Tensor, window: int) -> Tensor:
    return F.avg_pool2d(maps, window, stride=1, padding=window // 2, count_include_pad=False)


class Sweep(MemoryOperator):
    """Plane-sweep stereo over a bounded bank of keyframes: the memory is its guess at the target frames.

    The bank is kept by farthest-point sampling in pose. For each target, views that cover it are warped onto several
    planes, and blended where they agree. The guess goes through the backbone's patch embedding. It is our own; the
    nearest prior art is `mosaic`, which must be given depth.
    """

    Config = SweepConfig

    def __init__(self, config: SweepConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.depth_prior = nn.Parameter(torch.zeros(config.depths, 1, 1))
        self.sharpness = nn.Parameter(torch.full((2,), _INITIAL_LOG_SHARPNESS))
        self.doubt = nn.Linear(_DOUBTS, width, bias=False) if config.doubt else None
        if self.doubt is not None:
            nn.init.zeros_(self.doubt.weight)

    def write(self, state: dict[str, Any] | None, frames: Frames, embed: Embed) -> dict[str, Any]:
        seen = 0 if state is None else state["seen"]
        source = torch.arange(seen, seen + len(frames), device="cpu").expand(len(frames.latents), -1)
        bank = Frames(frames.latents, frames.cameras, observed=frames.observed.cpu())
        if state is not None:
            bank = Frames.cat([state["bank"], bank])
            source = torch.cat([state["source"], source], 1)
        if len(bank) > self.config.bank:
            keep = self._most_distinct(bank)
            bank, source = bank.take(keep), source.gather(1, keep)
        return {"bank": bank, "source": source, "seen": seen + len(frames)}

    def _most_distinct(self, bank: Frames) -> Tensor:
        """Ascending indices [B, bank], by farthest-point sampling in pose from the newest frame."""
        points = torch.cat([bank.cameras.positions / _STEP, bank.cameras.rotations[..., 2]], -1)
        batch = torch.arange(len(points), device="cpu")
        trusted = bank.observed | (not self.config.prefer_observed)
        worth = torch.where(trusted, 1.0, _GENERATED_WORTH)
        nearest = torch.full_like(points[..., 0], torch.inf)
        picks = [torch.full_like(batch, len(bank) - 1)]
        while len(picks) < self.config.bank:
            distance = (points - points[batch, picks[-1], None]).norm(dim=-1)
            nearest = nearest.minimum(distance + 1e-6)  # never 0, so that worth still ranks equal poses
            nearest[batch, picks[-1]] = -1
            picks.append((nearest * worth).argmax(1))
        return torch.stack(picks, 1).sort().values

    def _choose(self, bank: Frames, target: Cameras, origin: Cameras) -> tuple[Tensor, Tensor]:
        """For each target, the bank's best views [B, L, S], and how far each is from it [B, L, S].

        Greedy cover of a few points in the target's view: nearer views count for more, and so do the points
        that few chosen views see.
        """
        cameras, target = bank.cameras.relative_to(origin), target.relative_to(origin)
        probes = target.positions[:, :, None] + _PROBE_DEPTH * unproject(target, cell_centres(*_PROBES))
        _, sees = project(cameras, probes.flatten(1, 2)[:, None].float())
        sees = rearrange(sees.float(), "b t (l p) -> b l t p", l=len(target))

        moved = torch.cdist(target.positions, cameras.positions).float()
        turned = torch.cdist(target.rotations[..., 2], cameras.rotations[..., 2]).float()
        distance = moved / _STEP + _TURN_DISTANCE * turned
        if self.config.prefer_observed:
            distance += _GENERATED_DISTANCE * ~bank.observed[:, None]

        merit = (-distance).exp()
        need = torch.ones_like(sees[:, :, 0])
        picks = []
        for _ in range(min(self.config.views, len(bank))):
            cover = (sees @ need[..., None])[..., 0] + 1e-3  # never 0, so that merit still ranks blind views
            pick = (merit * cover).argmax(-1, keepdim=True)
            picks.append(pick)
            merit = merit.scatter(-1, pick, -1.0)
            seen = sees.take_along_dim(pick[..., None], 2)[:, :, 0]
            need = need * (1 - _NEED_MET * seen)
        index = torch.cat(picks, -1)
        return index, distance.gather(-1, index)

    def _inverse_depths(self) -> Tensor:
        """[D], evenly spaced between infinity and `near`. A single plane lies at infinity."""
        count, device = self.config.depths, self.depth_prior.device
        if count == 1:
            return torch.zeros(1, device=device, dtype=torch.float32)
        return (torch.arange(count, device=device, dtype=torch.float32) + 0.5) / count / self.config.near

    def _sweep(self, latents: Tensor, views: Cameras, target: Cameras) -> tuple[Tensor, Tensor]:
        """What each of S views shows along each target ray, at D depths: [N, S, C, D, H, W]; and if it does."""
        _, height, width = self.latent_shape
        inverse = self._inverse_depths()
        views, target = views.relative_to(target), target.relative_to(target)
        rays = like(unproject(target, cell_centres(height, width)), inverse)  # [N, 1, P, 3]

        # In a view's grid coordinates, the point at inverse depth ρ along a ray r is K Rᵀ (r - ρ t).
        matrix = like(_grid_matrices(views), inverse)
        at_infinity = matrix @ rays.mT  # [N, S, 3, P]
        parallax = matrix @ like(views.positions, inverse)[..., None] * inverse  # [N, S, 3, D]
        x, y, z = (at_infinity[:, :, :, None] - parallax[..., None]).unbind(2)
        z = z.clamp_min(1e-4)  # a point behind a view lands far outside it
        x, y = x / z, y / z
        inside = ((_EDGE - torch.maximum(x.abs(), y.abs())) * (1 / _EDGE_FADE)).clamp(0, 1)

        grid = torch.stack([x, y], -1).flatten(0, 1)
        found = F.grid_sample(like(latents.flatten(0, 1), grid), grid, padding_mode="border", align_corners=False)
        shape = (len(rays), len(views), -1, self.config.depths, height, width)
        return found.view(shape), inside.view(shape)

    def _blend(self, found: Tensor, inside: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The views' mean [N, C, H, W] over a soft choice of depth, and three measures of doubt [N, 3, H, W].

        A depth costs more where the views disagree, or where too few of them see the point.
        """
        view_sharpness, match_sharpness = self.sharpness.float().exp()
        distance = like(distance, found)[..., None, None, None, None]
        with torch.no_grad():
            weight = inside * (-distance).exp() + 1e-6
            total = weight.sum(1)
            mean = (weight * found).sum(1) / total
            disagreement = (found - mean[:, None]).square().mean(2, keepdim=True)
            spread = (weight * disagreement).sum(1) / total
            missing = _ENOUGH_VIEWS - inside.sum(1).clamp(0, _ENOUGH_VIEWS)
            cost = (spread + _LEAST_COST + _MISSING_VIEW_COST * missing)[:, 0]
            cost = _smoothed(cost, _FINE_WINDOW).log()
            cost = cost + _smoothed(cost, _COARSE_WINDOW)
        belief = (self.depth_prior - match_sharpness * cost).softmax(1)[:, None]

        # The small terms leave the views' border colours where none of them sees the point.
        closeness = (-2 * view_sharpness * distance).softmax(1)
        weight = (inside + 1e-4) * closeness + 1e-12
        guess = (belief * (weight * found).sum(1) / weight.sum(1)).sum(2)
        doubts = torch.cat([spread.sqrt(), missing, (-total).exp()], 1)
        return guess, (belief * doubts).sum(2)

    def read(self, state: dict[str, Any], target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots, rows, columns = self.grid(embed)
        count = min(len(target), slots)
        times = (2 * torch.arange(count, device="cpu") + 1) * len(target) // (2 * count)
        shown = target.take(times)
        index, distance = self._choose(state["bank"], shown, origin=target.take([0]))

        views = state["bank"].take(index.flatten(1))
        with torch.autocast("cuda" if self.depth_prior.is_cuda else "cpu", enabled=False):  # rays need float32
            found, inside = self._sweep(views.latents, _regrouped(views.cameras, count), _regrouped(shown, count))
        guess, doubt = self._blend(found, inside, distance.flatten(0, 1))

        values = embed.patches(guess.unflatten(0, (-1, count)))
        if self.doubt is not None:
            doubt = rearrange(F.adaptive_avg_pool2d(doubt, (rows, columns)), "(b l) c h w -> b l h w c", l=count)
            values = values + self.doubt(doubt.to(self.doubt.weight))
        tokens = Tokens.from_grid(values, 0, shown, state["source"].gather(1, index[..., 0]))
        # Each guess takes the position of the target that it is a guess at.
        positions = tokens.positions.clone()
        positions[..., 0] = slots + times.repeat_interleave(rows * columns)
        return attrs.evolve(tokens, positions=positions)

    def sources(self, state: dict[str, Any], target: Cameras, tokens: Tokens) -> Tensor:
        """Every view of every guess."""
        assert tokens.cameras is not None
        starts_a_guess = (tokens.positions[0, :, 1:] == 0).all(-1)
        shown = tokens.cameras.take(starts_a_guess.nonzero()[:, 0])
        index, _ = self._choose(state["bank"], shown, origin=target.take([0]))
        return state["source"].gather(1, index.flatten(1))
