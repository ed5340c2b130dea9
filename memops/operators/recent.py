import torch

from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens


class Recent(MemoryOperator):
    """The newest frames: a context window, with no long-term memory."""

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        return self.select(state, slice(-self.grid(embed)[0], None), embed)
