"""A frame sink, after LongLive (NVlabs/LongLive): the first frames stay for ever, beside a window of the newest."""

import math

import attrs
import torch

from ..config import between
from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens


@attrs.frozen
class SinkConfig:
    share: float = between(0.25, 0, 1)
    """How much of the budget the first frames take. The newest frame always stays."""


class Sink(MemoryOperator):
    """A frame sink: the first frames for ever, and the newest in the rest of the budget.

    Source: NVlabs/LongLive, whose sink is 3 of 12 latents. Departure: it keeps each layer's keys and values, and ours
    keeps the frames, which the backbone reads afresh for each chunk.
    """

    Config = SinkConfig

    def write(self, state: Frames | None, frames: Frames, embed: Embed) -> Frames:
        slots = self.grid(embed)[0]
        first = min(math.ceil(self.config.share * slots), slots - 1)
        return self.keep_ends(state, frames, first=first, newest=slots - first)

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        return self.select(state, slice(None), embed)
