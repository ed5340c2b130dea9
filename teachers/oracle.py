"""Teachers with no weights: what is really in each patch."""

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from memops import Cameras, MemopsError, Teacher
from memops.config import between
from memops.interfaces import Size


@attrs.frozen
class PatchConfig:
    grid: tuple[int, int] = between((4, 6), 1, 256)


class Colour(Teacher):
    """The colours of each patch's four quarters. It needs no depth and no download."""

    Config = PatchConfig
    licence = "no weights"
    width = 12

    def __init__(self, config: PatchConfig, *, size: Size) -> None:
        super().__init__(config, size=size)
        self.grid = config.grid

    def quarters(self, maps: Tensor) -> Tensor:
        """[B, T, c, H, W] as [B, T, h, w, 4c]."""
        pooled = F.adaptive_avg_pool2d(maps.flatten(0, 1), (2 * self.grid[0], 2 * self.grid[1]))
        return rearrange(pooled, "(b t) c (h p) (w q) -> b t h w (c p q)", b=len(maps), p=2, q=2)

    def forward(self, pixels: Tensor, cameras: Cameras, depth: Tensor | None = None) -> Tensor:
        return 2 * self.quarters(pixels) - 1


class Oracle(Colour):
    """The true colour and log depth of each patch's four quarters."""

    needs_depth = True
    width = 16

    def forward(self, pixels: Tensor, cameras: Cameras, depth: Tensor | None = None) -> Tensor:
        if depth is None:
            raise MemopsError("the oracle teacher needs true depth. For footage without it, use dinov2 or colour.")
        return torch.cat([super().forward(pixels, cameras), self.quarters((depth[:, :, None] / 4).log())], -1)
