"""`noise`: the poses that the model gets jitter and drift, while the pictures follow the true ones."""

from collections.abc import Iterator

import attrs
import numpy as np
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops import Cameras
from memops.config import between

from ..base import ClipOptions
from ..clip import Clip
from .focus import focused
from .rendering import Rendering
from .world import RoomVariant

_JITTER_DEGREES, _JITTER_METRES = 1.0, 0.02
"""Standard deviations about and along each axis, drawn anew for every frame."""
_DRIFT_DEGREES, _DRIFT_METRES = 1.0, 0.02
"""Standard deviations of what each frame adds to the error in heading, and along each level axis."""
_EDGE_REACH, _EDGE_CONTRAST = 1 / 16, 0.08
"""A pixel is near an edge if a channel's share of the colour changes by this much within a 16th of the width."""


@attrs.frozen(slots=False)
class NoiseConfig:
    noise: float = between(1.0, 0, 100)
    """Multiplies every error. At 1, poses jitter by 1° and 2 cm, and drift by as much a frame."""


def perturbed(rng: np.random.Generator, cameras: Cameras, amount: float) -> Cameras:
    """Cameras as odometry would report them: each step is a little wrong, and later steps build on it."""
    count, positions = len(cameras), cameras.positions[0].numpy()
    heading = np.cumsum(amount * _DRIFT_DEGREES * rng.standard_normal(count))
    drift = Rotation.from_rotvec(np.outer(heading, [0, 1, 0]), degrees=True)
    steps = drift.apply(np.diff(positions, axis=0, prepend=positions[:1]))
    steps += amount * _DRIFT_METRES * rng.standard_normal((count, 3)) * [1, 0, 1]
    jitter = Rotation.from_rotvec(amount * _JITTER_DEGREES * rng.standard_normal((count, 3)), degrees=True)

    c2w = cameras.c2w[0].numpy().copy()
    c2w[:, :3, :3] = drift.as_matrix() @ c2w[:, :3, :3] @ jitter.as_matrix()
    c2w[:, :3, 3] = positions[0] + steps.cumsum(0) + amount * _JITTER_METRES * rng.standard_normal((count, 3))
    return Cameras.from_c2w(c2w, cameras.intrinsics)


def _near_edges(footage: Rendering, mark: int) -> Iterator[Tensor]:
    """Where a small error in pose shows. It does not depend on the errors that were drawn."""
    reach = max(round(_EDGE_REACH * footage.info.size[1]), 1)

    def largest(image: Tensor) -> Tensor:
        rows = F.max_pool2d(image, (1, 2 * reach + 1), stride=1, padding=(0, reach))
        return F.max_pool2d(rows, (2 * reach + 1, 1), stride=1, padding=(reach, 0))

    for frame in footage.frames(mark, footage.info.frames):
        # Shares of the colour, since the walls' grain changes brightness alone.
        image = F.normalize(frame.permute(2, 0, 1).float(), p=1, dim=0)
        yield (largest(image) + largest(-image)).amax(0) >= _EDGE_CONTRAST


class Noise(RoomVariant):
    """The very clips of `room`, with poor poses before the mark and after it."""

    Config = NoiseConfig
    task = "noise"
    question = "Does it need perfect poses? They jitter and drift here, and pixels near edges are scored."
    label = "built-in world: noise (not MIND)"

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        clip, _ = self.in_room(split, number, options)
        given = perturbed(self.random(split, number, options, "noise"), clip.cameras, self.config.noise)
        clip = attrs.evolve(clip, cameras=given, true_cameras=clip.cameras)
        return focused(clip, self.question, _near_edges)
