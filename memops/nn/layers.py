"""Small layers that memories, objectives and backbones share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..geometry import CAMERA_FEATURES
from ..values import Cameras
from .transfer import upload

DIRECTION, BEARING = slice(3, 6), slice(9, 12)
"""Where `ray_features` puts its two unit vectors."""
_LABEL_SCALE = 0.7
"""What is added to a whole frame's tokens starts about as large as they are."""


def without_autocast(tensor: Tensor) -> torch.autocast:
    """A context in which layers on this tensor's device compute in their own precision."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def like(tensor: Tensor, other: Tensor) -> Tensor:
    """Give `tensor` the device and type of `other`, as `to` does, without making the host wait for a GPU."""
    return upload(tensor, other.device, other.dtype)


class Recomputable(nn.Module):
    """Calls a function. It has no weights, and marks that call as one which training may recompute."""

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class CameraLinear(nn.Linear):
    """Projects camera features in float32 under any precision: bfloat16 cannot tell 10.00 m from 10.03.

    With `frequencies`, it also sees the sine and cosine of a ray's direction and bearing at each of them. A linear
    function of a direction changes too slowly for attention to tell neighbouring rays apart.
    """

    def __init__(self, width: int, features: int = CAMERA_FEATURES, frequencies: Sequence[float] = ()) -> None:
        waves = 2 * 6 * len(frequencies)
        super().__init__(features + waves, width)
        self.frequencies = tuple(frequencies)

    def _with_waves(self, features: Tensor) -> Tensor:
        vectors = torch.cat([features[..., DIRECTION], features[..., BEARING]], -1)
        angles = torch.cat([frequency * vectors for frequency in self.frequencies], -1)
        has_camera = vectors.any(-1, keepdim=True)  # all zero stands for no camera, and must stay so
        return torch.cat([features, angles.sin(), angles.cos() * has_camera], -1)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight
        features = upload(features, weight.device, torch.float32)
        with without_autocast(weight):
            if self.frequencies:
                features = self._with_waves(features)
            projected = F.linear(features, weight.float(), self.bias.float())
        return projected.to(weight.dtype)


class DistanceEmbedding(nn.Module):
    """Embeds exp(-distance / scale) at each of `scales`. No linear function of a ray says how near its camera is."""

    def __init__(self, width: int, scales: Sequence[float]) -> None:
        super().__init__()
        self.scales = tuple(scales)
        self.weight = nn.Parameter(_LABEL_SCALE * torch.randn(len(scales), width))

    def forward(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """[B, T, 1, 1, d], to add to each frame's tokens."""
        distance = (cameras.positions - origin.positions).norm(dim=-1, keepdim=True).float()
        nearness = (-distance / distance.new_tensor(self.scales)).exp()
        return (like(nearness, self.weight) @ self.weight)[:, :, None, None]


class GeneratedEmbedding(nn.Module):
    """One learned vector for generated frames, so that a memory can learn to trust them less.

    It starts at zero, so it changes nothing unless training shows generated frames.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, observed: Tensor) -> Tensor:
        """[B, T, 1, 1, d], to add to each frame's tokens. It is zero where `observed` [B, T] is true."""
        return like(~observed, self.weight)[..., None, None, None] * self.weight


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def default_heads(width: int) -> int:
    """Wan's heads of 128 channels where the width allows, and two heads otherwise."""
    return width // 128 if width >= 256 and width % 128 == 0 else 2
