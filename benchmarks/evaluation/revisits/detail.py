"""The detail in a video's frames, and how alike two frames are in it when the camera is a little off."""

import functools
import math
from collections.abc import Iterable
from itertools import product

import attrs
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops.geometry import cell_centres
from memops.interfaces import Size

from ...datasets import video

Turn = tuple[float, float, float]
"""A rotation vector in degrees: about the camera's x (pitch), y (yaw) and z (roll)."""
_WIDTH = 64
"""Frames are compared at this width, so that a model's own resolution does not count."""
_FINE, _COARSE = 0.7, 2.0
"""Detail is the difference between two Gaussian blurs of these radii, in pixels."""
_SATURATION = 0.04
"""Larger contrasts are squashed, so that a frame's area counts, and not its few strongest edges."""
_TILE = 4
_RICH_TILE = 0.15
"""The mean square of detail at which a tile counts in full. Sharp footage has 0.15 to 0.5 over a whole frame."""
_SHARE_OF_THE_START = 0.8
_ENOUGH_COVER, _LEAST_COVER = 0.6, 0.1
_DEGREES_APART = 1.7
"""The most between two turns that are tried, which is about a pixel."""
_ROLLS = (-2 / 3, 0.0, 2 / 3)
"""As shares of the tolerance. A roll moves pixels less than a turn does, so fewer are tried."""


def _small_size(size: Size) -> Size:
    """Give the size at which frames of this shape are compared."""
    return max(2 * round(_WIDTH * size[0] / size[1] / 2), 8), _WIDTH


def _detail(frames: Iterable[Tensor], size: Size) -> Tensor:
    """Shrink uint8 frames [H, W, 3], and keep their edges and texture, as [N, 3, h, w] in (-1, 1)."""
    images = (torch.stack([video.resize(frame, size) for frame in frames]).permute(0, 3, 1, 2) / 255).numpy()
    fine, coarse = (ndimage.gaussian_filter(images, (0, 0, sigma, sigma)) for sigma in (_FINE, _COARSE))
    return torch.tanh(torch.from_numpy(fine - coarse) / _SATURATION).contiguous()


def _cover(detail: Tensor) -> Tensor:
    """Measure the share [N] of each frame's area that has detail [N, 3, h, w]."""
    tiles = F.avg_pool2d(detail.square().mean(1), _TILE, ceil_mode=True)
    return (tiles / _RICH_TILE).clamp_max(1).mean((1, 2))


@functools.lru_cache(maxsize=4)  # a run's clips mostly share one lens
def _grids(size: Size, lens: tuple[float, ...], turns: tuple[Turn, ...]) -> tuple[Tensor, Tensor]:
    focal, centre = torch.tensor(lens, device="cpu").chunk(2)
    rotations = torch.from_numpy(Rotation.from_rotvec(turns, degrees=True).as_matrix()).float()
    rays = F.pad((cell_centres(*size).float() - centre) / focal, (0, 1), value=1.0) @ rotations.mT
    grid = 2 * (rays[..., :2] / rays[..., 2:].clamp_min(1e-3) * focal + centre) - 1
    return grid, (grid.abs().amax(-1) < 1).float()


def turned(images: Tensor, lens: Tensor, turns: Iterable[Turn]) -> tuple[Tensor, Tensor]:
    """Redraw images [C, h, w] as if their camera had made each of K `turns`.

    Returns the new images [K, C, h · w], which are 0 outside the old view, and masks [K, h · w] of what is inside.
    """
    grid, inside = _grids((images.shape[1], images.shape[2]), tuple(lens.tolist()), tuple(turns))
    found = F.grid_sample(images[None], grid[None], padding_mode="border", align_corners=False)[0]
    return found.transpose(0, 1) * inside[:, None], inside


@attrs.frozen(eq=False)
class Detail:
    """The detail [F, 3, h, w] of a video's frames, without what they all share, such as a still picture or a logo.

    `sharpness` [F] is 1 for a frame with about as much detail as the start image, and falls to 0 as it blurs or fades.
    """

    frames: Tensor
    sharpness: Tensor
    lens: Tensor

    @classmethod
    def of(cls, frames: Iterable[Tensor], start: Tensor, lens: Tensor) -> "Detail":
        """Measure uint8 frames [H, W, 3]. `start` is the image that the model was given."""
        size = _small_size((start.shape[0], start.shape[1]))
        detail = _detail(frames, size)
        detail -= detail.mean(0)
        expected = (_SHARE_OF_THE_START * _cover(_detail([start], size))).clamp(_LEAST_COVER, _ENOUGH_COVER)
        return cls(detail, (_cover(detail) / expected).clamp_max(1), lens)

    def likeness(self, frame: int, tolerance: float) -> Tensor:
        """Compare one frame with every frame [F], each at the best turn within `tolerance` degrees about each axis.

        The likeness of a and b is 2 a·b / (a·a + b·b): 1 if they are equal, and near 0 if they are unrelated.
        """
        angles = torch.linspace(-tolerance, tolerance, 2 * math.ceil(tolerance / _DEGREES_APART) + 1).tolist()
        turns = product(angles, angles, [share * tolerance for share in _ROLLS])
        views, inside = turned(self.frames[frame], self.lens, turns)
        others = self.frames.flatten(2)
        shared = views.flatten(1) @ others.flatten(1).T
        total = views.square().sum((1, 2))[:, None] + inside @ others.square().sum(1).T
        return (2 * shared / total.clamp_min(1e-6)).amax(0)
