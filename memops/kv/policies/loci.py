"""LOCI's view bank, which holds the earliest view in each direction."""

import math

import attrs
import torch
from torch import Tensor

from ...config import between
from ...errors import MemopsError
from ...geometry import project
from ...values import Cameras
from ..policy import CachePolicy, Latents
from ..views import Past

_DIRECTIONS = 4096
_PIN_STRIDE = 8


@attrs.frozen
class LociConfig:
    recent: int | None = between(None, 0)
    """How many newest latents stay. The default is the release's share of the budget, 8 of 29."""
    novelty: float = between(0.3, 0, 1)
    """The share of a latent's viewing directions that must be new for it to enter the bank."""
    radius: float = between(6.0, 0)
    """Cameras farther apart than this, in metres, do not cover each other's directions."""
    pins: int = between(0, 0)
    """How many of the latents 1, 9, 17, ... enter the bank for good. The paper has none, and the release 10."""


def _sphere(count: int) -> Tensor:
    """Spread directions [count, 3] evenly, along a spiral that turns by the golden angle."""
    steps = torch.arange(count, dtype=torch.float64, device="cpu")
    height, angle = 1 - (2 * steps + 1) / count, math.pi * (3 - math.sqrt(5)) * steps
    ring = (1 - height.square()).sqrt()
    return torch.stack([ring * angle.cos(), ring * angle.sin(), height], -1)


_SPHERE = _sphere(_DIRECTIONS)


class _Coverage:
    """Which directions each held latent sees, and which latents are near each other."""

    def __init__(self, latents: list[int], cameras: Cameras, radius: float) -> None:
        self.places = {latent: place for place, latent in enumerate(latents)}
        self.sees = project(cameras, cameras.positions[:, :, None] + _SPHERE)[1][0].numpy()
        self.near = ((cameras.positions[0, :, None] - cameras.positions[0]).norm(dim=-1) < radius).numpy()

    def covered(self, latent: int, others: list[int]) -> float:
        """Measure the share of a latent's directions that those of the `others` near it see too."""
        own = self.places[latent]
        neighbours = [self.places[other] for other in others if other != latent and self.near[own, self.places[other]]]
        return float((self.sees[neighbours].any(0) & self.sees[own]).sum() / max(self.sees[own].sum(), 1))


class Loci(CachePolicy):
    """The first latent, the newest, and a bank of those that looked in new directions, numbered without gaps.

    A latent is judged as it leaves the recent ones, and a full bank frees its most covered entry. Source:
    xiaji2021/LOCI (arXiv 2609.40222), whose cache is a budget of 29. Departure: every layer uses the bank, where
    half of LOCI's have a trained recurrent memory.
    """

    Config = LociConfig
    needs_cameras = True
    renumber = True

    def setup(self) -> None:
        self.recent = self.share(self.config.recent, 8 / 29)
        self.sink = self.share(None, 0, leaving=self.recent)
        self.room = self.budget - self.sink - self.recent
        if self.config.pins and self.config.pins >= self.room:
            raise MemopsError(f"loci: {self.config.pins} pins fill its bank of {self.room}. Raise the budget.")

    def choose(self, past: Past) -> Latents:
        held, first_recent = past.latents.tolist(), past.start - self.recent
        judged = min(past.state.get("judged", 0), first_recent)
        past.state["judged"] = first_recent
        sink = [latent for latent in held if latent < self.sink]
        bank = [latent for latent in held if self.sink <= latent < judged]
        leaving = [latent for latent in held if max(judged, self.sink) <= latent < first_recent]

        coverage = _Coverage(held, past.cameras, self.config.radius)
        pinned = range(1, 1 + _PIN_STRIDE * self.config.pins, _PIN_STRIDE)
        for latent in leaving:
            if latent in pinned or 1 - coverage.covered(latent, sink + bank) >= self.config.novelty:
                bank.append(latent)
            if len(bank) > self.room:
                covered = {entry: coverage.covered(entry, sink + bank) for entry in bank if entry not in pinned}
                bank.remove(max(reversed(covered), key=covered.__getitem__))
        return self.ends(past) + bank
