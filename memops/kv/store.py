"""The keys and values of one video, in one buffer that attention reads in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from ..values import Cameras, Frames
from .policy import CachePolicy
from .rotation import Shift
from .views import Held, Usage

KEYS, VALUES = 0, 1


@attrs.frozen(eq=False, kw_only=True)
class Block:
    """What is known of one video's block when it begins."""

    start: int
    latents: int
    seed: int
    new_caption: bool
    cameras: Cameras | None
    text_keys: Sequence[Tensor] | None

    @property
    def end(self) -> int:
        return self.start + self.latents


@attrs.frozen(eq=False)
class Attention:
    """One layer's last pass over a block: its queries, and the keys as they met them, where the host changes those."""

    queries: Tensor | None
    keys: Tensor | None


def allocate(like: Tensor, *shape: int) -> Tensor:
    """Make an empty tensor that can be written both inside and outside of inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def resized(tensor: Tensor, dim: int, size: int, filled: int) -> Tensor:
    """Copy the first `filled` entries along `dim` into a new tensor that has `size` of them."""
    larger = allocate(tensor, *tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
    larger.narrow(dim, 0, filled).copy_(tensor.narrow(dim, 0, filled))
    return larger


class Store(ABC):
    """`buffer` is [layers, 2, tokens, heads, head width]: the past, then the block, then unused room.

    Attention does not depend on the order of its keys. So an eviction fills the holes from the end, and moves no
    more than it frees.
    """

    def __init__(self, policy: CachePolicy, buffer: Tensor, tokens_a_latent: int, shift: Shift | None) -> None:
        self.policy, self.buffer, self.tokens_a_latent, self.shift = policy, buffer, tokens_a_latent, shift

    @property
    @abstractmethod
    def filled(self) -> int:
        """How many latents' worth of tokens are before the block."""

    @abstractmethod
    def begin(self, block: Block) -> None:
        """Put what the block attends to at the start of the buffer."""

    @abstractmethod
    def commit(self, block: Block, frames: Frames | None, attention: Sequence[Attention]) -> None:
        """Make the block that was written part of the past."""

    @abstractmethod
    def rewindable(self, end: int) -> int:
        """Find the first of the newest latents, up to `end`, that a new caption may replace."""

    @abstractmethod
    def rewind(self, start: int) -> None:
        """Forget the latents from `start` on."""

    @abstractmethod
    def held(self, layer: int) -> Held:
        """Describe the past that the block attends to."""

    @abstractmethod
    def attended(self) -> list[int]:
        """List the past latents of which the last block that began attends to any token."""

    @abstractmethod
    def usage(self) -> Usage:
        """Count the tokens attended to, and the bytes held."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return all that `load_state` needs, besides the filled part of the buffer."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from what `state` returned."""

    @property
    def capacity(self) -> int:
        """How many latents fit in the buffer."""
        return self.buffer.shape[2] // self.tokens_a_latent

    def reserve(self, latents: int) -> None:
        """Enlarge the buffer to hold this many latents."""
        self.buffer = resized(self.buffer, 2, latents * self.tokens_a_latent, self.filled * self.tokens_a_latent)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Put a block's keys and values [n, heads, d] after the past, and return views of both together."""
        start = self.filled * self.tokens_a_latent
        visible = self.buffer[layer, :, : start + len(keys)]
        all_keys, all_values = visible[KEYS], visible[VALUES]
        all_keys[start:] = keys
        all_values[start:] = values
        return all_keys, all_values
