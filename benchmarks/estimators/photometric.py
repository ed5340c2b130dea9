"""How well one frame matches another, under a motion and a coarse depth map."""

import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops.geometry import cell_centres

GRID = (4, 5)
NODES = GRID[0] * GRID[1]


def motions(twists: Tensor) -> Tensor:
    """[N, 4, 4] from a rotation vector and a translation [N, 6]."""
    matrices = torch.eye(4, dtype=torch.float64).repeat(len(twists), 1, 1)
    matrices[:, :3, :3] = torch.from_numpy(Rotation.from_rotvec(twists[:, :3].double().numpy()).as_matrix())
    matrices[:, :3, 3] = twists[:, 3:]
    return matrices


class Level:
    """A video at one size. `pairs` [N, 2] name a first and a second frame, and `motion` [N, 4, 4] takes points
    from the first's camera to the second's. `nodes` [N, NODES] are the first's inverse depths, on a grid.
    """

    def __init__(self, images: Tensor, lens: Tensor, width: int) -> None:
        scale = min(width / max(images.shape[2:]), 1)
        self.size = height, width = [max(round(n * scale), 4) for n in images.shape[2:]]
        images = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        down, across = torch.gradient(images, dim=(2, 3))
        self.maps = torch.cat([images, across * width * lens[0], down * height * lens[1]], 1)
        self.rays = F.pad((cell_centres(height, width).float() - lens[2:]) / lens[:2], (0, 1), value=1.0).T
        units = torch.eye(NODES).view(-1, 1, *GRID)
        self.basis = F.interpolate(units, self.size, mode="bilinear", align_corners=True).flatten(1)
        self.lens, self.blur = lens, (0.3 / (width * float(lens[0]))) ** 2

    def _compare(self, pairs: Tensor, points: Tensor, channels: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For points [N, 3, P]: residuals, the second frame's slopes, image-plane coordinates, and if in view."""
        plane = points[:, :2] / points[:, 2:].clamp_min(0.05)
        grid = 2 * (plane.mT * self.lens[:2] + self.lens[2:]) - 1
        second = self.maps[pairs[:, 1], :channels]
        found = F.grid_sample(second, grid[:, None], padding_mode="border", align_corners=False)[:, :, 0]
        return (
            found[:, :3] - self.maps[pairs[:, 0], :3].flatten(2),
            found[:, 3:],
            plane,
            grid.abs().amax(-1) < 0.97,
        )

    def best_turn(self, pairs: Tensor) -> Tensor:
        """The motion that fits best of a few turns on the spot. Ties go to the smaller."""
        turns = torch.cartesian_prod(torch.tensor([0.0, -8, 8]), torch.arange(-30.0, 31, 5)).deg2rad()
        options, costs = motions(F.pad(turns, (0, 4))), []
        for turn, option in zip(turns, options.float()):
            residual, _, _, inside = self._compare(pairs, (option[:3, :3] @ self.rays).expand(len(pairs), -1, -1), 3)
            cost = (residual.abs().sum(1) * inside).sum(1) / inside.sum(1).clamp_min(1)
            costs.append((cost + 1e-3) * (1 + turn.norm()))
        return options[torch.stack(costs).argmin(0)]

    def _normal_equations(self, pairs: Tensor, motion: Tensor, nodes: Tensor) -> Tensor:
        inverse, move = nodes @ self.basis, motion[:, :3, 3:]
        points = motion[:, :3, :3] @ self.rays + move * inverse[:, None]
        residual, slopes, plane, inside = self._compare(pairs, points, 9)
        # An edge is no surer of its place than a faint slope, and a large residual is probably an occlusion.
        noise = 0.005**2 + self.blur * slopes.square().sum(1) + 1.0 * residual.square().sum(1)
        weight = inside / noise * (self.blur / len(inside[0]))
        gx, gy = slopes.chunk(2, 1)
        products = ((gx, gx), (gx, gy), (gy, gy), (gx, residual), (gy, residual))
        xx, xy, yy, rx, ry = (((a * b).sum(1) * weight)[:, None] for a, b in products)

        # How each pixel moves, in x and in y, with the motion and with its own inverse depth.
        (x, y), near = plane.unbind(1), 1 / points[:, 2].clamp_min(0.05)
        zero, slide = torch.zeros_like(x), inverse * near
        dx, dy = ((move[:, :2] - plane * move[:, 2:]) * near[:, None]).unbind(1)
        jx = torch.stack([-x * y, 1 + x * x, -y, slide, zero, -x * slide, dx], 1)
        jy = torch.stack([-1 - y * y, x * y, x, zero, slide, -y * slide, dy], 1)
        wx, wy = torch.cat([xx * jx + xy * jy, rx], 1), torch.cat([xy * jx + yy * jy, ry], 1)
        of_motion, of_depth = jx[:, :6] @ wx.mT + jy[:, :6] @ wy.mT, dx[:, None] * wx + dy[:, None] * wy
        of_nodes = self.basis @ of_depth.mT
        top = torch.cat([of_motion[..., :6], of_nodes[..., :6].mT, of_motion[..., 7:]], 2)
        bottom = torch.cat([of_nodes[..., :6], (of_depth[:, 6:7] * self.basis) @ self.basis.T, of_nodes[..., 7:]], 2)
        return torch.cat([top, bottom], 1)

    def normal_equations(self, pairs: Tensor, motion: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Gauss-Newton's Hessian [N, n, n] and gradient [N, n], for a twist before `motion` and then the nodes."""
        group = max(2**15 // len(self.rays[0]), 1)
        parts = zip(pairs.split(group), motion.float().split(group), nodes.float().split(group))
        both = torch.cat([self._normal_equations(*part) for part in parts]).double()
        return both[..., :-1], both[..., -1]
