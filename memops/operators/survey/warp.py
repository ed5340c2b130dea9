"""Looking up, in other views, the points along one camera's rays."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from ...geometry import cell_centres, unproject
from ...nn.layers import like
from ...values import Cameras

_EDGE, _EDGE_FADE = 1.04, 0.1
"""A view's picture spans ±1. Its weight fades to nothing over this much, up to that edge."""


@attrs.frozen(eq=False)
class Sights:
    """What S views show of D points on each ray. `values` is [N, S, C, D, H, W], and the others have C = 1."""

    values: Tensor
    inside: Tensor
    """From 0 to 1: whether the point is in the view's picture."""
    inverse: Tensor
    """The point's inverse depth in the view."""


@attrs.frozen(eq=False)
class Warp:
    """Where the rays of N cameras lie in S views each. The point at inverse depth ρ is at `far - ρ · parallax`."""

    far: Tensor
    parallax: Tensor

    @classmethod
    def between(cls, camera: Cameras, views: Cameras, maps: Tensor) -> "Warp":
        """For `camera` [N, 1] and `views` [N, S], at the size and on the device of `maps` [..., H, W]."""
        height, width = maps.shape[-2:]
        views, camera = views.relative_to(camera), camera.relative_to(camera)
        rays = like(unproject(camera, cell_centres(height, width)), maps)
        focal, centre = views.intrinsics.chunk(2, -1)
        lens = torch.diag_embed(F.pad(2 * focal, (0, 1), value=1.0))
        lens[..., :2, 2] = 2 * centre - 1
        to_picture = like(lens @ views.rotations.mT, maps)
        far = (to_picture @ rays.mT).unflatten(-1, (1, height, width))
        parallax = to_picture @ like(views.positions, maps)[..., None]
        return cls(far, parallax[..., None, None])

    def look(self, maps: Tensor, inverse: Tensor, mode: str = "bilinear") -> Sights:
        """The views' `maps` [N, S, C, H, W] at inverse depths [N or 1, D, H or 1, W or 1] along the rays."""
        inverse = inverse[:, None, None]
        x, y, z = (self.far - self.parallax * inverse).split(1, 2)
        scale = 1 / z.clamp_min(1e-4)  # a point behind a view lands far outside it
        x, y = x * scale, y * scale
        inside = ((_EDGE - torch.maximum(x.abs(), y.abs())) / _EDGE_FADE).clamp(0, 1) * (z > 0)
        grid = torch.stack([x, y], -1).clamp(-1, 1).flatten(0, 2).flatten(1, 2)
        values = F.grid_sample(maps.flatten(0, 1), grid, mode, padding_mode="border", align_corners=False)
        return Sights(values.view(*maps.shape[:3], *x.shape[3:]), inside, inverse * scale)
