"""`light`: the camera's exposure and white balance drift and flicker, so one surface has many colours."""

import math

import attrs
import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from memops import Cameras
from memops.config import between
from memops.interfaces import Size

from ..base import ClipOptions
from ..clip import Clip
from .rendering import Scene
from .world import RoomVariant

_EFFECTS = np.array([[1, 1, 1], [1, 0, -1]])
"""What exposure, and then white balance, add to the logarithms of red, green and blue."""
_DRIFT, _FLICKER = np.array([0.2, 0.08]), np.array([0.08, 0.02])
"""Standard deviations of exposure and of white balance: slowly wandering, and drawn anew for every frame."""
_DRIFT_FRAMES = 32
"""The drift's time constant."""


@attrs.frozen(slots=False)
class LightConfig:
    light: float = between(1.0, 0, 10)
    """Multiplies every change. At 1, exposure drifts by 20% and flickers by 8%, and white balance by 8% and 2%."""


def _gains(rng: np.random.Generator, context: int, future: int, amount: float) -> Tensor:
    """Draw each frame's factors [F, 3] for red, green and blue.

    From the mark on, the light stays where its drift ended: later changes would be errors that no memory could avoid.
    """
    kept = math.exp(-1 / _DRIFT_FRAMES)
    shocks = rng.standard_normal((context, 2))
    shocks[1:] *= math.sqrt(1 - kept**2)  # so that the drift's variance is 1 at every frame
    drift = _DRIFT * lfilter([1], [1, -kept], shocks, axis=0)
    flicker = _FLICKER * rng.standard_normal((context, 2))
    settings = np.concatenate([drift + flicker, drift[-1:].repeat(future, axis=0)])
    return torch.from_numpy(np.exp(amount * settings @ _EFFECTS)).float()


@attrs.frozen(eq=False)
class Exposed:
    """A scene whose colours are multiplied by each frame's `gains` [F, 3], and clipped at white."""

    scene: Scene
    gains: Tensor

    def render(self, cameras: Cameras, size: Size, walker: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pixels, depth = self.scene.render(cameras, size, walker)
        gains = self.gains[cameras.times[0].long(), None, None]
        return (pixels * gains).round().clamp_max(255).byte(), depth


class Light(RoomVariant):
    """The very clips of `room`, filmed with an exposure and a white balance that drift and flicker."""

    Config = LightConfig
    task = "light"
    question = "Does it know a surface in another light? Exposure drifts and flickers; all that was seen is scored."
    label = "built-in world: light (not MIND)"

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        clip, footage = self.in_room(split, number, options)
        rng = self.random(split, number, options, "light")
        gains = _gains(rng, clip.mark, len(clip) - clip.mark, self.config.light)
        return self.refilmed(clip, footage, Exposed(footage.scene, gains), self.config.light)
