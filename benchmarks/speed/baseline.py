"""The GIM-World release's way of computing, over our modules' weights. Speed is measured against this.

It is vectorised, and matches the reference vectors. Tensors are float32, with bfloat16 attention on a GPU.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from memops.nn.attention import rotary, rotate
from memops.values import grid_positions


def prune(positions: np.ndarray, axes: np.ndarray, budget: int) -> list[int]:
    """Greedy mutual information over positions and up axes [N, 3], downdating a dense inverse at each pick."""
    count = len(positions)
    times, upper = np.arange(count), np.triu_indices(count, 1)
    exponent = np.square((times[:, None] - times) / ((count - 1) / budget))
    for distance in (cdist(positions, positions), np.arccos(np.clip(axes @ axes.T, -1, 1))):
        pairs = distance[upper][distance[upper] > 1e-10]
        exponent += np.square(distance / (np.median(pairs) if len(pairs) else 1))
    kernel = np.exp(-exponent / 2) + 1e-4 * np.eye(count)
    inverse, picks = np.linalg.inv(kernel), [0, count - 1]
    for step in range(budget - 1):
        column = inverse[picks[step]].copy()
        inverse -= np.outer(column, column / column[picks[step]])
        if step:
            explained = solve_triangular(cholesky(kernel[np.ix_(picks, picks)], lower=True), kernel[picks], lower=True)
            variance = kernel.diagonal() - np.square(explained).sum(0)
            scores = np.maximum(variance, 1e-12) * np.maximum(inverse.diagonal(), 1e-12)
            scores[picks] = -1
            picks.append(int(scores.argmax()))
    return sorted(picks)


def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, table: Tensor | None = None) -> Tensor:
    q, k, v = (x.unflatten(-1, (heads, -1)) for x in (q, k, v))
    if table is not None:
        q, k = rotate(q, table), rotate(k, table)
    dtype = torch.bfloat16 if v.is_cuda else v.dtype
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).float()


def _patches(wan: Any, latents: Tensor) -> Tensor:
    return wan.patch_embedding(latents.transpose(1, 2)).permute(0, 2, 3, 4, 1)


def encode(gim: Any, wan: Any, latents: Tensor, cameras: Tensor) -> Tensor:
    """The memory [B, M·P, d] of kept latents [B, T, C, H, W] with pose vectors [B, T, 12]."""
    history, s = _patches(wan, latents), gim.config.stride
    _, count, rows, columns, width = history.shape
    queries = gim.memory_queries.view(-1, rows, columns, width)
    slots = len(queries)
    seeds = torch.arange(slots) * (count - 1) // (slots - 1)
    z = torch.cat([queries + history[:, seeds], history + gim.camera_embed(cameras)[:, :, None, None]], 1)
    positions = torch.cat([grid_positions(frames, rows // s, columns // s) for frames in (slots, count)])
    table = rotary(positions, width // gim.heads).to(z.device)
    for block in gim.blocks:
        u = block.compact_proj(rearrange(block.norm_sa(z), "b t (h p) (w q) d -> b (t h w) (p q d)", p=s, q=s))
        q, k, v = block.norm_q(block.q_proj(u)), block.norm_k(block.k_proj(u)), block.v_proj(u)
        u = block.expand_proj(block.o_proj(_attention(q, k, v, gim.heads, table)))
        z = z + rearrange(u, "b (t h w) (p q d) -> b t (h p) (w q) d", h=rows // s, w=columns // s, p=s, q=s)
        z = z + block.ffn(block.norm_ffn(z))
    return z[:, :slots].flatten(1, 3)


def _wan_attention(layer: Any, x: Tensor, context: Tensor, table: Tensor | None = None) -> Tensor:
    q, k, v = layer.norm_q(layer.to_q(x)), layer.norm_k(layer.to_k(context)), layer.to_v(context)
    return layer.to_out[0](_attention(q, k, v, layer.heads, table))


def velocity(
    wan: Any, memory: Tensor, noisy: Tensor, timestep: Tensor, cameras: Tensor, actions: Tensor, text: Tensor
) -> Tensor:
    """One denoising step, with every token modulated on its own and the text's keys computed afresh."""
    embedder, target = wan.condition_embedder, _patches(wan, noisy)
    _, length, rows, columns, width = target.shape
    x, size, eps = torch.cat([memory, target.flatten(1, 3)], 1), rows * columns, wan.config.eps
    slots = memory.shape[1] // size
    table = rotary(grid_positions(slots + length, rows, columns), width // wan.config.heads).to(x.device)
    e = embedder.time_embedder(embedder.timesteps_proj(timestep))[:, None]
    e = (e + F.pad(wan.action_embedding(actions), (0, 0, slots, 0))).repeat_interleave(size, 1)
    modulation = embedder.time_proj(F.silu(e)).unflatten(-1, (6, -1))
    cameras = torch.cat([cameras[:, torch.arange(slots) % length], cameras], 1)
    text = embedder.text_embedder(text)

    def through(block: Any, x: Tensor) -> Tensor:
        layers = dict(block.named_children())  # our backbone hides `norm2` from attribute access
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.scale_shift_table + modulation).unbind(2)
        normed = F.layer_norm(x, (width,), eps=eps) * (1 + scale) + shift
        x = x + gate * _wan_attention(block.attn1, normed, normed, table)
        x = x + block.camera_proj(cameras).repeat_interleave(size, 1)
        x = x + _wan_attention(block.attn2, layers["norm2"](x), text)
        return x + ffn_gate * block.ffn(F.layer_norm(x, (width,), eps=eps) * (1 + ffn_scale) + ffn_shift)

    for block in wan.blocks:
        x = checkpoint(through, block, x, use_reentrant=False) if torch.is_grad_enabled() else through(block, x)
    shift, scale = (wan.scale_shift_table + e[:, :, None]).unbind(2)
    x = wan.proj_out(F.layer_norm(x, (width,), eps=eps) * (1 + scale) + shift)[:, slots * size :]
    return rearrange(x, "b (t h w) (p q c) -> b t c (h p) (w q)", h=rows, w=columns, p=2, q=2)
