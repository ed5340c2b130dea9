"""Camera motion and coarse depth from pixel values alone, with nothing to download."""

from collections.abc import Iterable

import attrs
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

from memops import Cameras, Estimate, Estimator
from memops.config import between

from ..data import video
from .photometric import GRID, NODES, Level, motions

_GAPS = (-1, 4, -4)


@attrs.frozen
class DirectConfig:
    width: int = between(96, 32, 1024)


def _prior() -> Tensor:
    """The quadratic penalty on a pair's twist, and on inverse depth less 1.

    The mean inverse depth is drawn to 1, which sets the scale. Planes are nearly free, and bends are not.
    Cameras seldom move up or down, and such a move looks much like a tilt.
    """
    units = torch.eye(NODES).view(-1, *GRID)
    bends = torch.cat([units.diff(n=2, dim=1).flatten(1), units.diff(n=2, dim=2).flatten(1)], 1)
    depth = 1e-6 * bends @ bends.T + 1e-7 * torch.eye(NODES) + 1e-3 / NODES
    return torch.block_diag(torch.tensor([0, 0, 0, 1e-3, 1, 1e-3]).diag(), depth).double()


def _system(level: Level, pairs: Tensor, motion: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    hessian, gradient = level.normal_equations(pairs, motion, nodes)
    offset, prior = F.pad(torch.cat([motion[:, :3, 3], nodes - 1], 1), (3, 0)), _prior()
    return hessian + prior + 1e-6 * torch.eye(6 + NODES), gradient + offset @ prior


def _apply(change: Tensor, poses: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    return motions(change[:, :6]) @ poses, (nodes + change[:, 6:]).clamp(0.05, 5)


def _chain(levels: list[Level], count: int) -> tuple[Tensor, Tensor]:
    """World-to-camera poses and nodes, from each frame and the next alone, coarse to fine."""
    pairs = torch.stack([torch.arange(count - 1), torch.arange(1, count)], 1)
    motion, nodes = levels[0].best_turn(pairs), torch.ones(count - 1, NODES, dtype=torch.float64)
    for level in levels:
        for _ in range(5):
            change = -torch.linalg.solve(*_system(level, pairs, motion, nodes))
            change[:, :6].clamp_(-0.1, 0.1)
            motion, nodes = _apply(change, motion, nodes)
    poses = [torch.eye(4, dtype=torch.float64)]
    for step in motion:
        poses.append(step @ poses[-1])
    return torch.stack(poses), torch.cat([nodes, nodes[-1:]])


def _adjust(level: Level, pairs: Tensor, poses: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """One step of bundle adjustment: all pairs at once, sharing each frame's pose and depth."""
    (first, second), size = pairs.T, 6 + NODES
    motion = poses[second] @ poses[first].inverse()
    hessian, gradient = _system(level, pairs, motion, nodes[first])
    # A pair's twist is the second frame's, less the first's carried through the motion.
    rotation, spread = motion[:, :3, :3], torch.zeros(len(pairs), size, size + 6, dtype=torch.float64)
    spread[:, :3, :3] = spread[:, 3:6, 3:6] = -rotation
    spread[:, 3:6, :3] = -torch.linalg.cross(motion[:, :3, 3:].expand(-1, 3, 3), rotation, dim=1)
    spread[:, 6:, 6:size], spread[:, :6, size:] = torch.eye(NODES), torch.eye(6)
    index = torch.cat([first[:, None] * size + torch.arange(size), second[:, None] * size + torch.arange(6)], 1)
    rows, columns = (x.flatten().numpy() for x in torch.broadcast_tensors(index[:, :, None], index[:, None]))
    matrix = sparse.csc_array(((spread.mT @ hessian @ spread).flatten().numpy(), (rows, columns)))
    vector = torch.bincount(index.flatten(), (gradient[:, None] @ spread).flatten())
    change = spsolve(matrix + 1e-9 * sparse.eye_array(len(vector), format="csc"), -vector.numpy(), "NATURAL")
    return _apply(torch.from_numpy(change).view(-1, size), poses, nodes)


class Direct(Estimator):
    """Photometric bundle adjustment with a coarse depth map a frame. It runs anywhere, and is no match for ViPE."""

    Config = DirectConfig

    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        small = []
        for frame in frames:
            scale = min(self.config.width / max(frame.shape[:2]), 1)
            small.append(video.resize(frame, (round(scale * len(frame)) or 1, round(scale * len(frame[0])) or 1)))
        images, count = torch.stack(small).permute(0, 3, 1, 2) / 255, len(small)
        coarse, middle, fine = (Level(images, intrinsics.float(), width) for width in (16, 32, self.config.width))
        poses, nodes = _chain([coarse, middle], count)
        # Slow motion shows better across several frames, as long as they still face the same way.
        pairs = torch.tensor(
            [
                (i, i + gap)
                for gap in (1, *_GAPS)
                for i in range(max(-gap, 0), count - max(gap, 0))
                if abs(gap) == 1 or poses[i, 2, :3] @ poses[i + gap, 2, :3] > 0.9
            ]
        )
        for level in [middle] * 3 + [fine] * 3:
            poses, nodes = _adjust(level, pairs, poses, nodes)
        depth = 1 / (nodes.float() @ middle.basis).view(-1, *middle.size)
        return Estimate(Cameras.from_c2w(poses[0] @ poses.inverse(), intrinsics), depth)
