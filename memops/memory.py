"""The class that memories derive from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from .component import Component
from .errors import MemopsError
from .guards.calls import check_calls
from .nn.history import extend
from .values import Cameras, Frames, Index, Tokens

LatentShape = tuple[int, int, int]
Size = tuple[int, int]


class Embed(Protocol):
    """The backbone's input layers, lent to a memory."""

    def patches(self, latents: Tensor) -> Tensor:
        """[B, T, C, H, W], from any device, as tokens [B, T, h, w, d] on the backbone's."""

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """Features [B, T, h or 1, w or 1, 12] relative to `origin`, one camera a batch item."""


def patch_grid(embed: Embed, latent_shape: LatentShape) -> Size:
    """The rows and columns of one frame's tokens."""
    # Not under no_grad: autocast would cache the weights that it cast here, and their gradient would be lost.
    rows, columns = embed.patches(torch.zeros(1, 1, *latent_shape, device="cpu")).shape[2:4]
    return rows, columns


class MemoryOperator(Component, nn.Module, ABC):
    """Turns a history of any length into at most `budget` tokens.

    The state is a tree of tensors and value types that lives outside the module. It starts as None, and
    neither method may change it in place.

    The default state is a view of a longer buffer, so use `reshape` on it, and not `view`. Latents of another shape,
    poses that are not finite, batches that differ and an empty history raise `MemopsError` before your code runs.
    """

    objectives: ClassVar[tuple[str, ...]] = ()
    """The training-only losses that this memory has by default."""
    needs_depth: ClassVar[bool] = False
    """Whether observed frames must come with `depth`. Other memories are never given it.

    Targets and generated frames have none, so `write` must also take frames whose `depth` is None.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_calls(cls)

    def __init__(self, config: Any, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__()
        self.config, self.width, self.latent_shape, self.budget = config, width, latent_shape, budget

    def setup(self, embed: Embed) -> None:
        """Fill parameters and buffers from the backbone, once, before training. Loading a checkpoint skips this."""

    def write(self, state: Any, frames: Frames, embed: Embed) -> Any:
        """Return the state after seeing `frames`. By default it is all the frames so far.

        The frames know their indices in the whole history, and keep them through `cat` and `take`. So a bounded bank is

            bank = super().write(state, frames, embed)
            return bank.take(prune(bank.cameras, 64))
        """
        return frames.clone() if state is None else extend(state, frames)

    @abstractmethod
    def read(self, state: Any, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        """At most `budget` tokens for generating what the `target` cameras see."""

    def losses(self, state: Any, history: Frames, embed: Embed) -> Mapping[str, Tensor]:
        """The memory's own weighted training losses by name, each a scalar. `state` is what `history` wrote.

        The names `flow` and `step` are taken.
        """
        return {}

    def sources(self, state: Any, target: Cameras, tokens: Tokens) -> Tensor | None:
        """Indices [B, K] of the history frames that `tokens`, read for `target`, drew on; -1 is padding.

        By default they are those in `tokens.source`. None says that the memory cannot name them.
        """
        return tokens.source

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The modules whose activations training may recompute, one by one, instead of holding them."""
        return ()

    def grid(self, embed: Embed) -> tuple[int, int, int]:
        """The budget as whole frames of tokens: (frames, rows, columns)."""
        rows, columns = patch_grid(embed, self.latent_shape)
        if self.budget < rows * columns:
            raise MemopsError(f"a budget of {self.budget} tokens is less than one frame of {rows * columns}")
        return self.budget // (rows * columns), rows, columns

    def select(self, frames: Frames, index: Index, embed: Embed) -> Tokens:
        """The tokens of some frames, with their cameras, placed in order just before the targets."""
        places = torch.arange(len(frames), device="cpu")[index.cpu() if isinstance(index, Tensor) else index]
        chosen = frames.take(places)
        values = embed.patches(chosen.latents)
        start = self.budget // (values.shape[2] * values.shape[3]) - len(chosen)
        return Tokens.from_grid(values, start, chosen.cameras, chosen.indices())

    def keep_ends(self, state: Frames | None, frames: Frames, *, newest: int, first: int = 0) -> Frames:
        """Keep the `first` few and the `newest` frames, at least one, of `state` and then `frames`."""
        if newest < 1 or first < 0:
            raise MemopsError(f"keep_ends needs newest ≥ 1 and first ≥ 0, not {newest} and {first}")
        history = frames if state is None else Frames.cat([state, frames])
        places = torch.arange(len(history), device="cpu")
        return history.take(places[(places < first) | (places >= len(history) - newest)])


check_calls(MemoryOperator)  # type: ignore[type-abstract]
