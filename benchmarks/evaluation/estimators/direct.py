"""Camera motion and coarse depth from pixel values alone, with nothing to download."""

import functools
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
_PAIRS_AT_ONCE = 12
"""More would leave a CPU's cache, and be slower."""
_FIRST_PITCHES, _FIRST_YAWS = (0.0, -8.0, 8.0), tuple(range(-30, 31, 5))
"""The turns that are tried first, in degrees."""
_NEAREST = 0.05
_IN_VIEW = 0.97
_PIXEL_NOISE = 0.005
_EDGE_BLUR = 0.3
"""How unsure an edge's place is, in pixels."""
_LONGEST_STEP = 0.1
_PRIOR = (0.0, 0.0, 0.0, 1e-3, 1.0, 1e-3, *[1e-5] * _NODES)
"""Depth is drawn to 1, which fixes the scale, and translation to 0, so that a turn is not taken for it.

Cameras seldom move up or down, and such a move looks much like a tilt.
"""


@attrs.frozen
class DirectConfig:
    width: int = between(64, 32, 1024)
    """Frames are scaled to this many pixels on their longer side."""


def _rotations(vectors: Tensor) -> Tensor:
    return torch.from_numpy(Rotation.from_rotvec(vectors.double().numpy()).as_matrix()).float()


@functools.lru_cache(maxsize=16)
def _nodes_to_pixels(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Bilinear weights [nodes, P], and their products in pairs [P, nodes²]."""
    units = torch.eye(_NODES).view(-1, 1, *_GRID)
    basis = F.interpolate(units, (height, width), mode="bilinear", align_corners=True).flatten(1)
    return basis, (basis[:, None] * basis).flatten(0, 1).T.contiguous()


class _Level:
    """N pairs of frames at one size. The point at inverse depth ρ on one's ray r is at R r + ρ t in the next."""

    def __init__(self, first: Tensor, second: Tensor, lens: Tensor, reduction: int) -> None:
        if reduction > 1:
            first, second = (F.avg_pool2d(x, reduction, ceil_mode=True) for x in (first, second))
        height, width = first.shape[2:]
        down, across = torch.gradient(second, dim=(2, 3))
        self.first = first.flatten(2)
        self.second = torch.cat([second, across * (width * lens[0]), down * (height * lens[1])], 1)
        self.rays = F.pad((cell_centres(height, width).float() - lens[2:]) / lens[:2], (0, 1), value=1.0).T
        self.lens = lens[:, None]
        self.basis, self.basis_pairs = _nodes_to_pixels(height, width)
        self.blur = (_EDGE_BLUR / (width * float(lens[0]))) ** 2

    def _project(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of points [N, 3, P]: image-plane coordinates [N, 2, P], `grid_sample`'s [N, P, 2], and which are in view."""
        plane = points[:, :2] / points[:, 2:].clamp_min(_NEAREST)
        grid = torch.addcmul(2 * self.lens[2:] - 1, plane, 2 * self.lens[:2])
        return plane, grid.mT, grid.abs().amax(1) < _IN_VIEW

    def search(self) -> Tensor:
        """The best of a few turns, as [N, 3, 3]. Ties go to the smaller."""
        turns = torch.tensor([(pitch, yaw, 0) for pitch in _FIRST_PITCHES for yaw in _FIRST_YAWS]).deg2rad()
        options = _rotations(turns)
        _, grid, inside = self._project(options @ self.rays)
        colours = self.second[:, :3].flatten(0, 1)[None]  # a turn moves all frames alike, so they go as channels
        found = F.grid_sample(colours, grid[None], padding_mode="border", align_corners=False)
        difference = (found[0].unflatten(0, (-1, 3)) - self.first[:, :, None]).abs().sum(1)
        cost = (difference * inside).sum(2) / inside.sum(1).clamp_min(1)
        return options[((cost + 1e-3) * (1 + turns.norm(dim=1))).argmin(1)]

    def _normal_equations(self, rotation: Tensor, move: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The Hessian [N, 6 + nodes, 6 + nodes] and gradient of the error, in rotation, translation and depth."""
        inverse = nodes @ self.basis
        points = torch.addcmul(rotation @ self.rays, move[..., None], inverse[:, None])
        plane, grid, inside = self._project(points)
        found = F.grid_sample(self.second, grid[:, None], padding_mode="border", align_corners=False)[:, :, 0]
        residual, gx, gy = found[:, :3] - self.first, found[:, 3:6], found[:, 6:]
        products = [(a * b).sum(1) for a, b in ((gx, gx), (gx, gy), (gy, gy), (gx, residual), (gy, residual))]
        # An edge is no surer of its place than a faint slope, and a large residual is probably an occlusion.
        noise = _PIXEL_NOISE**2 + self.blur * (products[0] + products[2]) + residual.square().sum(1)
        weight = inside / noise * (self.blur / len(inside[0]))
        xx, xy, yy, rx, ry = ((product * weight)[:, None] for product in products)

        # How each pixel moves in x and in y with the rotation and the translation, and then with its own depth.
        (x, y), near = plane.unbind(1), 1 / points[:, 2].clamp_min(_NEAREST)
        zero, slide = torch.zeros_like(x), inverse * near
        along = (move[:, :2, None] - plane * move[:, 2:, None]) * near[:, None]
        jx = torch.stack([-x * y, 1 + x * x, -y, slide, zero, -x * slide, along[:, 0]], 1)
        jy = torch.stack([-1 - y * y, x * y, x, zero, slide, -y * slide, along[:, 1]], 1)
        wx, wy = torch.addcmul(xx * jx, xy, jy), torch.addcmul(xy * jx, yy, jy)

        pose = (wx @ jx.mT + wy @ jy.mT)[:, :6, :6]
        with_depth = torch.addcmul(wx * jx[:, 6:], wy, jy[:, 6:])
        mixed = with_depth[:, :6] @ self.basis.T
        depth = (with_depth[:, 6] @ self.basis_pairs).view(-1, _NODES, _NODES)
        hessian = torch.cat([torch.cat([pose, mixed], 2), torch.cat([mixed.mT, depth], 2)], 1)
        slopes = torch.addcmul(jx * rx, jy, ry)
        return hessian, torch.cat([slopes[:, :6].sum(2), slopes[:, 6] @ self.basis.T], 1)

    def step(self, rotation: Tensor, move: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hessian, gradient = self._normal_equations(rotation, move, nodes)
        prior = torch.tensor(_PRIOR)
        offset = torch.cat([0 * move, move, nodes - 1], 1)
        change = -torch.linalg.solve(hessian + (prior + 1e-6).diag(), gradient + prior * offset)
        turn = _rotations(change[:, :3].clamp(-_LONGEST_STEP, _LONGEST_STEP))
        move = (turn @ move[..., None])[..., 0] + change[:, 3:6].clamp(-_LONGEST_STEP, _LONGEST_STEP)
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
        images = torch.stack(small).permute(0, 3, 1, 2).contiguous() / 255
        partners = torch.cat([images[1:], images[-2:][:1]])  # the last frame looks back for its depth
        pairs = zip(images.split(_PAIRS_AT_ONCE), partners.split(_PAIRS_AT_ONCE))
        parts = [_align(first, second, intrinsics.float()) for first, second in pairs]
        steps, depth = (torch.cat(part) for part in zip(*parts))
        c2w = [torch.eye(4, dtype=torch.float64)]
        for step in steps[:-1]:
            c2w.append(c2w[-1] @ step)
        return Estimate(Cameras.from_c2w(torch.stack(c2w), intrinsics), depth)
