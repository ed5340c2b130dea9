"""A history that grows in time proportional to what is added, and never changes under those who hold it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..values import Frames

GROWTH = 1.5

_buffers = WeakIdKeyDictionary()
"""For a tensor that is the filled start of a longer buffer, that buffer.

Appending takes the entry away. So a second future of the same state finds none and is copied, and nothing that
anyone can see is ever overwritten.
"""


def _append(parts: Sequence[Tensor]) -> Tensor:
    old, new = parts
    alike = old.dtype == new.dtype and old.device == new.device and old.shape[2:] == new.shape[2:]
    if not alike or len(old) != len(new) or old.requires_grad or new.requires_grad:
        return torch.cat([old, new], 1)

    filled, length = old.shape[1], old.shape[1] + new.shape[1]
    buffer = _buffers.pop(old, None)
    if buffer is None or buffer.shape[1] < length or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = old.new_empty(len(old), int(GROWTH * length), *old.shape[2:])
        buffer[:, :filled] = old
    # Through `data`, or autograd would take the earlier frames, which a graph may hold, for changed.
    buffer.data[:, filled:length] = new
    joined = buffer[:, :length]
    _buffers[joined] = buffer
    return joined


def extend(history: Frames, frames: Frames) -> Frames:
    """The same values as `Frames.cat([history, frames])`."""
    if torch.compiler.is_compiling():
        return Frames.cat([history, frames])
    return Frames._join(Frames._completed([history, frames], dim=1), _append)
