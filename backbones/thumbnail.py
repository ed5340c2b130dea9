"""The codec of the `cpu` presets."""

from collections.abc import Iterable, Iterator
from itertools import islice

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Codec
from memops.config import between
from memops.interfaces import Size

GREY, SPREAD = 127.5, 64
"""About the mean and deviation of pixels, so that latents are of unit scale."""


@attrs.frozen
class ThumbnailConfig:
    grid: tuple[int, int] = between((16, 24), 1, 1024)
    """A latent's rows and columns."""


class Thumbnail(Codec):
    """Each frame's latent is a small copy of it. There are no weights to train or download."""

    Config = ThumbnailConfig
    latents_are_images = True

    def __init__(self, config: ThumbnailConfig, *, size: Size, base: str | None = None) -> None:
        super().__init__(config, size=size, base=base)
        self.latent_shape = (3, *config.grid)

    def encode(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        frames = self.checked_frames(frames, any_size=True)
        while group := list(islice(frames, 32)):
            pixels = torch.stack(group).permute(0, 3, 1, 2).float()
            small = F.interpolate(pixels, self.config.grid, mode="bicubic", antialias=True)
            yield from (small - GREY) / SPREAD

    def decode(self, latents: Iterable[Tensor]) -> Iterator[Tensor]:
        for latent in latents:
            pixels = F.interpolate(latent[None].float().cpu(), self.size, mode="bicubic")[0] * SPREAD + GREY
            yield pixels.round().clamp(0, 255).byte().permute(1, 2, 0)
