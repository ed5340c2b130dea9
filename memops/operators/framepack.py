"""FramePack (arXiv 2504.12626): the older a frame, the larger its patches."""

import math
from collections.abc import Callable

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from ..config import between
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..nn.layers import like
from ..values import Cameras, Frames, Tokens


@attrs.frozen
class FramePackConfig:
    levels: int = between(2, 1, 3)
    """How many coarser patch sizes there are."""
    scale_inputs: bool = True
    """Divide a level's inputs by the root of how many it pools, so that its weights start at the usual size.

    Averaging weights are tiny, and an optimiser whose steps have one size for every layer soon overwrites them.
    """


def schedule(budget: int, rows: int, columns: int, levels: int, count: int) -> list[int]:
    """How many groups each level gets of `count` frames. A group of level l is 2^l frames at 1 / 2^l scale.

    The coarse levels share a fifth of the budget, and at least two frames' tokens, but never more than half.
    With 20 frames and two levels, that is 16 + 16 + 128 latents for 16 + 2 + 2 frames of tokens.
    """
    costs = [math.ceil(rows / 2**level) * math.ceil(columns / 2**level) for level in range(levels + 1)]
    slots = budget // costs[0]
    coarse = max(round(slots / 5), min(2, slots // 2))
    full = max(1, slots - coarse)
    if count <= slots:
        return [count] + [0] * levels
    groups, spare = [full], budget - full * costs[0]
    for level in range(1, levels + 1):
        groups.append(spare // (levels + 1 - level) // costs[level])
        spare -= groups[-1] * costs[level]
    return groups


def reach(groups: list[int]) -> int:
    """How many frames the groups of a schedule hold."""
    return sum(count * 2**level for level, count in enumerate(groups))


class Level(nn.LazyLinear):
    """A Conv3d whose stride is its kernel. It is lazy because the backbone's patch sets that size."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        if not nn.parameter.is_lazy(self.weight):
            return super()._apply(fn, recurse)
        # torch lets a weight that does not exist yet take `to`, but not `bfloat16`.
        wanted = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device))
        return super()._apply(lambda weight: weight.to(wanted.device, wanted.dtype), recurse)


class FramePack(MemoryOperator):
    """FramePack: the newest frames in full, older ones in ever coarser patches, the oldest dropped.

    Source: arXiv 2504.12626. Departures: the schedule is derived from the budget, the first frame gets no special
    place, and a token sits at the centre of what it pools, in place of pooled rotary tables.
    """

    Config = FramePackConfig

    def __init__(self, config: FramePackConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.levels = nn.ModuleList(Level(width) for _ in range(config.levels))

    def _gain(self, level: int) -> float:
        """What a level's inputs are multiplied by. Its weights start larger by as much."""
        pooled = 8**level
        return pooled**-0.5 if self.config.scale_inputs else 1.0

    def setup(self, embed: Embed) -> None:
        """Start each level as average pooling followed by the backbone's patch embedding."""
        channels, height, width = self.latent_shape
        _, rows, columns = self.grid(embed)
        p, q = height // rows, width // columns
        # The embedding is affine, so its response to zero and to each unit patch gives its weights.
        probes = torch.zeros(1, 1 + channels * p * q, *self.latent_shape, device="cpu")
        probes[0, 1:, :, :p, :q] = torch.eye(channels * p * q, device="cpu").view(-1, channels, p, q)
        # Detached, and not under no_grad: autocast would go on using the weights that it cast without a gradient.
        response = embed.patches(probes)[0, :, 0, 0].detach()
        for level, linear in enumerate(self.levels, 1):
            k = 2**level
            pattern = "(c p q) d -> d (c t p i q j)"
            weight = repeat(response[1:] - response[0], pattern, p=p, q=q, t=k, i=k, j=k) / k**3
            linear.load_state_dict({"weight": weight / self._gain(level), "bias": response[0]})

    def pack(self, latents: Tensor, level: int, rows: int, columns: int) -> Tensor:
        """[B, T, C, H, W] as tokens [B, T / k, ⌈rows / k⌉, ⌈columns / k⌉, d], for k = 2^level."""
        k, linear = 2**level, self.levels[level - 1]
        p, q = k * latents.shape[3] // rows, k * latents.shape[4] // columns
        padded = F.pad(latents, (0, -latents.shape[4] % q, 0, -latents.shape[3] % p, 0, 0), mode="replicate")
        cells = rearrange(padded, "b (n t) c (h p) (w q) -> b n h w (c t p q)", t=k, p=p, q=q)
        weight = linear.get_parameter("weight")
        # Calling a lazy layer changes its class, which torch.compile cannot follow.
        return F.linear(self._gain(level) * like(cells, weight), weight, linear.get_parameter("bias"))

    def write(self, state: Frames | None, frames: Frames, embed: Embed) -> Frames:
        slots, rows, columns = self.grid(embed)
        overflowing = slots + 1  # any history that does not fit whole has this one's schedule
        groups = schedule(self.budget, rows, columns, self.config.levels, overflowing)
        return self.keep_ends(state, frames, newest=max(reach(groups), overflowing))

    def sources(self, state: Frames, target: Cameras, tokens: Tokens) -> Tensor:
        """Every frame that was pooled, where `tokens.source` names only the middle one of each group."""
        # The newest frame is whole, so its last token is in the grid's far corner.
        rows, columns = (int(place) + 1 for place in tokens.positions[0, -1, 1:])
        groups = schedule(self.budget, rows, columns, self.config.levels, len(state))
        return state.indices()[:, -reach(groups) :]

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        if any(map(nn.parameter.is_lazy, self.parameters())):
            self.setup(embed)
        slots, rows, columns = self.grid(embed)
        groups = schedule(self.budget, rows, columns, self.config.levels, len(state))
        end = len(state) - groups[0]
        parts = [self.select(state, slice(end, None), embed)]
        for level, most in enumerate(groups[1:], 1):
            k = 2**level
            count = min(most, math.ceil(end / k))
            if count <= 0:
                continue
            start = end - count * k
            index = torch.arange(start, end, device="cpu").clamp_min(0)  # the first frame fills the oldest group
            middle = index[k // 2 :: k]
            values = self.pack(state.take(index).latents, level, rows, columns)
            tokens = Tokens.from_grid(values, cameras=state.cameras.take(middle), source=state.indices()[:, middle])
            # A token sits at the centre of what it pools, and time keeps its true distance from the targets.
            corner = tokens.positions.new_tensor([start - len(state) + slots, 0, 0])
            parts.insert(0, attrs.evolve(tokens, positions=corner + k * tokens.positions + (k - 1) / 2))
            end = start
        return Tokens.cat(parts)
