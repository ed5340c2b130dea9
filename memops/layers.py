"""Small layers that memories, objectives and backbones share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .geometry import CAMERA_FEATURES


class CameraLinear(nn.Linear):
    """Projects camera features in float32 under any precision: bfloat16 cannot tell 10.00 m from 10.03."""

    def __init__(self, width: int, features: int = CAMERA_FEATURES) -> None:
        super().__init__(features, width)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight
        with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
            projected = F.linear(features.to(weight.device, torch.float32), weight.float(), self.bias.float())
        return projected.to(weight.dtype)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def default_heads(width: int) -> int:
    """Wan's heads of 128 channels where the width allows, and two heads otherwise."""
    return width // 128 if width >= 256 and width % 128 == 0 else 2
