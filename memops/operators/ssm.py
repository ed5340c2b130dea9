"""A state-space memory after VideoSSM (arXiv 2512.04519), adapted to hand a backbone tokens."""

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
from ..nn.layers import CameraLinear, GeneratedEmbedding, Recomputable, default_heads, without_autocast
from ..values import Cameras, Frames, Tokens

_TOKENS_A_PASS = 2**14


@attrs.frozen
class SsmConfig:
    window: float = between(0.5, 0, 1)
    """The share of the budget that holds the newest frames."""
    heads: int | None = between(None, 1)
    """Attention heads. By default Wan's, of 128 channels each, or else two."""
    query_scale: float = between(0.02, 0)
    """The queries' standard deviation at the start of training."""
    camera_scale: float = between(6.0, 0)
    """The camera embedding's first layer starts this many times as large as a usual one."""
    ray_frequencies: tuple[float, ...] = between((), 0)
    """The camera embedding also sees sines and cosines of each ray at these frequencies."""
    embed_generated: bool = True
    """Add a learned vector to the tokens of generated frames."""


def delta_rule(state: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, chunk: int = 32) -> Tensor:
    """The state [B, heads, dk, dv] after M ← e^α M, then M ← M + β k (v - Mᵀk)ᵀ, for each of N tokens.

    k and v are [B, heads, N, d]; β and the log decay α are [B, heads, N]. Within a chunk the corrections
    u_t = β_t (v_t - Mᵀk_t) solve one triangular system, so each chunk is an affine map of the state. All
    chunks are solved at once, and only those maps are composed.
    """
    pad = -k.shape[2] % chunk  # a token with β = α = 0 changes nothing
    k, v, beta, decay = (
        F.pad(x, (0, 0, 0, pad)).unflatten(2, (-1, chunk)) for x in (k, v, beta[..., None], decay[..., None])
    )
    faded = decay.cumsum(3)
    fade_between = (faded - faded.mT).clamp_max(0).exp()
    mixing = (beta * k) @ k.mT * fade_between
    inputs = beta * torch.cat([v, k * faded.exp()], -1)
    solved = torch.linalg.solve_triangular(mixing, inputs, upper=False, unitriangular=True)
    faded_in_all = faded[..., -1:, :]
    keys_at_end = k * (faded_in_all - faded).exp()
    added, erased = (keys_at_end.mT @ solved).split([v.shape[-1], k.shape[-1]], -1)
    kept = faded_in_all.exp() * torch.eye(k.shape[-1], device=k.device) - erased
    return _apply_in_turn(state, kept, added)


def _apply_in_turn(state: Tensor, kept: Tensor, added: Tensor) -> Tensor:
    """The state after M ← kept · M + added for each of n maps [B, heads, n, dk, ·], in about log n rounds.

    Neighbours are composed in pairs, since a long history has thousands of maps, and a GPU would idle between them.
    """
    while kept.shape[2]:
        if kept.shape[2] % 2:
            state = kept[:, :, 0] @ state + added[:, :, 0]
            kept, added = kept[:, :, 1:], added[:, :, 1:]
        kept_first, kept_second = kept[:, :, 0::2], kept[:, :, 1::2]
        added = kept_second @ added[:, :, 0::2] + added[:, :, 1::2]
        kept = kept_second @ kept_first
    return state


class Ssm(MemoryOperator):
    """A gated delta-rule state of fixed size, which absorbs the frames that leave a local window.

    Frames are keyed by their rays, and learned queries read the state along the targets' rays. It is an adaptation of
    VideoSSM (arXiv 2512.04519), whose state sits inside every block. How GIM-World turned that into tokens is
    unpublished.
    """

    Config = SsmConfig

    def __init__(self, config: SsmConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        heads = config.heads or default_heads(width)
        if width % heads:
            raise MemopsError(f"ssm: a width of {width} does not split into {heads} heads")
        self.heads = heads
        self.queries = nn.Parameter(config.query_scale * torch.randn(budget, width))
        # Linear attention tells rays apart only as well as its keys do, so their embedding is not linear.
        camera_layer = CameraLinear(width, frequencies=config.ray_frequencies)
        self.camera_embed = nn.Sequential(camera_layer, nn.GELU(), nn.Linear(width, width))
        self.generated_embed = GeneratedEmbedding(width) if config.embed_generated else None
        self.norm = nn.LayerNorm(width)
        self.to_q, self.to_k, self.to_v, self.gate, self.out = (nn.Linear(width, width) for _ in range(5))
        self.to_beta, self.to_decay = nn.Linear(width, heads), nn.Linear(width, heads)
        self.norm_out = RMSNorm(width // heads, eps=1e-6)
        # At first, the heads remember for about 30 to 300 budgets' worth of tokens.
        self.log_rate = nn.Parameter(-(budget * torch.logspace(1.5, 2.5, heads)).log())
        self.one_pass = Recomputable()
        with torch.no_grad():  # a query starts out matching the keys written along the same ray
            self.to_q.load_state_dict(self.to_k.state_dict())
            camera_layer.weight.mul_(config.camera_scale)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """When passes are recomputed, training holds one small matrix for each, and none of their tokens."""
        return [self.one_pass]

    def _split(self, x: Tensor) -> Tensor:
        return rearrange(x, "b n (h c) -> b h n c", h=self.heads).float()

    def _window(self, slots: int) -> int:
        return max(1, min(round(self.config.window * slots), slots - 1))

    def _absorb(self, matrix: Tensor, frames: Frames, origin: Cameras, embed: Embed) -> Tensor:
        """The state [B, heads, dk, dv] after every token of `frames`, each keyed by its ray."""
        where = self.camera_embed(embed.cameras(frames.cameras, origin))
        tokens = embed.patches(frames.latents) + where
        if self.generated_embed is not None:
            tokens = tokens + self.generated_embed(frames.observed)
        tokens = self.norm(tokens)
        keys = self.to_k(where).expand_as(tokens).flatten(1, 3)
        tokens = tokens.flatten(1, 3)
        k = F.normalize(self._split(keys), dim=-1)
        v = self._split(self.to_v(tokens))
        beta = self.to_beta(tokens).sigmoid()
        decay = -self.log_rate.exp() * F.softplus(self.to_decay(tokens))
        with without_autocast(k):
            return delta_rule(matrix, k, v, beta.mT.float(), decay.mT.float())

    def write(self, state: dict[str, Any] | None, frames: Frames, embed: Embed) -> dict[str, Any]:
        slots, rows, columns = self.grid(embed)
        if state is None:
            side = self.width // self.heads
            matrix = self.queries.new_zeros(len(frames.latents), self.heads, side, side, dtype=torch.float32)
            state = {"matrix": matrix, "origin": frames.cameras.take([0]), "seen": 0}
        window = Frames.cat([state["window"], frames]) if "window" in state else frames
        leaving = max(len(window) - self._window(slots), 0)
        frames_a_pass = max(_TOKENS_A_PASS // (rows * columns), 1)
        matrix = state["matrix"]
        for start in range(0, leaving, frames_a_pass):
            old = window.take(slice(start, min(start + frames_a_pass, leaving)))
            matrix = self.one_pass(self._absorb, matrix, old, state["origin"], embed)
        window = window.take(slice(leaving, None)).clone()  # a view would keep the frames that left alive
        return {**state, "matrix": matrix, "window": window, "seen": state["seen"] + len(frames)}

    def read(self, state: dict[str, Any], target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots, rows, columns = self.grid(embed)
        window = state["window"].numbered(state["seen"] - len(state["window"]))
        local = self.select(window, slice(None), embed)
        count = slots - self._window(slots)
        if count == 0:
            return local

        # Each frame of learned queries asks what one of the target cameras would see.
        evenly_spaced = (2 * torch.arange(count, device="cpu") + 1) * len(target) // (2 * count)
        asked = target.take(evenly_spaced)
        queries = self.queries[: count * rows * columns].view(count, rows, columns, -1)
        queries = queries + self.camera_embed(embed.cameras(asked, state["origin"]))
        q = F.normalize(self._split(self.to_q(queries).flatten(1, 3)), dim=-1)
        found = self.norm_out((q @ state["matrix"]).to(queries.dtype))
        found = rearrange(found, "b h n c -> b n (h c)").view_as(queries)
        values = self.out(found * F.silu(self.gate(queries) + 1))
        return Tokens.cat([Tokens.from_grid(values, start=0, cameras=asked), local])
