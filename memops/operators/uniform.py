"""A baseline that knows nothing of cameras."""

import torch

from ..interfaces import Embed, MemoryOperator
from ..pruning import prune
from ..values import Cameras, Frames, Tokens


class Uniform(MemoryOperator):
    """Frames spaced evenly over the history, up to the newest."""

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        index = prune(state.cameras, self.grid(embed)[0], "uniform")
        index[:, -1] = len(state) - 1  # a budget of one frame would otherwise keep the first
        return self.select(state, index, embed)
