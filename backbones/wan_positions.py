"""How self-attention sees where tokens are: Wan's rotary positions, and two ways to add cameras to them."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras
from memops.attention import rotary, rotary_pairs, rotate
from memops.layers import without_autocast

_BEARING_FREQUENCIES = (2.0, 4.0, 8.0)
"""In radians for a unit change in one component of a bearing."""
_PROPE_METRES = 4.0
"""PRoPE's unit of length. Its matrices scale channels by the translation, which must stay near 1."""


@attrs.frozen(eq=False)
class Positions:
    """A rotary `table` [B, N, 1, head width / 2, 2] and, for PRoPE, each token's matrix P and its inverse [B, N, 4, 4].

    PRoPE (arXiv 2507.10496) multiplies groups of four channels, in the first half of each head: a query by Pᵀ, a
    key and a value by P⁻¹, and the output by P. Attention then depends only on how two cameras are related.
    """

    table: Tensor
    projection: Tensor | None = None
    inverse: Tensor | None = None

    def after(self, count: int) -> "Positions":
        """Those of all but the first `count` tokens."""
        parts = (self.table, self.projection, self.inverse)
        table, projection, inverse = (None if part is None else part[:, count:] for part in parts)
        assert table is not None
        return Positions(table, projection, inverse)

    def queries(self, q: Tensor) -> Tensor:
        q = rotate(q, self.table)
        return q if self.projection is None else _multiply(self.projection.mT, q)

    def keys(self, k: Tensor) -> Tensor:
        return self.values(rotate(k, self.table))

    def values(self, v: Tensor) -> Tensor:
        return v if self.inverse is None else _multiply(self.inverse, v)

    def outputs(self, mixed: Tensor) -> Tensor:
        return mixed if self.projection is None else _multiply(self.projection, mixed)


def _projected_channels(head_width: int) -> int:
    return 4 * (head_width // 8)


def _multiply(matrices: Tensor, x: Tensor) -> Tensor:
    """x [B, N, heads, head width], with each group of four in a head's first half times `matrices` [B, N, 4, 4]."""
    count = _projected_channels(x.shape[-1])
    groups = x[..., :count].float().reshape(*x.shape[:2], -1, 4)
    with without_autocast(x):
        projected = groups @ matrices.mT
    return torch.cat([projected.reshape(*x.shape[:3], count).type_as(x), x[..., count:]], -1)


def by_grid(positions: Tensor, head_width: int, device: torch.device) -> Positions:
    """Wan's own, of (time, row, column) `positions` [B, N, 3]."""
    return Positions(rotary(positions, head_width).to(device))


def by_bearing(positions: Tensor, bearings: Tensor, head_width: int, device: torch.device) -> Positions:
    """The slowest pairs of each axis, which hardly turn over a small grid, turn with `bearings` [B, N, 3] instead.

    Two tokens that look the same way then match, wherever they lie in their frames.
    """
    table = rotary(positions, head_width).to(device)
    end = 0
    for axis, pairs in enumerate(rotary_pairs(head_width)):
        end += pairs
        frequencies = torch.tensor(_BEARING_FREQUENCIES[: max(pairs - 1, 0)], device=device)
        angles = bearings[..., axis, None, None].to(device) * frequencies
        table[..., end - len(frequencies) : end, :] = torch.stack([angles.cos(), angles.sin()], -1)
    return Positions(table)


def projections(cameras: Cameras, origin: Cameras) -> Tensor:
    """PRoPE's matrices [B, T, 4, 4], from the frame of `origin` to each camera's centred, normalised image."""
    c2w = cameras.relative_to(origin).c2w.clone()
    c2w[..., :3, 3] /= _PROPE_METRES
    focal, centre = cameras.intrinsics.chunk(2, -1)
    lens = torch.diag_embed(F.pad(focal, (0, 2), value=1.0))
    lens[..., :2, 2] = centre - 0.5
    return lens @ torch.linalg.inv(c2w)


def by_projection(positions: Tensor, matrices: Tensor, head_width: int, device: torch.device) -> Positions:
    """PRoPE with `matrices` [B, N, 4, 4] in half of each head, and rotary positions in the rest."""
    count = _projected_channels(head_width)
    turning = rotary(positions, head_width - count)
    still = turning.new_tensor([1.0, 0.0]).expand(*turning.shape[:-2], count // 2, 2)
    table = torch.cat([still, turning], -2)
    inverse = torch.linalg.inv(matrices)
    return Positions(table.to(device), matrices.to(device, torch.float32), inverse.to(device, torch.float32))
