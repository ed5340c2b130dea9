"""Move cached keys to another time, for policies that renumber positions."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ..nn.attention import rotary, rotate

Shift = Callable[[Tensor, Tensor], Tensor]


def shift_in_time(keys: Tensor, by: Tensor) -> Tensor:
    """Turn keys [N, heads, d] that have Wan's rotary positions `by` [N or 1, heads or 1] latents later.

    Rotations add up, so this gives what rotating the raw keys to their new time would.
    """
    table = rotary(F.pad(by[..., None], (0, 2)), keys.shape[-1])  # [N or 1, heads or 1, 1, d / 2, 2]
    return rotate(keys, table[..., 0, :, :])
