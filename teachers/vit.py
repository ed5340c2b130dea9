"""What the teachers built on DINOv2's architecture share."""

import functools
from abc import abstractmethod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from memops import Cameras, Teacher
from memops.interfaces import Size

PATCH = 14


class VitTeacher(Teacher):
    """Resizes the whole frame, without a crop, to at most `columns` patches on its longer side.

    The weights load on first use, so a run whose features are cached never needs them.
    """

    def __init__(self, config: Any, *, size: Size) -> None:
        super().__init__(config, size=size)
        scale = (config.columns or min(max(round(max(size) / PATCH), 6), 37)) / max(size)
        self.grid = (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1))

    @abstractmethod
    def load(self) -> Any:
        """The frozen network."""

    @abstractmethod
    def tokens(self, images: Tensor) -> Tensor:
        """[N, special tokens + h · w, c] for normalised images."""

    @functools.cached_property
    def network(self) -> Any:
        return self.load()

    def forward(self, pixels: Tensor, cameras: Cameras, depth: Tensor | None = None) -> Tensor:
        rows, columns = self.grid
        images = F.interpolate(pixels.flatten(0, 1), (rows * PATCH, columns * PATCH), mode="bicubic", antialias=True)
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        self.network.to(images.device)
        tokens = self.tokens((images.clamp(0, 1) - mean) / std)
        return tokens[:, -rows * columns :].reshape(*pixels.shape[:2], rows, columns, -1)
