"""What a cache shows to its policy and to its host. Each value describes one video, and has no batch axis."""

from typing import Any

import attrs
import torch
from torch import Tensor

from .. import seeds
from ..errors import MemopsError
from ..values import Cameras, Frames


def _declared(value: Any, name: str, need: str) -> Any:
    if value is None:
        raise MemopsError(f"a policy that reads `{name}` must say so: put `{need} = True` in its class")
    return value


@attrs.frozen(eq=False, kw_only=True)
class Past:
    """The latents that a cache holds when a block begins, for `CachePolicy.choose`. All of it is on the host."""

    latents: Tensor
    """[T]: the index in the video of each held latent, oldest first. Freed latents leave gaps."""
    start: int
    """The index of the block's first latent."""
    block: int
    """How many latents the block has."""
    new_caption: bool
    """Whether the caption changed just before this block."""
    state: dict[str, Any]
    """The policy's own notes on this video, which it may change. They are saved with the cache."""
    _seed: int
    _frames: Frames | None
    _target: Cameras | None

    def __len__(self) -> int:
        return len(self.latents)

    @property
    def ages(self) -> Tensor:
        """[T]: how many latents ago each was written. The newest has age 1."""
        return self.start - self.latents

    @property
    def frames(self) -> Frames:
        """The held latents as a batch of one. Their `latents` are empty unless the policy has `needs_latents`."""
        return _declared(self._frames, "past.frames", "needs_cameras")

    @property
    def cameras(self) -> Cameras:
        """The T cameras of the held latents, as a batch of one, in metres."""
        return _declared(self._frames, "past.cameras", "needs_cameras").cameras

    @property
    def target(self) -> Cameras:
        """The block's cameras, as a batch of one, in metres."""
        return _declared(self._target, "past.target", "needs_cameras")

    def generator(self) -> torch.Generator:
        """Make a CPU generator whose draws depend only on the cache's seed and on `start`."""
        return seeds.generator("policy", self._seed, self.start)


@attrs.frozen(kw_only=True)
class Usage:
    """What one video costs."""

    tokens: int
    """The past tokens that the last block attends to, in each layer and head."""
    device_bytes: int
    """What is allocated on the model's device."""
    host_bytes: int
    """The archive and the cameras. They count as the host's even where the model runs on a CPU."""


@attrs.frozen(eq=False, kw_only=True)
class Held:
    """N tokens of one layer, in no particular order. H is 1, or `heads` where each head holds other tokens."""

    keys: Tensor
    """[N, heads, head width]"""
    values: Tensor
    """[N, heads, head width]"""
    latents: Tensor
    """[N, H]: the index in the video of each token's latent."""
    cells: Tensor
    """[N, H]: each token's index within its latent."""
    times: Tensor
    """[N, H]: each token's time position, as the policy numbers it."""


@attrs.frozen(eq=False, kw_only=True)
class Candidates(Held):
    """One layer's past tokens and those of the block just written, for `CachePolicy.score`. All is on the device.

    It also has the `keys`, `values`, `latents`, `cells` and `times` of `Held`.
    """

    layer: int
    """The layer's number."""
    end: int
    """How many latents have been written."""
    tokens_a_latent: int
    _seed: int
    _queries: Tensor | None
    _text_keys: Tensor | None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def ages(self) -> Tensor:
        """[N, H]: how many latents ago each token was written. The newest have age 1."""
        return self.end - self.latents

    @property
    def queries(self) -> Tensor:
        """[Q, heads, head width]: the block's queries in its last pass, rotated as `keys` are."""
        if self._queries is None:
            raise MemopsError("this policy scores tokens by their queries: pass `queries` to KVCache.write")
        return self._queries

    @property
    def text_keys(self) -> Tensor:
        """[L, heads, head width]: this layer's keys of the caption, from its cross-attention."""
        return _declared(self._text_keys, "tokens.text_keys", "needs_text")

    def generator(self) -> torch.Generator:
        """Make a CPU generator whose draws depend only on the cache's seed, on `end` and on the layer."""
        return seeds.generator("policy", self._seed, self.end, self.layer)
