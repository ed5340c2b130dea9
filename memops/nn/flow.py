"""Flow matching: noise levels, and the sampler."""

import math
from collections.abc import Callable
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from ..config import between
from .transfer import upload

Level = TypeVar("Level", float, Tensor)
TIMESTEPS = 1000
"""The timestep of pure noise."""


def shifted(level: Level, shift: float) -> Level:
    """A noise level in [0, 1], moved towards 1 by a shift above 1. Two shifts in turn are one by their product."""
    return shift * level / (1 + (shift - 1) * level)


@attrs.frozen
class Sampler:
    """Second-order midpoint DPM-Solver++, from pure noise."""

    steps: int = between(50, 1, 1000)
    """Denoising steps a chunk."""
    shift: float = between(5.0, 1e-3)
    """Above 1, more of the steps are at high noise."""
    guidance: float = 1.0
    """The scale of guidance by the caption; 1 is off."""
    integer_timesteps: bool = False
    """Round timesteps down, as the GIM-World release does."""

    def sigma(self, u: Level) -> Level:
        """The noise level at `u` in [0, 1]. The shift spends more of the range on high noise."""
        return shifted(u, self.shift)

    def sigmas(self) -> list[float]:
        return [self.sigma(1 - i / self.steps) for i in range(self.steps + 1)]

    def timestep(self, sigma: Tensor) -> Tensor:
        timestep = TIMESTEPS * sigma
        return (timestep.floor() if self.integer_timesteps else timestep).float()

    def sample(self, velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor) -> Tensor:
        """Integrate `velocity(z, timestep [B])` from `noise` to clean latents."""
        z, sigmas, previous = noise, self.sigmas(), noise
        timesteps = upload(self.timestep(torch.tensor(sigmas, dtype=torch.float64, device="cpu")), z.device)
        for i in range(self.steps):
            clean = z - sigmas[i] * velocity(z, timesteps[i].repeat(len(z))).float()
            estimate = clean
            if 2 <= i < self.steps - 1:  # the log signal-to-noise ratio is infinite at both ends
                before, now, after = (math.log((1 - s) / s) for s in sigmas[i - 1 : i + 2])
                estimate = clean + 0.5 * (clean - previous) * (after - now) / (now - before)
            z, previous = torch.lerp(estimate, z, sigmas[i + 1] / sigmas[i]), clean
        return z
