"""FramePack (arXiv 2504.12626): the older a frame, the larger its patches."""

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from ..config import between
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..values import Cameras, Frames, Tokens


@attrs.frozen
class FramePackConfig:
    levels: int = between(2, 1, 3)


def schedule(budget: int, rows: int, columns: int, levels: int, count: int) -> list[int]:
    """How many groups each level gets of `count` frames. A group of level l is 2^l frames at 1 / 2^l scale.

    The coarse levels share a fifth of the budget, and at least two frames' tokens, but never more than half.
    With 20 frames and two levels, that is 16 + 16 + 128 latents for 16 + 2 + 2 frames of tokens.
    """
    costs = [-(-rows // 2**level) * -(-columns // 2**level) for level in range(levels + 1)]
    slots = budget // costs[0]
    full = max(1, slots - max(round(slots / 5), min(2, slots // 2)))
    if count <= slots:
        return [count] + [0] * levels
    groups, spare = [full], budget - full * costs[0]
    for level in range(1, levels + 1):
        groups.append(spare // (levels + 1 - level) // costs[level])
        spare -= groups[-1] * costs[level]
    return groups


class FramePack(MemoryOperator):
    """FramePack: the newest frames in full, older ones in ever coarser patches, the oldest dropped."""

    Config = FramePackConfig

    def __init__(self, config: FramePackConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        # Each is a Conv3d whose stride is its kernel. It is lazy because the backbone's patch sets that size.
        self.levels = nn.ModuleList(nn.LazyLinear(width) for _ in range(config.levels))

    @torch.no_grad()
    def setup(self, embed: Embed) -> None:
        """Start each level as average pooling followed by the backbone's patch embedding."""
        channels, height, width = self.latent_shape
        _, rows, columns = self.grid(embed)
        p, q = height // rows, width // columns
        # The embedding is affine, so its response to zero and to each unit patch gives its weights.
        probes = torch.zeros(1, 1 + channels * p * q, *self.latent_shape)
        probes[0, 1:, :, :p, :q] = torch.eye(channels * p * q).view(-1, channels, p, q)
        response = embed.patches(probes)[0, :, 0, 0]
        for level, linear in enumerate(self.levels, 1):
            k = 2**level
            pattern = "(c p q) d -> d (c t p i q j)"
            weight = repeat(response[1:] - response[0], pattern, p=p, q=q, t=k, i=k, j=k) / k**3
            linear.load_state_dict({"weight": weight, "bias": response[0]})

    def pack(self, latents: Tensor, level: int, rows: int, columns: int) -> Tensor:
        """[B, T, C, H, W] as tokens [B, T / k, ⌈rows / k⌉, ⌈columns / k⌉, d], for k = 2^level."""
        k, linear = 2**level, self.levels[level - 1]
        p, q = k * latents.shape[3] // rows, k * latents.shape[4] // columns
        padded = F.pad(latents, (0, -latents.shape[4] % q, 0, -latents.shape[3] % p, 0, 0), mode="replicate")
        cells = rearrange(padded, "b (n t) c (h p) (w q) -> b n h w (c t p q)", t=k, p=p, q=q)
        return linear(cells.to(linear.get_parameter("weight")))

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        if any(map(nn.parameter.is_lazy, self.parameters())):
            self.setup(embed)
        slots, rows, columns = self.grid(embed)
        groups = schedule(self.budget, rows, columns, self.config.levels, len(state))
        end = len(state) - groups[0]
        parts = [self.select(state, slice(end, None), embed)]
        for level, most in enumerate(groups[1:], 1):
            k = 2**level
            if (count := min(most, -(-end // k))) <= 0:
                continue
            index = torch.arange(end - count * k, end)
            end -= count * k
            middle = index[k // 2 :: k].clamp_min(0)  # the first frame repeats to fill the oldest group
            values = self.pack(state.take(index.clamp_min(0)).latents, level, rows, columns)
            tokens = Tokens.from_grid(values, 0, state.cameras.take(middle), middle)
            # A token sits at the centre of what it pools, and time keeps its true distance from the targets.
            corner = torch.tensor([end - len(state) + slots, 0, 0])
            parts.insert(0, attrs.evolve(tokens, positions=tokens.positions * k + (k - 1) / 2 + corner))
        return Tokens.cat(parts)
