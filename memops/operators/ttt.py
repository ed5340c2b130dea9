"""Test-time training after LaCT (a1600012888/LaCT), adapted to hand a backbone tokens."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..config import between
from ..errors import MemopsError
from ..interfaces import Embed, LatentShape, MemoryOperator
from ..nn.attention import RMSNorm
from ..nn.layers import CameraLinear, GeneratedEmbedding, Recomputable, default_heads
from ..values import Cameras, Frames, Tokens


@attrs.frozen
class TttConfig:
    window: float = between(0.5, 0, 1)
    """The share of the budget that holds the newest frames."""
    chunk: int = between(16, 1, 1024)
    """How many frames one step of the fast weights learns."""
    heads: int | None = between(None, 1)
    """Attention heads. By default Wan's, of 128 channels each, or else two."""
    rate: float = between(0.5, 1e-6)
    """The sum of a chunk's learning rates at the start of training."""
    query_scale: float = between(0.02, 0)
    """The queries' standard deviation at the start of training."""
    camera_scale: float = between(6.0, 0)
    """The camera embedding's first layer starts this many times as large as a usual one."""
    ray_frequencies: tuple[float, ...] = between((), 0)
    """The camera embedding also sees sines and cosines of each ray at these frequencies."""
    embed_generated: bool = True
    """Add a learned vector to the tokens of generated frames."""


def apply(weights: Tensor, x: Tensor) -> Tensor:
    """f(x) = W₁(silu(W₀x) ⊙ W₂x), for `weights` [3, B, heads, d, d] and x [B, heads, N, d]."""
    w0, w1, w2 = weights
    return (F.silu(x @ w0.mT) * (x @ w2.mT)) @ w1.mT


def ascend(weights: Tensor, k: Tensor, v: Tensor, rate: Tensor) -> Tensor:
    """`weights` after one step up the gradient of Σ rate · vᵀf(k), with each row scaled back to its old norm.

    k and v are [B, heads, N, d], and `rate` is [B, heads, N, 1]. The gradient is written out, because a rollout
    runs with autograd off.
    """
    w0, w1, w2 = weights
    before_gate, linear = k @ w0.mT, k @ w2.mT
    sigmoid = before_gate.sigmoid()
    gate = before_gate * sigmoid

    d_output = rate * v
    d_hidden = d_output @ w1
    d_before_gate = d_hidden * linear * (sigmoid + gate * (1 - sigmoid))
    gradient = torch.stack([d_before_gate.mT @ k, d_output.mT @ (gate * linear), (d_hidden * gate).mT @ k])
    return F.normalize(weights + gradient, dim=-1) * weights.norm(dim=-1, keepdim=True)


class Ttt(MemoryOperator):
    """Test-time training: a small network learns, a chunk at a time, the frames that leave a local window.

    Keys come from rays, and learned queries read the network along the targets' rays. It is an adaptation of LaCT
    (a1600012888/LaCT), whose fast weights sit inside every block. The step is plain, without LaCT's optional Muon, and
    one learned rate a token serves all three matrices. Frames that do not yet fill a chunk are learned for each read,
    and then forgotten.
    """

    Config = TttConfig

    def __init__(self, config: TttConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.heads = config.heads or default_heads(width)
        if width % self.heads:
            raise MemopsError(f"ttt: a width of {width} does not split into {self.heads} heads")
        side = width // self.heads
        # Keys have unit length, so W₀ and W₂ need entries of unit size for f to be far from linear.
        scales = torch.tensor([1, 1 / math.sqrt(side), 1]).view(3, 1, 1, 1)
        self.initial_weights = nn.Parameter(scales * torch.randn(3, self.heads, side, side))
        self.queries = nn.Parameter(config.query_scale * torch.randn(budget, width))
        rays = CameraLinear(width, frequencies=config.ray_frequencies)
        self.camera_embed = nn.Sequential(rays, nn.GELU(), nn.Linear(width, width))
        self.generated_embed = GeneratedEmbedding(width) if config.embed_generated else None
        self.norm = nn.LayerNorm(width)
        self.to_q, self.to_k, self.to_v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.to_rate = nn.Linear(width, self.heads)
        self.norm_out = RMSNorm(side, eps=1e-6)
        self.one_step = Recomputable()
        with torch.no_grad():
            rays.weight.mul_(config.camera_scale)
            self.to_q.load_state_dict(self.to_k.state_dict())  # a query starts out as the key of the same ray

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """When steps are recomputed, training holds the fast weights of each, and none of their tokens."""
        return [self.one_step]

    def _window(self, slots: int) -> int:
        return max(1, min(round(self.config.window * slots), slots - 1))

    def _by_head(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t h w (n c) -> b n (t h w) c", n=self.heads).float()

    def _learn(self, weights: Tensor, frames: Frames, origin: Cameras, embed: Embed) -> Tensor:
        """The fast weights after one step towards giving each token of `frames` for its ray."""
        where = self.camera_embed(embed.cameras(frames.cameras, origin))
        tokens = embed.patches(frames.latents) + where
        if self.generated_embed is not None:
            tokens = tokens + self.generated_embed(frames.observed)
        tokens = self.norm(tokens)
        k = F.normalize(self._by_head(self.to_k(where).expand_as(tokens)), dim=-1)
        v = self._by_head(self.to_v(tokens))
        tokens_a_chunk = self.config.chunk * tokens.shape[2] * tokens.shape[3]
        rate = F.softplus(self._by_head(self.to_rate(tokens))) * (self.config.rate / math.log(2) / tokens_a_chunk)
        with torch.autocast("cuda" if k.is_cuda else "cpu", enabled=False):
            return ascend(weights, k, v, rate)

    def write(self, state: dict[str, Any] | None, frames: Frames, embed: Embed) -> dict[str, Any]:
        """Only whole chunks are learned, so the weights do not depend on how the frames arrive."""
        if state is None:
            weights = self.initial_weights.float()[:, None].repeat(1, len(frames.latents), 1, 1, 1)
            state = {"weights": weights, "origin": frames.cameras.take([0]), "waiting": None}
        unlearned = len(frames) + (len(state["waiting"]) if state["waiting"] else 0)
        waiting = self.keep_ends(state["waiting"], frames, newest=unlearned)
        weights, chunk = state["weights"], self.config.chunk
        window = self._window(self.grid(embed)[0])
        while len(waiting) >= chunk + window:
            weights = self.one_step(self._learn, weights, waiting.take(slice(chunk)), state["origin"], embed)
            waiting = waiting.take(slice(chunk, None))
        return {**state, "weights": weights, "waiting": waiting.clone()}  # a view would keep learned frames alive

    def read(self, state: dict[str, Any], target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots, rows, columns = self.grid(embed)
        weights, waiting, window = state["weights"], state["waiting"], self._window(slots)
        local = self.select(waiting, slice(-window, None), embed)
        count = slots - window
        if count == 0:
            return local
        if len(waiting) > window:  # the unfinished chunk is learned for this read alone
            weights = self.one_step(self._learn, weights, waiting.take(slice(-window)), state["origin"], embed)

        # Each frame of learned queries asks what one of the target cameras would see.
        asked = target.take([(2 * i + 1) * len(target) // (2 * count) for i in range(count)])
        queries = self.queries[: count * rows * columns].view(count, rows, columns, -1)
        queries = queries + self.camera_embed(embed.cameras(asked, state["origin"]))
        found = apply(weights, F.normalize(self._by_head(self.to_q(queries)), dim=-1))
        found = rearrange(self.norm_out(found.to(queries.dtype)), "b n l c -> b l (n c)").view_as(queries)
        return Tokens.cat([Tokens.from_grid(self.out(found), start=0, cameras=asked), local])
