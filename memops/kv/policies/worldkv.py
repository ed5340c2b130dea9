"""WorldKV's retrieval of whole blocks by their cameras."""

import attrs
import torch
from torch import Tensor

from ...config import between
from ..policy import Latents
from ..views import Past
from .archiving import ArchiveConfig, Archiving

_ROUNDING = 1e-9


@attrs.frozen
class WorldKVConfig(ArchiveConfig):
    sink: int | None = between(None, 0)
    """How many first latents stay. The default is an eighth of the budget."""
    recent: int | None = between(None, 0)
    """How many newest latents stay. The default is an eighth of the budget."""
    renumber: bool = False
    """Whether the sink and the retrieved blocks move up to the recent latents."""


def _of_largest(distances: Tensor) -> Tensor:
    return distances / distances.max().clamp_min(_ROUNDING)


class WorldKV(Archiving):
    """A sink, the newest latents, and the archived blocks whose mean pose is nearest to the next block's.

    Squared distance and angle count equally, each as a share of its largest value. Source: cvlab-kaist/WorldKV (arXiv
    2605.22718), whose example retrieves 18 latents beside 3 recent ones. Departures: the archive is bounded; its
    blocks are not compressed; a block is retrieved in part where the budget ends; and `renumber` moves the sink too.
    """

    Config = WorldKVConfig

    def setup(self) -> None:
        super().setup()
        self.recent = self.share(self.config.recent, 1 / 8)
        self.sink = self.share(self.config.sink, 1 / 8, leaving=self.recent + 1)
        self.renumber = self.config.renumber

    def choose(self, past: Past) -> Latents:
        ends = self.ends(past)
        archived = (past.latents >= self.sink) & (past.ages > self.recent)
        if not archived.any():
            return ends
        latents, poses = past.latents[archived], past.cameras.c2w[0, archived]
        _, blocks, sizes = (latents // past.block).unique(return_inverse=True, return_counts=True)
        means = poses.new_zeros(len(sizes), 4, 4).index_add_(0, blocks, poses) / sizes[:, None, None]
        target = past.target.c2w[0].mean(0)

        moved = (means[:, :3, 3] - target[:3, 3]).square().sum(1)
        trace = torch.einsum("kij,ij->k", means[:, :3, :3], target[:3, :3])
        turned = ((trace - 1) / 2).clamp(-1, 1).acos()
        distances = ((_of_largest(moved) + _of_largest(turned)) / _ROUNDING).round()
        nearest_first = latents[distances[blocks].argsort(stable=True)]
        return ends + nearest_first[: self.budget - len(ends)].tolist()
