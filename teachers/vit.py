"""What the teachers built on DINOv2's architecture share."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras, Teacher
from memops.interfaces import Size

PATCH = 14
_FEWEST_COLUMNS, _MOST_COLUMNS = 6, 37  # 37 patches are the 518 pixels that DINOv2 was trained on
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class VitTeacher(Teacher):
    """Resizes the whole frame, without a crop, to at most `columns` patches on its longer side.

    The weights load on first use, so a run whose features are cached never needs them. They are no part of
    `state_dict`, so that it is the same before and after.
    """

    _placeholder: Tensor

    def __init__(self, config: Any, *, size: Size) -> None:
        super().__init__(config, size=size)
        natural = round(max(size) / PATCH)
        columns = config.columns or min(max(natural, _FEWEST_COLUMNS), _MOST_COLUMNS)
        scale = columns / max(size)
        self.grid = (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1))
        # It keeps the precision that `.to` asks for, until there are weights to cast.
        self.register_buffer("_placeholder", torch.empty(0), persistent=False)

    @abstractmethod
    def load(self) -> Any:
        """The frozen network."""

    @abstractmethod
    def tokens(self, images: Tensor) -> Tensor:
        """[N, special tokens + h · w, c] for normalised images."""

    @functools.cached_property
    def network(self) -> Any:
        return self.load().to(self._placeholder.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to`, `.cpu` and `.bfloat16` call. The network is no submodule, so they would miss it."""
        if "network" in vars(self):
            self.network._apply(fn)
        return super()._apply(fn, recurse)

    def forward(self, pixels: Tensor, cameras: Cameras, depth: Tensor | None = None) -> Tensor:
        rows, columns = self.grid
        images = pixels.flatten(0, 1).float()
        images = F.interpolate(images, (rows * PATCH, columns * PATCH), mode="bicubic", antialias=True)
        mean = images.new_tensor(_IMAGENET_MEAN).view(3, 1, 1)
        std = images.new_tensor(_IMAGENET_STD).view(3, 1, 1)
        images = (images.clamp(0, 1) - mean) / std
        self.network.to(images.device)
        tokens = self.tokens(images.to(self._placeholder.dtype)).float()
        return tokens[:, -rows * columns :].reshape(*pixels.shape[:2], rows, columns, -1)
