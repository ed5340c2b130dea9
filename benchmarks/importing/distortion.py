"""Undoes a lens's distortion, so that the frames are those of a pinhole camera."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import MemopsError
from memops.geometry import cell_centres
from memops.interfaces import Size

from ..datasets.formats.trajectory import Poses

_UNSEEN_PIXELS = 0.05
_ZOOMS = torch.linspace(1, 2, 201, dtype=torch.float64)
_ALONG = torch.linspace(0, 1, 17, dtype=torch.float64)
_BORDER = torch.cartesian_prod(_ALONG, _ALONG)
_BORDER = _BORDER[((_BORDER == 0) | (_BORDER == 1)).any(1)]


@attrs.frozen
class Distortion:
    """A normalised `lens` with its `coefficients`. The pinhole that replaces it has `zoom` times its focal length."""

    lens: tuple[float, ...]
    coefficients: tuple[float, ...]

    def seen_at(self, places: Tensor, zoom: Tensor | float) -> Tensor:
        """Find where the distorted frame shows the pinhole's `places` [..., 2]. Both are shares of the frame."""
        from kornia.geometry.calibration import distort_points  # slow to import, and seldom needed

        focal, centre = torch.tensor(self.lens, dtype=torch.float64).split(2)
        *opencv, r8 = self.coefficients
        rays = (places - centre) / (focal * zoom)
        bent = distort_points(rays.reshape(-1, 2), torch.eye(3).double(), torch.tensor(opencv, dtype=torch.float64))
        return (bent.view_as(rays) + r8 * rays * rays.square().sum(-1, keepdim=True) ** 4) * focal + centre

    def is_visible(self, size: Size) -> bool:
        shifts = (self.seen_at(_BORDER, 1.0) - _BORDER) * torch.tensor(size[::-1])
        return bool(shifts.abs().max() > _UNSEEN_PIXELS)

    def least_zoom(self, where: Path | None) -> float:
        """Find the widest pinhole that has no empty pixel, and in which the distortion does not fold back."""
        seen = self.seen_at(_BORDER, _ZOOMS[:, None, None])
        is_full = ((seen - 0.5).abs() <= 0.5 + 1e-9).all(-1).all(-1)
        radii = (seen - torch.tensor(self.lens[2:])).norm(dim=-1)
        fitting = _ZOOMS[:-1][is_full[:-1] & (radii.diff(dim=0) < 0).all(-1)]
        if not len(fitting):
            raise MemopsError(f"{where}: its distortion is too strong to undo. Undistort the frames, and give --fov.")
        return float(fitting[0])


@functools.lru_cache(maxsize=2)
def _grid(distortion: Distortion, zoom: float, size: Size) -> Tensor:
    return (2 * distortion.seen_at(cell_centres(*size).double(), zoom) - 1).view(1, *size, 2).float()


@attrs.frozen(eq=False)
class Undistortion:
    """For each frame, its distortion and the zoom of its pinhole."""

    warps: list[tuple[Distortion, float]]

    @classmethod
    def of(cls, poses: Poses, size: Size) -> "Undistortion | None":
        """Return None if no pixel would move."""
        if poses.intrinsics is None or poses.distortion is None or not poses.distortion.any():
            return None
        rows = zip(poses.intrinsics.tolist(), poses.distortion.tolist())
        distortions = [Distortion(tuple(lens), tuple(coefficients)) for lens, coefficients in rows]
        if not any(distortion.is_visible(size) for distortion in set(distortions)):
            return None
        zooms = {distortion: distortion.least_zoom(poses.lens_file) for distortion in set(distortions)}
        return cls([(distortion, zooms[distortion]) for distortion in distortions])

    @property
    def intrinsics(self) -> np.ndarray:
        """[T, 4], of the pinholes."""
        return np.array([np.multiply(distortion.lens, [zoom, zoom, 1, 1]) for distortion, zoom in self.warps])

    def _sampled(self, images: Iterable[Tensor], mode: str) -> Iterator[Tensor]:
        for number, image in enumerate(images):
            grid = _grid(*self.warps[number], tuple(image.shape[1:]))
            yield F.grid_sample(image[None].float(), grid, mode, "border", align_corners=False)[0]

    def frames(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Undistort uint8 frames [H, W, 3]."""
        for image in self._sampled((frame.permute(2, 0, 1) for frame in frames), "bicubic"):
            yield image.permute(1, 2, 0).round().clamp(0, 255).byte().contiguous()

    def depth(self, maps: Iterable[Tensor]) -> Iterator[Tensor]:
        """Undistort maps [h, w], never blending a near surface with a far one."""
        return (image[0] for image in self._sampled((values[None] for values in maps), "nearest"))
