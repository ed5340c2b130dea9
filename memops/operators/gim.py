"""GIM-World's memory (arXiv 2606.02436): prune the history, then encode it into a fixed set of tokens."""

import math
from collections.abc import Sequence
from typing import Literal

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..config import between
from ..errors import MemopsError
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..nn.attention import Backend, RMSNorm, attend, rotary, rotate
from ..nn.layers import (
    CameraLinear,
    DistanceEmbedding,
    GeneratedEmbedding,
    Recomputable,
    default_heads,
    mlp,
    without_autocast,
)
from ..nn.transfer import upload
from ..pruning import Rule, prune
from ..pruning.kernel import POSE_ERROR, KernelName
from ..values import Cameras, Frames, Tokens, grid_positions, take

_TOKENS_A_CALL = 2**14
"""All but attention takes a long history in parts of this size. The feed-forward layer widens tokens fourfold."""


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
    pose_error: float = between(POSE_ERROR, 0, 1)
    """To `chord`'s bandwidths, poses this close are one: in radians, or as a share of the path's radius."""
    bank: int | None = between(None, 2)
    """The most frames that the state holds, pruned by `mi` as it is written. By default all, as in the paper."""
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
    embed_generated: bool = True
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
        self.norm_q, self.norm_k = RMSNorm(width, eps=1e-6), RMSNorm(width, eps=1e-6)
        self.ffn = mlp(width, 4 * width, width)
        self.one_part = Recomputable()

    def forward(self, z: Tensor, table: Tensor, frames: int, half: torch.dtype | None = None) -> Tensor:
        """Update the first `frames` frames of z [B, T, h, w, d] from all of them. Attention alone runs in `half`."""
        batch, _, rows, columns, _ = z.shape
        part = max(_TOKENS_A_CALL // (batch * rows * columns), 1)
        cells = _joined([self.one_part(self._compact, tokens) for tokens in z.split(part, 1)])
        update = self.one_part(self._attend, cells, table, frames, half)
        pairs = zip(z[:, :frames].split(part, 1), update.split(part, 1))
        return _joined([self.one_part(self._expand, *pair) for pair in pairs])

    def _compact(self, z: Tensor) -> Tensor:
        """Merge each s×s cell of tokens into one."""
        s, (rows, columns) = self.config.stride, z.shape[2:4]
        u = self.norm_sa(z)
        if rows % s or columns % s:
            u = F.pad(u, (0, 0, 0, -columns % s, 0, -rows % s))
        return self.compact_proj(rearrange(u, "b t (h p) (w q) d -> b t h w (p q d)", p=s, q=s))

    def _attend(self, cells: Tensor, table: Tensor, frames: int, half: torch.dtype | None) -> Tensor:
        """Compute the update of the cells of the first `frames` frames."""
        asking = cells[:, :frames]
        q, k, v = (
            rearrange(x, "b t h w (n c) -> b (t h w) n c", n=self.heads)
            for x in (self.norm_q(self.q_proj(asking)), self.norm_k(self.k_proj(cells)), self.v_proj(cells))
        )
        q, k = rotate(q, table[: q.shape[1]]), rotate(k, table)
        mixed = attend(q, k, v.to(half or v.dtype), self.config.attention).type_as(v)
        update = self.o_proj(mixed.reshape(asking.shape))
        return update + self.ffn(self.norm_ffn(asking + update)) if self.config.compact_ffn else update

    def _expand(self, z: Tensor, update: Tensor) -> Tensor:
        """Spread each cell's update over its tokens, and apply the feed-forward layer."""
        s, (rows, columns) = self.config.stride, z.shape[2:4]
        update = rearrange(self.expand_proj(update), "b t h w (p q d) -> b t (h p) (w q) d", p=s, q=s)
        z = z + update[:, :, :rows, :columns]
        return z if self.config.compact_ffn else z + self.ffn(self.norm_ffn(z))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


class Gim(MemoryOperator):
    """GIM-World: learned queries read a pruned history, and a geometry loss shapes what they hold.

    Source: GIM-World (arXiv 2606.02436). From its release, and not its paper, come the median bandwidths, the jitter,
    the two anchor frames and `seed_queries`. Departures:

    - Pruning compares forward directions by their chord, because the angle gives no positive definite kernel. The
      release compares up axes, which ignores a level turn (`kernel=up-angle`).
    - The bandwidths leave out pairs of poses within `pose_error`, so that jitter on one spot cannot crowd out a walk.
    - Cameras are relative to the newest frame, which a small model learns from far better. The release uses the first.
    - Long histories are not thinned before pruning, unless `max_candidates` is set.
    - Generated frames get a learned vector (`embed_generated`). It starts at zero, and so acts only if training shows
      such frames.
    - The geometry head's last layer does not start at zero, where a cosine has no useful gradient.

    Loading one of the authors' checkpoints sets what its weights depend on: the up-axis kernel, thinning,
    `origin=first`, `backbone.pose_axes`, `backbone.memory_cameras` and `sampler.integer_timesteps`.
    """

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
        return [block.get_submodule("one_part") for block in self.blocks]

    def _prune(self, history: Frames, count: int, rule: Rule) -> Tensor:
        """Eq. 15-18: choose the places [B, count] of the frames to keep."""
        config, cameras = self.config, history.cameras
        if config.bank is not None:  # a bank's order no longer says how far apart its frames are
            cameras = Cameras(cameras.c2w, cameras.intrinsics, history.indices())
        return prune(
            cameras,
            count,
            rule,
            kernel=config.kernel,
            max_candidates=config.max_candidates,
            pose_error=config.pose_error,
        )

    def _kept(self, state: Frames) -> Tensor:
        return self._prune(state, self.config.keep, self.config.pruning)

    def write(self, state: Frames | None, frames: Frames, embed: Embed) -> Frames:
        history, bank = super().write(state, frames, embed), self.config.bank
        if bank is None or len(history) <= bank:
            return history
        # Applied again and again, the other rules leave one ever wider gap.
        return history.take(self._prune(history, bank, "mi"))

    def sources(self, state: Frames, target: Cameras, tokens: Tokens) -> Tensor:
        """Name all the frames that pruning kept, since every token draws on them."""
        return state.indices().gather(1, self._kept(state))

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        device = "cuda" if self.memory_queries.is_cuda else "cpu"
        if not (self.config.float32 and torch.is_autocast_enabled(device)):
            return self._encode(state, embed, half=None)
        half = torch.get_autocast_dtype(device)
        with without_autocast(self.memory_queries):
            return self._encode(state, embed, half)

    def _inputs(self, kept: Frames, origin: Cameras, seeds: Tensor | None, embed: Embed) -> Tensor:
        """Eq. 5-6: join the queries and the history's tokens as [B, M + K, h, w, d]. Only the history has cameras."""
        slots, rows, columns = self.grid(embed)
        patches = embed.patches(kept.latents)
        history = patches + self.camera_embed(embed.cameras(kept.cameras, origin))
        if self.distance_embed is not None:
            history = history + self.distance_embed(kept.cameras, origin)
        if self.generated_embed is not None:
            history = history + self.generated_embed(kept.observed)
        queries = self.memory_queries[: slots * rows * columns].view(slots, rows, columns, -1)
        queries = queries.expand(len(patches), -1, -1, -1, -1)
        if seeds is not None:
            queries = queries + take(patches, seeds)
        return torch.cat([queries, history], 1)

    def _encode(self, state: Frames, embed: Embed, half: torch.dtype | None) -> Tokens:
        config = self.config
        kept = state.take(self._kept(state))
        origin = state.cameras.take([0 if config.origin == "first" else -1])
        slots, rows, columns = self.grid(embed)
        seeds = torch.arange(slots, device="cpu") * (len(kept) - 1) // max(slots - 1, 1)
        is_seeded = config.seed_queries or config.seed_cameras
        z = self._inputs(kept, origin, seeds if is_seeded else None, embed)

        # Queries and history each count time from 0.
        cells = (math.ceil(rows / config.stride), math.ceil(columns / config.stride))
        positions = torch.cat([grid_positions(slots, *cells), grid_positions(len(kept), *cells)])
        if z.is_cuda:  # the table is far larger than the positions. Other devices may lack its float64.
            positions = upload(positions, z.device)
        table = rotary(positions, self.width // self.heads).to(z.device)
        for block in self.blocks[:-1]:
            z = block(z, table, frames=z.shape[1], half=half)
        z = self.blocks[-1](z, table, frames=slots, half=half)  # nothing reads the history's rows after this

        cameras = kept.cameras.take(seeds) if config.seed_cameras else None
        source = kept.indices()[:, seeds] if is_seeded else None
        return Tokens.from_grid(z, start=0, cameras=cameras, source=source)
