"""GIM-World's geometry loss (Eq. 11-14): from the memory alone, answer what a history camera saw."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import between
from ..errors import MemopsError
from ..geometry import cell_centres, rays
from ..interfaces import Evidence, Objective, Size
from ..nn.attention import attend
from ..nn.layers import CameraLinear, like, mlp
from ..values import Cameras


@attrs.frozen
class GeometryConfig:
    weight: float = between(0.05, 0)
    """The paper's λ."""
    head_width: int = between(256, 1)
    """The channels of the head that predicts the features."""
    heads: int = between(8, 1)
    """Its attention heads."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        q, k, v = (y.unflatten(-1, (self.heads, -1)) for y in (self.q(x), self.k(context), self.v(context)))
        return self.out(attend(q, k, v).flatten(2))


class Geometry(Objective):
    """GIM-World's loss: a head, queried by rays, predicts a teacher's features from the memory."""

    Config = GeometryConfig

    def __init__(self, config: GeometryConfig, *, width: int, grid: Size, channels: int) -> None:
        super().__init__(config, width=width, grid=grid, channels=channels)
        d, self.grid = config.head_width, grid
        if d % config.heads:
            raise MemopsError(f"geometry: head_width {d} does not split into {config.heads} heads")
        self.ray_mlp = nn.Sequential(CameraLinear(d, features=6), nn.GELU(), nn.Linear(d, d))
        self.grid_embedding = nn.Parameter(torch.zeros(grid[0] * grid[1], d))
        self.memory_proj = nn.Sequential(nn.Linear(width, d), nn.LayerNorm(d))
        self.norm_cross, self.norm_self, self.norm_ffn, self.norm_out = (nn.LayerNorm(d) for _ in range(4))
        self.cross_attention, self.self_attention = Attention(d, config.heads), Attention(d, config.heads)
        self.ffn = mlp(d, 4 * d, d)
        # Not zero, as in the release: the cosine of a zero vector has no useful gradient.
        self.out = nn.Linear(d, channels)

    def rays(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """[B, T, h · w, 6]: the origin and unit direction through each of the teacher's patches."""
        return torch.cat(rays(cameras.relative_to(origin), cell_centres(*self.grid)), -1)

    def predict(self, evidence: Evidence) -> Tensor:
        queries = self.rays(evidence.cameras, evidence.origin).flatten(0, 1)
        x = self.ray_mlp(queries) + self.grid_embedding  # Eq. 11
        memory = self.memory_proj(evidence.memory.values.to(self.grid_embedding))
        memory = memory.repeat_interleave(len(evidence.cameras), 0)
        x = x + self.cross_attention(self.norm_cross(x), memory)  # Eq. 12-13
        normed = self.norm_self(x)
        x = x + self.self_attention(normed, normed)
        x = x + self.ffn(self.norm_ffn(x))
        return self.out(self.norm_out(x)).float().view(*evidence.cameras.times.shape, *self.grid, -1)

    def forward(self, evidence: Evidence) -> Tensor:
        predicted = self.predict(evidence)
        assert evidence.features is not None
        wanted = like(evidence.features.detach(), predicted).reshape_as(predicted)
        return self.config.weight * (1 - F.cosine_similarity(predicted, wanted, dim=-1).mean())  # Eq. 14
