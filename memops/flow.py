"""Flow matching: noise levels, and the sampler."""

import math
from collections.abc import Callable
from typing import TypeVar

import attrs
import torch
from torch import Tensor

from .config import between

Level = TypeVar("Level", float, Tensor)


@attrs.frozen
class Sampler:
    """Second-order midpoint DPM-Solver++, from pure noise."""

    steps: int = between(50, 1, 1000)
    shift: float = between(5.0, 1e-3)
    guidance: float = 1.0
    integer_timesteps: bool = False

    def sigma(self, u: Level) -> Level:
        """The noise level at `u` in [0, 1]. The shift spends more of the range on high noise."""
        return self.shift * u / (1 + (self.shift - 1) * u)

    def sigmas(self) -> list[float]:
        return [self.sigma(1 - i / self.steps) for i in range(self.steps + 1)]

    def timestep(self, sigma: Tensor) -> Tensor:
        return ((1000 * sigma).floor() if self.integer_timesteps else 1000 * sigma).float()

    def sample(self, velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor) -> Tensor:
        """Integrate `velocity(z, timestep [B])` from `noise` to clean latents."""
        z, sigmas, previous = noise, self.sigmas(), noise
        for i in range(self.steps):
            level = torch.full((len(z),), sigmas[i], dtype=torch.float64)
            clean = estimate = z - sigmas[i] * velocity(z, self.timestep(level).to(z.device)).float()
            if 2 <= i < self.steps - 1:  # the log signal-to-noise ratio is infinite at both ends
                before, now, after = (math.log((1 - s) / s) for s in sigmas[i - 1 : i + 2])
                estimate = clean + 0.5 * (clean - previous) * (after - now) / (now - before)
            z, previous = torch.lerp(estimate, z, sigmas[i + 1] / sigmas[i]), clean
        return z
