"""Geometry Forcing (arXiv 2507.07982), as its paper states it."""

import attrs
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..config import between
from ..errors import MemopsError
from ..interfaces import Evidence, Objective, Size
from ..nn.layers import like, mlp


@attrs.frozen
class GeometryForcingConfig:
    angular: float = between(0.5, 0)
    """The weight of the cosine term."""
    scale: float = between(0.05, 0)
    """The weight of the term that restores the features' lengths."""
    depth: float = between(0.5, 0, 1)
    """Which layer is aligned, from 0 for the first to 1 for the last."""


class GeometryForcing(Objective):
    """Aligns a middle layer of the backbone with the teacher's features of the targets."""

    Config = GeometryForcingConfig
    frames = "target"

    def __init__(self, config: GeometryForcingConfig, *, width: int, grid: Size, channels: int) -> None:
        super().__init__(config, width=width, grid=grid, channels=channels)
        self.grid = grid
        self.project, self.rescale = mlp(width, 2 * width, channels), mlp(channels, 2 * width, channels)

    def forward(self, evidence: Evidence) -> Tensor:
        if not evidence.activations:
            raise MemopsError("geometry-forcing needs activations: the backbone's denoise must fill `taps`")
        hidden = evidence.activations[int(self.config.depth * (len(evidence.activations) - 1))]
        hidden = F.interpolate(rearrange(hidden, "b t h w d -> (b t) d h w"), self.grid, mode="bilinear")
        weight = self.project.get_parameter("0.weight")
        projected = self.project(hidden.movedim(1, -1).to(weight)).float()
        assert evidence.features is not None
        wanted = like(evidence.features.detach(), projected).flatten(0, 1)
        angular = -F.cosine_similarity(projected, wanted, dim=-1).mean()
        # The mean is over channels too, so that the weight means the same for teachers of any width.
        rescaled = self.rescale(F.normalize(projected, dim=-1).to(weight))
        scale = F.mse_loss(rescaled.float(), wanted)
        return self.config.angular * angular + self.config.scale * scale
