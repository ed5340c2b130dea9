"""GIM-World's memory (arXiv 2606.02436): prune the history, then encode it into a fixed set of tokens."""

import math
from collections.abc import Sequence
from typing import Literal

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..attention import Backend, attend, rotary, rotate
from ..config import between
from ..errors import MemopsError
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..layers import CameraLinear, DistanceEmbedding, GeneratedEmbedding, default_heads, mlp, without_autocast
from ..pruning import KernelName, Rule, prune
from ..values import Cameras, Frames, Tokens, grid_positions

_TOKENS_A_CALL = 2**15
"""The feed-forward layer widens each token fourfold, so it takes a long history in parts."""


@attrs.frozen
class GimConfig:
    keep: int = between(200, 1)
    """How many frames pruning keeps: the paper's K."""
    pruning: Rule = "mi"
    """By mutual information (`mi`), evenly in time (`uniform`), or by farthest points (`fps`)."""
    kernel: KernelName = "chord"
    """How pruning compares directions: `chord`, or the release's `up-angle`."""
    max_candidates: int | None = between(None, 2)
    """Thin a longer history evenly to this many frames before pruning."""
    layers: int = between(2, 1, 64)
    """The encoder's blocks."""
    heads: int | None = between(None, 1)
    """Attention heads. By default Wan's, of 128 channels each, or else two."""
    stride: int = between(2, 1, 16)
    """Attention merges cells of this many tokens a side. 1 is full attention."""
    compact_ffn: bool = False
    """Run the feed-forward layer on the merged cells too."""
    origin: Literal["newest", "first"] = "newest"
    """The frame that cameras are relative to: `newest` or `first`."""
    seed_cameras: bool = False
    """Each frame of the memory keeps its seed frame's camera. This turns `seed_queries` on."""
    attention: Backend = "auto"
    """The kernel. `auto` is xformers where it works, and otherwise SDPA."""
    float32: bool = False
    """Under autocast, only the attention kernel runs in half precision, as in the authors' release."""
    seed_queries: bool = True
    """Add evenly spaced history frames to the queries, as the authors' release does and their paper does not."""
    query_scale: float = between(0.02, 0)
    """The queries' standard deviation at the start of training."""
    camera_scale: float = between(1.0, 0)
    """The camera embedding starts this many times as large as a usual linear layer."""
    ray_frequencies: tuple[float, ...] = between((), 0)
    """The camera embedding also sees sines and cosines of each ray at these frequencies."""
    distance_scales: tuple[float, ...] = between((), 1e-3)
    """Also embed each frame's distance from the origin, at these scales in metres."""
    embed_generated: bool = False
    """Add a learned vector to the tokens of generated frames."""


class Block(nn.Module):
    """Eq. 7-10: attention among s×s cells of tokens, then a feed-forward layer on every token."""

    def __init__(self, width: int, heads: int, config: GimConfig) -> None:
        super().__init__()
        self.heads, self.config = heads, config
        cell = config.stride**2 * width
        self.norm_sa, self.norm_ffn = nn.LayerNorm(width), nn.LayerNorm(width)
        self.compact_proj = nn.Linear(cell, width) if config.stride > 1 else nn.Identity()
        self.expand_proj = nn.Linear(width, cell) if config.stride > 1 else nn.Identity()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.ffn = mlp(width, 4 * width, width)

    def forward(self, z: Tensor, table: Tensor, frames: int, half: torch.dtype | None = None) -> Tensor:
        """The first `frames` frames of z [B, T, h, w, d], updated from all of them. Attention alone runs in `half`."""
        s, (rows, columns) = self.config.stride, z.shape[2:4]
        u = self.norm_sa(z)
        if rows % s or columns % s:
            u = F.pad(u, (0, 0, 0, -columns % s, 0, -rows % s))
        cells = self.compact_proj(rearrange(u, "b t (h p) (w q) d -> b t h w (p q d)", p=s, q=s))

        asking = cells[:, :frames]
        q, k, v = (
            rearrange(x, "b t h w (n c) -> b (t h w) n c", n=self.heads)
            for x in (self.norm_q(self.q_proj(asking)), self.norm_k(self.k_proj(cells)), self.v_proj(cells))
        )
        q, k = rotate(q, table[: q.shape[1]]), rotate(k, table)
        mixed = attend(q, k, v.to(half or v.dtype), self.config.attention).type_as(v)
        update = self.o_proj(mixed.reshape(asking.shape))
        if self.config.compact_ffn:
            update = update + self.ffn(self.norm_ffn(asking + update))

        update = rearrange(self.expand_proj(update), "b t h w (p q d) -> b t (h p) (w q) d", p=s, q=s)
        z = z[:, :frames] + update[:, :, :rows, :columns]
        return z if self.config.compact_ffn else self._feed_forward(z)

    def _feed_forward(self, z: Tensor) -> Tensor:
        """Eq. 10, on a few frames of z [B, T, h, w, d] at a time."""
        batch, _, rows, columns, _ = z.shape
        frames_a_call = max(_TOKENS_A_CALL // (batch * rows * columns), 1)
        if z.shape[1] <= frames_a_call:
            return z + self.ffn(self.norm_ffn(z))
        return torch.cat([part + self.ffn(self.norm_ffn(part)) for part in z.split(frames_a_call, 1)], 1)


class Gim(MemoryOperator):
    """GIM-World: learned queries read a pruned history, and a geometry loss shapes what they hold."""

    Config = GimConfig
    objectives = ("geometry",)

    def __init__(self, config: GimConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.heads = config.heads or default_heads(width)
        if width % (2 * self.heads):
            raise MemopsError(f"gim: a width of {width} does not split into {self.heads} heads of even width")
        self.memory_queries = nn.Parameter(config.query_scale * torch.randn(budget, width))
        self.camera_embed = CameraLinear(width, frequencies=config.ray_frequencies)
        with torch.no_grad():
            self.camera_embed.weight.mul_(config.camera_scale)
        self.distance_embed = DistanceEmbedding(width, config.distance_scales) if config.distance_scales else None
        self.generated_embed = GeneratedEmbedding(width) if config.embed_generated else None
        self.blocks = nn.ModuleList(Block(width, self.heads, config) for _ in range(config.layers))

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def _pruned(self, cameras: Cameras) -> Tensor:
        """Eq. 15-18: the indices [B, K] of the frames to encode."""
        config = self.config
        return prune(cameras, config.keep, config.pruning, kernel=config.kernel, max_candidates=config.max_candidates)

    def sources(self, state: Frames, target: Cameras, tokens: Tokens) -> Tensor:
        """Every token draws on all the frames that pruning kept."""
        return self._pruned(state.cameras)

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        device = "cuda" if self.memory_queries.is_cuda else "cpu"
        if not (self.config.float32 and torch.is_autocast_enabled(device)):
            return self._encode(state, embed, half=None)
        half = torch.get_autocast_dtype(device)
        with without_autocast(self.memory_queries):
            return self._encode(state, embed, half)

    def _encode(self, state: Frames, embed: Embed, half: torch.dtype | None) -> Tokens:
        config = self.config
        index = self._pruned(state.cameras)
        kept = state.take(index)
        origin = state.cameras.take([0 if config.origin == "first" else -1])
        patches = embed.patches(kept.latents)
        slots, rows, columns = self.grid(embed)

        # Eq. 5-6. Only the history has cameras.
        history = patches + self.camera_embed(embed.cameras(kept.cameras, origin))
        if self.distance_embed is not None:
            history = history + self.distance_embed(kept.cameras, origin)
        if self.generated_embed is not None:
            history = history + self.generated_embed(kept.observed)
        queries = self.memory_queries[: slots * rows * columns].view(slots, rows, columns, -1)
        queries = queries.expand(len(patches), -1, -1, -1, -1)
        seeds = torch.arange(slots, device="cpu") * (len(kept) - 1) // max(slots - 1, 1)
        seeded = config.seed_queries or config.seed_cameras
        if seeded:
            queries = queries + patches[:, seeds]
        z = torch.cat([queries, history], 1)

        # Queries and history each count time from 0.
        cells = (math.ceil(rows / config.stride), math.ceil(columns / config.stride))
        positions = torch.cat([grid_positions(slots, *cells), grid_positions(len(kept), *cells)])
        table = rotary(positions, self.width // self.heads).to(z.device)
        for block in self.blocks[:-1]:
            z = block(z, table, frames=z.shape[1], half=half)
        z = self.blocks[-1](z, table, frames=slots, half=half)  # nothing reads the history's rows after this

        cameras = kept.cameras.take(seeds) if config.seed_cameras else None
        source = index[:, seeds] if seeded else None
        return Tokens.from_grid(z, start=0, cameras=cameras, source=source)
