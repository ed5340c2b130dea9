"""The few-step sampler of Self-Forcing (arXiv 2506.08009) and the models that follow it."""

from collections.abc import Callable

import attrs
from torch import Tensor

from ..config import between
from ..errors import MemopsError
from ..nn.flow import TIMESTEPS, shifted


@attrs.frozen
class FewSteps:
    """Estimates the clean block, and mixes in fresh noise for the next level. There is no guidance."""

    steps: int = between(4, 1, 1000)
    """Denoising steps a block, at evenly spaced levels."""
    first_steps: int | None = between(None, 1, 1000)
    """The same for a video's first block, if it takes another number."""
    levels: tuple[float, ...] = between((), 1, TIMESTEPS)
    """Falling noise levels from 1,000, before the shift, in place of those of `steps`."""
    shift: float = between(5.0, 1e-3)
    """Above 1, more of the steps are at high noise."""

    def __attrs_post_init__(self) -> None:
        if list(self.levels) != sorted(self.levels, reverse=True):
            raise MemopsError(f"levels must fall, as in 1000,750,500,250, and not be {self.levels}")

    def sigmas(self, is_first: bool = False) -> list[float]:
        """List each step's share of noise."""
        steps = self.first_steps if is_first else None
        if self.levels and steps is None:
            return [shifted(level / TIMESTEPS, self.shift) for level in self.levels]
        steps = steps or self.steps
        return [shifted(1 - step / steps, self.shift) for step in range(steps)]


def estimates(velocity: Callable[[Tensor, float], Tensor], noise: Tensor, sigmas: list[float]) -> list[Tensor]:
    """Denoise with `velocity(latents, timestep)`, and return each step's clean estimate. `noise` has a row a step."""
    clean: list[Tensor] = []
    for sigma, fresh in zip(sigmas, noise, strict=True):
        noisy = clean[-1].lerp(fresh, sigma) if clean else fresh
        clean.append(noisy - sigma * velocity(noisy, TIMESTEPS * sigma).float())
    return clean
