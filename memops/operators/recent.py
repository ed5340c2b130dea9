"""The baseline with no memory."""

import torch

from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens


class Recent(MemoryOperator):
    """The newest frames: a context window, with no long-term memory."""

    def write(self, state: Frames | None, frames: Frames, embed: Embed) -> Frames:
        return self.keep_ends(state, frames, newest=self.grid(embed)[0])

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        return self.select(state, slice(-self.grid(embed)[0], None), embed)
