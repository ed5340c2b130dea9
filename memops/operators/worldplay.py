"""WorldPlay (Tencent-Hunyuan/HY-WorldPlay): the first chunk, the newest frames, and one chunk found by overlap."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import between
from ..geometry import project, unproject
from ..interfaces import Embed, MemoryOperator
from ..values import Cameras, Frames, Tokens

_CHUNK_SHARE = 4 / 20
"""Of the budget. The original has chunks of 4 latents, in a memory of 20."""
_POINTS = 128
"""How many points in each target's view measure overlap."""
_LATTICE = (1 / _POINTS, 0.7548776662, 0.5698402910)
"""Steps whose multiples, modulo 1, fill a cube evenly. The last two come from the plastic number."""


@attrs.frozen
class WorldPlayConfig:
    radius: float = between(8.0, 1e-3)
    """How far a camera sees, in metres."""
    distrust: float = between(1.0, 0)
    """The penalty for a generated chunk. Without one, a long rollout copies its own copies."""


def overlap(views: Cameras, target: Cameras, radius: float) -> Tensor:
    """[B, T]: the share of a target's view within `radius` that each of T views has too, averaged over targets."""
    origin = target.take([0])  # float32 is exact enough only near the origin
    views, target = views.relative_to(origin), target.relative_to(origin)
    steps = torch.arange(_POINTS, device="cpu")[:, None] + 0.5
    cube = steps * torch.tensor(_LATTICE, dtype=torch.float64, device="cpu") % 1
    rays = unproject(target, cube[:, :2])
    lengths = rays.norm(dim=-1, keepdim=True)
    distances = radius * cube[:, 2:] ** (1 / 3)
    points = (target.positions[:, :, None] + distances * rays / lengths).flatten(1, 2).float()
    # Points are even over the image, and a pixel's solid angle falls with the cube of its ray's length.
    volumes = F.normalize(lengths[..., 0] ** -3, p=1, dim=-1).flatten(1)

    in_view = project(views, points[:, None])[1]
    in_range = torch.cdist(views.positions.float(), points) < radius
    return ((in_view & in_range) * volumes[:, None]).sum(-1) / len(target)


class WorldPlay(MemoryOperator):
    """WorldPlay: the first chunk, the newest frames, and the one other chunk that best overlaps the targets.

    Source: Tencent-Hunyuan/HY-WorldPlay, which keeps 4, 12 and 4 of 20 latents, in order of time. Departures:

    - A chunk is a fifth of the budget. With a budget of 2 the first chunk goes, and with 1 only the newest frame stays.
    - Overlap uses each camera's own lens and a lattice of points, in place of a 60°×35° view and random points.
    - The last candidate moves back until it is clear of the newest frames, so the budget is always filled.
    - `distrust` counts against a generated chunk.
    """

    Config = WorldPlayConfig

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots = self.grid(embed)[0]
        if len(state) <= slots or slots == 1:
            return self.select(state, slice(-slots, None), embed)
        with torch.autocast("cpu", enabled=False):
            index = self.retrieve(state.cameras, state.observed.cpu(), target, slots)
        return self.select(state, index, embed)

    def retrieve(self, history: Cameras, observed: Tensor, target: Cameras, slots: int) -> Tensor:
        """Ascending indices [B, slots] into a history that is longer than `slots`."""
        chunk = max(round(_CHUNK_SHARE * slots), 1)
        first = chunk if slots > 2 else 0
        window_start = len(history) - (slots - first - chunk)

        # The last candidate moves back, so that it does not reach into the window.
        starts = torch.arange(first, window_start, chunk, device="cpu").clamp_max(window_start - chunk)
        probes = sorted({0, chunk // 2})
        overlaps = [overlap(history.take(starts + probe), target, self.config.radius) for probe in probes]
        scores = torch.stack(overlaps).mean(0) - self.config.distrust * ~observed[:, starts]
        best = starts[scores.argmax(1)]

        frames = torch.arange(len(history), device="cpu").expand(len(best), -1)
        return torch.cat([frames[:, :first], best[:, None] + frames[:, :chunk], frames[:, window_start:]], 1)
