"""How far away a keyframe's surfaces are, by stereo against its neighbours in time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .warp import Warp

_LEAST_COST = 0.003
"""Latents that differ by less than this, squared, match."""
_UNSEEN_COST, _SLIGHT_EVIDENCE = 0.02, 0.2
"""The squared difference assumed where no neighbour sees a point, and the share of a neighbour that it weighs."""
_FINE_WEIGHT, _COARSE_WEIGHT = 2.0, 5.0
FINE_REACH, COARSE_REACH = 1, 4
"""Costs are averaged within this many cells: near, to keep edges, and far, to fill blank walls."""
_NEAR_COST = 1.0
"""For each unit of inverse depth: without evidence, a surface is more likely far than near."""


def box_mean(maps: Tensor, reach: int) -> Tensor:
    """The mean of `maps` [..., H, W] within `reach` cells. Two matrix products are far faster than pooling."""

    def band(length: int) -> Tensor:
        places = torch.arange(length, device=maps.device)
        return F.normalize(((places[:, None] - places).abs() <= reach).to(maps), p=1)

    return band(maps.shape[-2]) @ maps @ band(maps.shape[-1]).T


def depth_logits(cost: Tensor, planes: Tensor, coarse_weight: float) -> Tensor:
    """The logits [N, D, H, W] of each of the inverse depths `planes`, from its `cost` at each cell."""
    cost = _FINE_WEIGHT * box_mean(cost, FINE_REACH) + coarse_weight * box_mean(cost, COARSE_REACH)
    return -cost - _NEAR_COST * planes


def estimate_depth(latents: Tensor, neighbours: Tensor, warp: Warp, planes: Tensor) -> Tensor:
    """The mean and standard deviation [N, 2, H, W] of the inverse depth of `latents` [N, C, H, W].

    `neighbours` is [N, M, C, H, W], and `planes` [1, D, 1, 1] has the inverse depths to try.
    """
    sights = warp.look(neighbours, planes)
    inside = sights.inside[:, :, 0]
    difference = (sights.values - latents[:, None, :, None]).square().mean(2)
    # Logarithms, so that a neighbour which sees something else at every depth has little say.
    cost = (inside * (difference + _LEAST_COST).log()).sum(1)
    cost = (cost + _SLIGHT_EVIDENCE * math.log(_UNSEEN_COST)) / (inside.sum(1) + _SLIGHT_EVIDENCE)
    belief = depth_logits(cost, planes, _COARSE_WEIGHT).softmax(1)
    mean = (belief * planes).sum(1, keepdim=True)
    variance = (belief * (planes - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, (variance + 1e-6).sqrt()], 1)
