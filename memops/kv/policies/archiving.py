"""What the policies that bring latents back by their cameras share."""

import attrs
import torch
from torch import Tensor

from ...config import between
from ...values import Cameras
from ..policy import CachePolicy, Latents
from ..views import Past

TURN_METRES = 3.0
"""A small turn of one radian changes a view about as much as moving this far."""
_DIGITS = 9
"""Distances are rounded, so that the poses' rounding never breaks a tie."""


def pose_distances(a: Cameras, b: Cameras) -> Tensor:
    """Measure how far each of the cameras `a` is from each of `b`, in metres [A, B]. Both are a batch of one."""
    moved = (a.positions[0, :, None] - b.positions[0]).norm(dim=-1)
    turned = (a.rotations[0, :, None, :, 2] - b.rotations[0, ..., 2]).norm(dim=-1)
    return (moved + TURN_METRES * turned).round(decimals=_DIGITS)


@attrs.frozen
class ArchiveConfig:
    archive: int = between(64, 0)
    """How many latents wait on the host, beyond those attended to. One of Wan2.1-1.3B's takes 288 MB at 480×832."""


class Archiving(CachePolicy):
    """A policy with a bounded archive on the host, which frees the views that others repeat."""

    needs_cameras = True

    def setup(self) -> None:
        self.archive = self.config.archive

    def keep(self, past: Past, chosen: list[int]) -> Latents:
        latents = past.latents.tolist()
        others = [place for place, latent in enumerate(latents) if latent not in chosen]
        if len(others) > self.archive:
            distances = pose_distances(past.cameras, past.cameras).fill_diagonal_(torch.inf)
            while len(others) > self.archive:
                nearest = distances.amin(1).tolist()
                repeat = min(reversed(others), key=nearest.__getitem__)  # the newer of a pair is likelier a copy
                others.remove(repeat)
                distances[:, repeat] = torch.inf
        return [latents[place] for place in others]
