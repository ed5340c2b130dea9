"""The control `warp`: the nearest views, pasted on one plane that faces the camera. Nothing is trained.

A memory that does no better has shown no use of geometry. The constants were chosen on validation clips.
"""

from collections.abc import Callable, Iterator

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from memops import Cameras
from memops.geometry import cell_centres

from ..datasets import video

_VIEWS = 12
_USUAL_DEPTH = 4.0
_OCTAVES = torch.arange(-12, 17, device="cpu") / 4
"""The planes that are tried, in doublings of the usual depth: from 0.5 m to 64 m."""
_DOUBT = 0.04
"""The share that each doubling adds to a plane's error, so that a context which cannot tell gets the usual depth."""
_PROBES, _PROBE_SIZE = 8, (12, 16)
"""How many context frames the planes are tried on, and at what size."""
_TOO_SOON = 3
"""Frames this near a probe in time show almost the same at any depth, so they are not pasted on it."""
_SHIFT_FOR_60_DEGREES = 0.5
"""In choosing views, moving by this share of the plane's depth counts as much as that turn."""
_LEAST_SHIFT, _SHIFT_POWER = 0.05, 3
"""A view's weight falls with the cube of its camera's distance, in plane depths."""
_FORGETTING = 3.0
"""The oldest view's weight is e to this power less than the newest's, since a scene may change."""
_FEATHER = 0.03
"""The share of a view's side over which its weight fades at its border."""
_UNSEEN = 1e-6
"""The weight of a view that misses a pixel. Where all do, their borders are stretched over it."""


@attrs.frozen(eq=False)
class Views:
    """A clip's `cameras` in metres, and a reader of the uint8 frames [H, W, 3] before its `mark`."""

    cameras: Cameras
    mark: int
    frame: Callable[[int], Tensor]

    def _nearest(self, targets: np.ndarray, depth: float, count: int) -> np.ndarray:
        """Find the `count` context frames [T, count] that are nearest in pose to each target, the nearest first."""
        positions = self.cameras.positions[0] / (_SHIFT_FOR_60_DEGREES * depth)
        poses = torch.cat([positions, self.cameras.rotations[0, ..., 2]], 1).numpy()
        return KDTree(poses[: self.mark]).query(poses[targets], k=range(1, min(count, self.mark) + 1))[1]

    def _paste(self, target: int, sources: list[int], pictures: Tensor, depths: Tensor) -> Tensor:
        """Draw the target [D, 3, H, W] from the sources' `pictures` [V, H, W, 3], on a plane at each of `depths`."""
        size = pictures.shape[1:3]
        camera = self.cameras.take([target])
        views = self.cameras.take(sources).relative_to(camera)
        focal, centre = camera.intrinsics[0, 0].chunk(2)
        rays = F.pad((cell_centres(*size) - centre) / focal, (0, 1), value=1.0).T.float()  # [3, P]

        shifts = views.positions[0, :, None].float() / depths[:, None]  # [V, D, 3], in plane depths
        local = views.rotations[0, :, None].mT.float() @ (rays - shifts[..., None])  # [V, D, 3, P]
        focal, centre = views.intrinsics[0, :, None, :, None].float().chunk(2, 2)
        grid = 2 * (local[:, :, :2] / local[:, :, 2:].clamp_min(1e-6) * focal + centre) - 1
        colours = F.grid_sample(
            pictures.permute(0, 3, 1, 2).float(), grid.mT, padding_mode="border", align_corners=False
        )  # [V, 3, D, P]

        inside = torch.sigmoid((1 - grid.abs().amax(2)) / (2 * _FEATHER)) * (local[:, :, 2] > 0)
        nearness = (shifts.norm(dim=-1, keepdim=True) + _LEAST_SHIFT) ** -_SHIFT_POWER
        newness = (_FORGETTING * torch.tensor(sources, device="cpu") / self.mark).exp()
        weights = (inside + _UNSEEN) * nearness * newness[:, None, None]
        blended = (colours * weights[:, None]).sum(0) / weights.sum(0)
        return blended.transpose(0, 1).unflatten(2, size)

    def _thumbnails(self, frames: list[int]) -> Tensor:
        return torch.stack([video.resize(self.frame(number), _PROBE_SIZE) for number in frames])

    def plane_depth(self) -> float:
        """Find the depth at which frames of the context best predict one another."""
        depths = _USUAL_DEPTH * 2**_OCTAVES
        errors = torch.ones_like(depths)  # of one level of 255, below which planes differ by rounding
        probes = np.unique(np.linspace(0, self.mark - 1, _PROBES).astype(int))
        for probe, near in zip(probes.tolist(), self._nearest(probes, _USUAL_DEPTH, _VIEWS + 2 * _TOO_SOON + 1)):
            if sources := near[abs(near - probe) > _TOO_SOON][:_VIEWS].tolist():
                pasted = self._paste(probe, sources, self._thumbnails(sources), depths)
                errors += (pasted - self._thumbnails([probe]).permute(0, 3, 1, 2)).square().mean((1, 2, 3))
        return float(depths[(errors * (1 + _DOUBT * _OCTAVES.abs())).argmin()])

    def warped(self, count: int) -> Iterator[Tensor]:
        """Draw `count` uint8 frames [H, W, 3] from the mark on, holding only one frame's views at a time.

        Each blends the 12 context frames nearest in pose. Nearer and newer views weigh more. No codec is used.
        """
        depth = self.plane_depth()
        targets = np.arange(self.mark, self.mark + count)
        for target, sources in zip(targets.tolist(), self._nearest(targets, depth, _VIEWS).tolist()):
            pictures = torch.stack([self.frame(number) for number in sources])
            (pasted,) = self._paste(target, sources, pictures, torch.tensor([depth], device="cpu"))
            yield pasted.permute(1, 2, 0).round().byte().contiguous()
