"""Retrieval by pose, in its plainest form."""

import attrs
import torch

from ...config import between
from ..policy import Latents
from ..views import Past
from .archiving import ArchiveConfig, Archiving, pose_distances

ALIKE_METRES = 1.0
"""Two views closer than this in pose show nearly the same."""


@attrs.frozen
class CameraConfig(ArchiveConfig):
    spread: float = between(0.5, 0)
    """The penalty, in metres, for each chosen latent that shows nearly the same."""


class Camera(Archiving):
    """The newest latent, and those whose cameras are nearest to the block's, from an archive on the host.

    It is our own baseline, with no published source. Latents keep their own times.
    """

    Config = CameraConfig

    def choose(self, past: Past) -> Latents:
        cost = pose_distances(past.cameras, past.target).mean(1)
        places = [len(past) - 1]
        while len(places) < min(self.budget, len(past)):
            alike = pose_distances(past.cameras, past.cameras.take(places[-1:]))[:, 0] < ALIKE_METRES
            cost = cost + self.config.spread * alike
            cost[places[-1]] = torch.inf
            places.append(int(cost.argmin()))
        return past.latents[places]
