"""How self-attention sees where tokens are: Wan's rotary positions, and two ways to add cameras to them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras
from memops.nn.attention import rotary, rotary_pairs, rotate
from memops.nn.layers import without_autocast
from memops.nn.transfer import upload

from .wan_block import KeysValues, SelfAttention

_BEARING_PAIRS = 3
"""At most this many pairs turn with each component of a bearing: by 2, 4 and 8 radians for a unit change."""
_PROPE_METRES = 4.0
"""PRoPE's unit of length. Its matrices scale channels by the translation, which must stay near 1."""


class Positions(NamedTuple):
    """A rotary `table` [B, N, 1, head width / 2, 2] and, for PRoPE, each token's matrix P and its inverse [B, N, 4, 4].

    PRoPE (arXiv 2507.10496) multiplies groups of four channels, in the first half of each head: a query by Pᵀ, a
    key and a value by P⁻¹, and the output by P. Attention then depends only on how two cameras are related.
    """

    table: Tensor
    projection: Tensor | None = None
    inverse: Tensor | None = None

    def last(self, count: int) -> "Positions":
        """Give those of the last `count` tokens."""
        if count == self.table.shape[1]:
            return self
        if self.projection is None or self.inverse is None:
            return Positions(self.table[:, -count:])
        return Positions(self.table[:, -count:], self.projection[:, -count:], self.inverse[:, -count:])

    def queries(self, q: Tensor) -> Tensor:
        q = rotate(q, self.table)
        return q if self.projection is None else _multiply(self.projection.mT, q)

    def keys(self, k: Tensor) -> Tensor:
        return self.values(rotate(k, self.table))

    def values(self, v: Tensor) -> Tensor:
        return v if self.inverse is None else _multiply(self.inverse, v)

    def outputs(self, mixed: Tensor) -> Tensor:
        return mixed if self.projection is None else _multiply(self.projection, mixed)


class Attention:
    """A `SelfAttention` among tokens at `positions`, who also see `earlier` keys and values.

    The queries are those of the last tokens. With `record`, the tokens' own keys and values are kept as `recorded`,
    ready to be a later call's `earlier`.
    """

    def __init__(
        self, positions: Positions, kernel: SelfAttention, *, earlier: KeysValues | None = None, record: bool = False
    ) -> None:
        self.positions, self.kernel, self.earlier, self.record = positions, kernel, earlier, record
        self.recorded: KeysValues | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self.positions.keys(k), self.positions.values(v)
        if self.record:
            self.recorded = KeysValues(k, v)
        if self.earlier is not None:
            k, v = torch.cat([self.earlier.keys, k], 1), torch.cat([self.earlier.values, v], 1)
        asking = self.positions.last(q.shape[1])
        return asking.outputs(self.kernel(asking.queries(q), k, v))


def _projected_channels(head_width: int) -> int:
    return 4 * (head_width // 8)


def _multiply(matrices: Tensor, x: Tensor) -> Tensor:
    """x [B, N, heads, head width], with each group of four in a head's first half times `matrices` [B, N, 4, 4]."""
    count = _projected_channels(x.shape[-1])
    groups = x[..., :count].float().reshape(*x.shape[:2], -1, 4)
    with without_autocast(x):
        projected = groups @ matrices.mT
    return torch.cat([projected.reshape(*x.shape[:3], count).type_as(x), x[..., count:]], -1)


def _table(positions: Tensor, head_width: int, device: torch.device) -> Tensor:
    """Give the rotary table on `device`. A GPU computes it, since it is 40 times as large as the positions."""
    if device.type == "cuda":
        positions = upload(positions, device)
    return rotary(positions, head_width).to(device)


def by_grid(positions: Tensor, head_width: int, device: torch.device) -> Positions:
    """Wan's own, of (time, row, column) `positions` [B, N, 3]."""
    return Positions(_table(positions, head_width, device))


def by_bearing(positions: Tensor, bearings: Tensor, head_width: int, device: torch.device) -> Positions:
    """The slowest pairs of each axis, which hardly turn over a small grid, turn with `bearings` [B, N, 3] instead.

    Two tokens that look the same way then match, wherever they lie in their frames.
    """
    table, bearings = _table(positions, head_width, device), upload(bearings, device)
    end = 0
    for axis, pairs in enumerate(rotary_pairs(head_width)):
        end += pairs
        frequencies = 2.0 ** torch.arange(1, min(max(pairs, 1), 1 + _BEARING_PAIRS), device=device)
        angles = bearings[..., axis, None, None] * frequencies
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
    turning = _table(positions, head_width - count, device)
    still = F.pad(turning.new_ones(*turning.shape[:-2], count // 2, 1), (0, 1))  # the cosine and sine of zero
    table = torch.cat([still, turning], -2)
    inverse = torch.linalg.inv(matrices)
    return Positions(table, upload(matrices.float(), device), upload(inverse.float(), device))
