"""Teachers with no weights: what is really in each patch."""

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from memops import Cameras, MemopsError, Teacher
from memops.config import between
from memops.interfaces import Size

_TYPICAL_DEPTH = 4.0
"""In metres. Its feature is 0, as is that of a quarter whose depth is wholly unknown."""


@attrs.frozen
class PatchConfig:
    grid: tuple[int, int] = between((4, 6), 1, 256)
    """The rows and columns of patches."""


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
        depth = depth[:, :, None].to(pixels.device)
        known = depth > 0
        log_depth = torch.where(known, depth / _TYPICAL_DEPTH, 1).log()
        share_known = self.quarters(known.to(log_depth.dtype))
        mean_log_depth = self.quarters(log_depth) / torch.where(share_known > 0, share_known, 1)
        return torch.cat([super().forward(pixels, cameras), mean_log_depth], -1)
