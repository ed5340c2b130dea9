"""How far away a keyframe's surfaces are, by stereo against its neighbours in time."""

import math

import torch
from torch import Tensor

from .warp import Warp, box_mean

_LEAST_COST = 0.003
"""Latents that differ by less than this, squared, match."""
_UNSEEN_COST = 0.02
"""The squared difference assumed where no neighbour sees a point."""
_FINE_WEIGHT, _COARSE_WEIGHT = 2.0, 5.0
_FINE_REACH, _COARSE_REACH = 1, 4
_NEAR_COST = 1.0
"""For each unit of inverse depth: without evidence, a surface is more likely far than near."""
_SLIGHT_EVIDENCE = 0.2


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
    cost = _FINE_WEIGHT * box_mean(cost, _FINE_REACH) + _COARSE_WEIGHT * box_mean(cost, _COARSE_REACH)
    belief = (-cost - _NEAR_COST * planes).softmax(1)
    mean = (belief * planes).sum(1, keepdim=True)
    variance = (belief * (planes - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, (variance + 1e-6).sqrt()], 1)
