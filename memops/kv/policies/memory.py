"""Any memory that selects whole frames, as a policy."""

from typing import Any

import attrs
from einops import rearrange
from torch import Tensor

from ...errors import MemopsError
from ...geometry import pose_features
from ...memory import LatentShape, MemoryOperator
from ...registry import create_operator
from ...seeds import seeded
from ...values import Cameras, Tokens
from ..policy import Latents
from ..views import Past
from .archiving import ArchiveConfig, Archiving

_PROBE_SHAPE = (48, 4, 4)
"""Latents that any built-in memory can be built for, to see whether it has weights."""


@attrs.frozen
class MemoryConfig(ArchiveConfig):
    name: str = attrs.field(default="context-as-memory", metadata={"component": "operator"})
    """A memory with no weights that selects whole frames."""
    config: dict[str, Any] = attrs.field(factory=dict)
    """That memory's settings."""


class _Cells:
    """An `Embed` with no weights: each cell of a latent is a token."""

    def patches(self, latents: Tensor) -> Tensor:
        return rearrange(latents, "b t c h w -> b t h w c").float()

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        return pose_features(cameras, origin)[:, :, None, None]


class Memory(Archiving):
    """The latents that a memory of whole frames selects, such as `memory:name=worldplay`.

    Departures from that memory: its history is what the bounded archive still holds, and the latents keep their
    own times.
    """

    Config = MemoryConfig
    needs_latents = True

    def setup(self) -> None:
        super().setup()
        memory = self._build(_PROBE_SHAPE)
        if list(memory.parameters()):
            raise MemopsError(
                f"the memory {self.config.name} has weights, so it cannot serve as a policy: none is trained"
            )
        self.needs_depth = memory.needs_depth

    def _build(self, shape: LatentShape) -> MemoryOperator:
        channels, rows, columns = shape
        sizes: dict[str, Any] = {"width": channels, "latent_shape": shape, "budget": self.budget * rows * columns}
        with seeded("memory policy"):  # the caller's random numbers must not depend on the policy
            return create_operator(self.config.name, **sizes, **self.config.config).eval()

    def choose(self, past: Past) -> Latents:
        frames = attrs.evolve(past.frames, source=None)  # so that the memory names frames by their place
        channels, rows, columns = frames.latents.shape[2:]
        memory, embed = self._build((channels, rows, columns)), _Cells()
        tokens = memory.read(memory.write(None, frames, embed), past.target, embed, past.generator())
        return past.latents[self._whole_frames(tokens, rows * columns)]

    def _whole_frames(self, tokens: Tokens, tokens_a_frame: int) -> Tensor:
        if tokens.source is not None:
            places, counts = tokens.source[0].unique(return_counts=True)
            if (places >= 0).all() and (counts % tokens_a_frame == 0).all():
                return places
        raise MemopsError(f"the memory {self.config.name} does not select whole frames, so it cannot serve as a policy")
