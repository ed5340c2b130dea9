"""Which tokens share a modulation."""

import math

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Groups:
    """Cuts a sequence of memory tokens and then frames into the largest equal groups that never mix two of them.

    The memory has one modulation, and each frame has its own. One for each token would take 2.3 GB at the paper's
    size. For example, 12 memory tokens and two frames of 8 give groups of 4:

        tokens   mmmm mmmm mmmm 0000 0000 1111 1111
        size = 4, of_memory = 3, of_a_frame = 2
    """

    size: int
    of_memory: int
    of_a_frame: int

    @classmethod
    def of(cls, *, memory_tokens: int, frame_tokens: int) -> "Groups":
        size = math.gcd(memory_tokens, frame_tokens)
        return cls(size, memory_tokens // size, frame_tokens // size)

    def cut(self, tokens: Tensor) -> Tensor:
        """Regroup [B, N, ...] as [B, G, size, ...]."""
        return tokens.unflatten(1, (-1, self.size))

    def spread_frames(self, frames: Tensor) -> Tensor:
        """Repeat each frame's row of [B, L, ...] for each of its groups."""
        return _repeat(frames, self.of_a_frame)

    def spread(self, rows: Tensor) -> Tensor:
        """Give each group its row of [B, 1 + L, ...], which has the memory's and then each frame's: [B, G, ...]."""
        return torch.cat([_repeat(rows[:, :1], self.of_memory), self.spread_frames(rows[:, 1:])], 1)


def _repeat(rows: Tensor, times: int) -> Tensor:
    return rows[:, :, None].expand(-1, -1, times, *rows.shape[2:]).flatten(1, 2)
