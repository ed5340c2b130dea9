"""A recurrent memory: running averages of the latents, each fading at its own rate."""

import attrs
import torch
from torch import Tensor

import memops


@attrs.frozen
class FadingConfig:
    ratio: float = 4.0
    """Each average remembers this many times longer than the next."""


class Fading(memops.MemoryOperator):
    """Running averages of the latents, from a long one down to the newest frame alone."""

    Config = FadingConfig

    def write(self, state: Tensor | None, frames: memops.Frames, embed: memops.Embed) -> Tensor:
        """The state is [B, budget in frames, C, H, W], however long the history."""
        count = self.grid(embed)[0]
        rates = self.config.ratio ** torch.arange(1.0 - count, 1).view(-1, 1, 1, 1)  # the last is 1
        averages = frames.latents[:, :1] if state is None else state
        for latent in frames.latents.split(1, dim=1):
            averages = averages + rates.to(latent) * (latent - averages)
        return averages

    def read(
        self, state: Tensor, target: memops.Cameras, embed: memops.Embed, generator: torch.Generator
    ) -> memops.Tokens:
        return memops.Tokens.from_grid(embed.patches(state))


@memops.hookimpl
def memops_operators() -> dict[str, type]:
    return {"fading": Fading}
