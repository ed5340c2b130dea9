"""Camera motion and coarse depth from pixel values alone, with nothing to download."""

from collections.abc import Iterable

import attrs
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops import Cameras, Estimate, Estimator
from memops.config import between
from memops.geometry import cell_centres

from ...datasets import video

_GRID = (3, 4)
_NODES = _GRID[0] * _GRID[1]
_STEPS = {4: 6, 2: 5, 1: 2}
"""Gauss-Newton steps at each reduction of the frame."""


@attrs.frozen
class DirectConfig:
    width: int = between(64, 32, 1024)


def _rotations(vectors: Tensor) -> Tensor:
    return torch.from_numpy(Rotation.from_rotvec(vectors.double().numpy()).as_matrix()).float()


def _nodes_to_pixels(height: int, width: int) -> Tensor:
    """[nodes, P]: bilinear weights."""
    units = torch.eye(_NODES).view(-1, 1, *_GRID)
    return F.interpolate(units, (height, width), mode="bilinear", align_corners=True).flatten(1)


class _Level:
    """N pairs of frames at one size. The point at inverse depth ρ on one's ray r is at R r + ρ t in the next."""

    def __init__(self, first: Tensor, second: Tensor, lens: Tensor, reduction: int) -> None:
        first, second = (F.avg_pool2d(x, reduction, ceil_mode=True) for x in (first, second))
        height, width = first.shape[2:]
        down, across = torch.gradient(second, dim=(2, 3))
        self.first = first.flatten(2)
        self.second = torch.cat([second, across * width * lens[0], down * height * lens[1]], 1)
        self.rays = F.pad((cell_centres(height, width).float() - lens[2:]) / lens[:2], (0, 1), value=1.0).T
        self.lens, self.basis = lens, _nodes_to_pixels(height, width)
        self.blur = (0.3 / (width * float(lens[0]))) ** 2

    def _look(self, points: Tensor, channels: int) -> tuple[Tensor, Tensor, Tensor]:
        """The second frame at points [N, 3, P], their image-plane coordinates, and whether they are in view."""
        plane = points[:, :2] / points[:, 2:].clamp_min(0.05)
        grid = 2 * (plane.mT * self.lens[:2] + self.lens[2:]) - 1
        found = F.grid_sample(self.second[:, :channels], grid[:, None], padding_mode="border", align_corners=False)
        return found[:, :, 0], plane, grid.abs().amax(-1) < 0.97

    def search(self) -> Tensor:
        """The best of a few turns, as [N, 3, 3]. Ties go to the smaller."""
        turns = torch.cartesian_prod(torch.tensor([0.0, -8, 8]), torch.arange(-30.0, 31, 5), torch.zeros(1)).deg2rad()
        options, costs = _rotations(turns), []
        for turn, rotation in zip(turns, options):
            found, _, inside = self._look((rotation @ self.rays).expand(len(self.first), -1, -1), 3)
            cost = ((found - self.first).abs().sum(1) * inside).sum(1) / inside.sum(1).clamp_min(1)
            costs.append((cost + 1e-3) * (1 + turn.norm()))
        return options[torch.stack(costs).argmin(0)]

    def step(self, rotation: Tensor, move: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inverse = nodes @ self.basis
        points = rotation @ self.rays + move[..., None] * inverse[:, None]
        found, plane, inside = self._look(points, 9)
        residual, gx, gy = found[:, :3] - self.first, found[:, 3:6], found[:, 6:]
        # An edge is no surer of its place than a faint slope, and a large residual is probably an occlusion.
        noise = 0.005**2 + self.blur * found[:, 3:].square().sum(1) + residual.square().sum(1)
        weight = inside / noise * (self.blur / len(inside[0]))

        # How each pixel moves in x and in y with the rotation, the translation and the depth nodes.
        (x, y), near = plane.unbind(1), 1 / points[:, 2].clamp_min(0.05)
        zero, slide = torch.zeros_like(x), inverse * near
        along = (move[:, :2, None] - plane * move[:, 2:, None]) * near[:, None]
        jx = torch.stack([-x * y, 1 + x * x, -y, slide, zero, -x * slide], 1)
        jy = torch.stack([-1 - y * y, x * y, x, zero, slide, -y * slide], 1)
        jx, jy = (torch.cat([j, along[:, i, None] * self.basis], 1) for i, j in enumerate((jx, jy)))
        xx, xy, yy, rx, ry = (
            ((a * b).sum(1) * weight)[:, None]
            for a, b in ((gx, gx), (gx, gy), (gy, gy), (gx, residual), (gy, residual))
        )
        hessian = (xx * jx + xy * jy) @ jx.mT + (xy * jx + yy * jy) @ jy.mT
        gradient = (jx @ rx.mT + jy @ ry.mT)[..., 0]

        # Depth is drawn to 1, which fixes the scale, and translation to 0, so that a turn is not taken for it.
        # Cameras seldom move up or down, and such a move looks much like a tilt.
        prior = torch.tensor([0.0] * 3 + [1e-3, 1, 1e-3] + [1e-5] * _NODES)
        offset = torch.cat([0 * move, move, nodes - 1], 1)
        change = -torch.linalg.solve(hessian + (prior + 1e-6).diag(), gradient + prior * offset)
        turn = _rotations(change[:, :3].clamp(-0.1, 0.1))
        move = (turn @ move[..., None])[..., 0] + change[:, 3:6].clamp(-0.1, 0.1)
        return turn @ rotation, move, (nodes + change[:, 6:]).clamp(0.1, 5)


def _align(first: Tensor, second: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
    """The second cameras in the frames of the first [N, 4, 4], and the first's depth [N, h, w], about 1."""
    levels = {reduction: _Level(first, second, lens, reduction) for reduction in _STEPS}
    rotation, move, nodes = levels[max(_STEPS)].search(), torch.zeros(len(first), 3), torch.ones(len(first), _NODES)
    for reduction, count in _STEPS.items():
        for _ in range(count):
            rotation, move, nodes = levels[reduction].step(rotation, move, nodes)
    mean = nodes.mean(1, keepdim=True)
    poses = torch.eye(4, dtype=torch.float64).repeat(len(first), 1, 1)
    poses[:, :3, :3], poses[:, :3, 3] = rotation, move * mean
    return poses.inverse(), (mean / (nodes @ levels[1].basis)).view(-1, *first.shape[2:])


class Direct(Estimator):
    """Aligns each frame with the next, coarse to fine. It takes the scene's mean depth to stay the same."""

    Config = DirectConfig

    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        small = []
        for frame in frames:
            scale = self.config.width / max(frame.shape[:2])
            small.append(video.resize(frame, (max(round(scale * len(frame)), 8), max(round(scale * len(frame[0])), 8))))
        images = torch.stack(small).permute(0, 3, 1, 2) / 255
        partners = torch.cat([images[1:], images[-2:][:1]])  # the last frame looks back for its depth
        parts = [_align(a, b, intrinsics.float()) for a, b in zip(images.split(12), partners.split(12))]
        steps, depth = (torch.cat(part) for part in zip(*parts))
        c2w = [torch.eye(4, dtype=torch.float64)]
        for step in steps[:-1]:
            c2w.append(c2w[-1] @ step)
        return Estimate(Cameras.from_c2w(torch.stack(c2w), intrinsics), depth)
