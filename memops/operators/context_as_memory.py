"""Context-as-Memory (arXiv 2506.03141): the history frames whose view overlaps the targets'."""

import math
from typing import Literal

import attrs
import torch
from torch import Tensor

from ..config import between
from ..geometry import project, unproject
from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens

TIE_BREAK = 1e-6
"""Of frames that cover the same, the newer wins even with no `recency`."""
METRES = 4.0
"""For `nearness`, moving this far counts as much as turning by 90°."""


@attrs.frozen
class ContextAsMemoryConfig:
    radius: float = between(8.0, 1e-3)
    """How far a camera sees, in metres."""
    points: int = between(512, 1, 10**5)
    """How many points in the targets' views measure overlap."""
    recency: float = between(0.2, 0)
    """The penalty for the oldest frame. It falls to 0 at the newest."""
    nearness: float = between(1.0, 0)
    """The penalty for a frame's distance from the targets in pose. A far camera covers much, but through walls."""
    near_to: Literal["any", "first"] = "any"
    """That distance is to the nearest target (`any`), or to the `first`."""
    distrust: float = between(1.0, 0)
    """The penalty for a generated frame. Without one, a long rollout copies its own copies."""


def _distance(history: Cameras, target: Cameras) -> Tensor:
    """Measure how far each frame [B, T] is in pose from its nearest target."""
    moved = (history.positions[:, :, None] - target.positions[:, None]).norm(dim=-1)
    turned = 1 - history.rotations[..., 2] @ target.rotations[..., 2].mT  # one less the cosine between the views
    return (moved / METRES + turned).amin(-1).float()


class ContextAsMemory(MemoryOperator):
    """Context-as-Memory: the newest frame, and those that cover most of what the targets will see.

    Source: arXiv 2506.03141. Its overlap test has unpublished thresholds, and fails for cameras on one spot. So, like
    WorldMem, we draw points in the targets' views, and greedily take the frame that sees most of those still uncovered.
    We add the penalties `distrust` and `nearness`; set both to 0 for the paper's rule.
    """

    Config = ContextAsMemoryConfig

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots = self.grid(embed)[0]
        if len(state) <= slots:
            return self.select(state, slice(None), embed)
        index = self.retrieve(state.cameras, target, slots, generator, observed=state.observed)
        return self.select(state, index, embed)

    @torch.no_grad()
    def retrieve(
        self, history: Cameras, target: Cameras, slots: int, generator: torch.Generator, observed: Tensor | None = None
    ) -> Tensor:
        """Ascending indices [B, slots], by greedy cover of points drawn in the targets' views."""
        count, config = len(history), self.config
        history, target = history.relative_to(target.take([0])), target.relative_to(target.take([0]))
        # Even in volume, as points drawn in a ball are, but none is wasted outside the view.
        per_target = math.ceil(config.points / len(target))
        draws = torch.rand(len(target), per_target, 3, generator=generator, device="cpu").double()
        depth = config.radius * draws[..., 2:] ** (1 / 3)
        points = target.positions[:, :, None] + depth * unproject(target, draws[..., :2])
        sees = project(history, points.flatten(1, 2)[:, None].float())[1].float()  # [B, T, points]

        batch = torch.arange(len(sees), device="cpu")
        age = torch.arange(count - 1, -1, -1, device="cpu") / count
        penalty = (config.recency * age + TIE_BREAK * age).repeat(len(sees), 1)
        penalty += config.nearness * _distance(history, target if config.near_to == "any" else target.take([0]))
        if observed is not None:
            penalty += config.distrust * ~observed.cpu()
        uncovered = torch.ones_like(sees[:, 0])
        picks = [torch.full_like(batch, count - 1)]
        while len(picks) < slots:
            # A covered point no longer counts, so a run of consecutive frames gives only one.
            penalty[batch, picks[-1]] = torch.inf
            uncovered = uncovered * (1 - sees[batch, picks[-1]])
            # When no unused frame sees what is left, start again: second views beat unrelated ones.
            useful = (sees @ uncovered[..., None])[..., 0].masked_fill(penalty.isinf(), 0).any(1, keepdim=True)
            uncovered = torch.where(useful, uncovered, 1.0)
            share = (sees @ uncovered[..., None])[..., 0] / uncovered.sum(1, keepdim=True)
            picks.append((share - penalty).argmax(1))
        return torch.stack(picks, 1).sort().values
