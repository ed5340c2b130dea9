"""The Gaussian kernel over position, direction and time (Eq. 15), and its median bandwidths."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy.spatial.distance import cdist, pdist

from ..scale import usual_step

KernelName = Literal["chord", "up-angle"]
JITTER = 1e-4
"""Added to the kernel's diagonal."""
POSE_ERROR = 0.01
"""The default `pose_error`."""
REACH = 8.6
"""Frames this many time bandwidths apart have a kernel below 1e-16."""
_ZERO = 1e-20
_STRIP = 2**17


def _pairs(points: np.ndarray) -> Iterator[np.ndarray]:
    """The squared distances of all pairs i < j, in pieces that fit in cache."""
    rows = max(_STRIP // len(points), 16)
    for start in range(0, len(points), rows):
        yield pdist(points[start : start + rows], "sqeuclidean")
        yield cdist(points[start : start + rows], points[start + rows :], "sqeuclidean").ravel()


def middle_distances(points: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Find the two middle values of the pairwise distances above `least`, exactly; empty if there are none.

    A sample of the pairs brackets the median, so only those within the bracket are held and sorted.
    """
    floor = max(least**2, _ZERO)
    bracket = (floor, np.inf)
    if len(points) > 256:
        i, j = np.random.default_rng(0).integers(len(points), size=(2, 8 * len(points)))
        sample = np.square(points[i] - points[j]).sum(1)
        sample = np.sort(sample[sample > floor])
        middle, margin = len(sample) // 2, int(2 * len(sample) ** 0.5) + 1
        if margin < middle - 1:
            bracket = (np.nextafter(sample[middle - margin], 0), sample[middle + margin])
    for low, high in (bracket, (floor, np.inf)):
        total = above = 0
        inside = []
        for squares in _pairs(points):
            over = squares > low
            total += int(np.count_nonzero(squares > floor))
            above += int(np.count_nonzero(over))
            inside.append(np.compress(over & (squares <= high), squares))
        held = np.concatenate(inside)
        lower, upper = (total - 1) // 2 - (total - above), total // 2 - (total - above)
        if lower >= 0 and upper < len(held):
            held.partition(upper)
            return np.sqrt([held[: lower + 1].max(), held[upper]])
    return np.empty(0)


def _angle(chord: np.ndarray) -> np.ndarray:
    return 2 * np.arcsin(np.minimum(chord / 2, 1))


class Kernel:
    """k(i, j) = exp(-distance(i, j) / 2), with the squared distance measured in bandwidths.

    `chord` compares forward directions by their chord, which keeps the kernel positive definite. `up-angle`
    is the GIM-World release's: the angle between up axes.

    A bandwidth is the median distance between poses that differ by more than `pose_error`: in radians, or as a share of
    the path's radius. Otherwise a long stand on one spot would shrink it to the poses' error. The release counts
    every difference, and so does `up-angle`.
    """

    def __init__(
        self, c2w: np.ndarray, times: np.ndarray, budget: int, name: KernelName, pose_error: float = 0.0
    ) -> None:
        self.by_angle = name == "up-angle"
        positions = c2w[:, :3, 3] - c2w[0, :3, 3]
        axes = c2w[:, :3, 1 if self.by_angle else 2]
        self.axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        pose_error = 0.0 if self.by_angle else pose_error
        if pose_error and usual_step(positions) is None:
            positions = np.zeros_like(positions)
        radius = np.linalg.norm(positions - positions.mean(0), axis=1).max()
        spread, turn = middle_distances(positions, pose_error * radius), middle_distances(self.axes, pose_error)
        self.turn = (_angle(turn) if self.by_angle else turn).mean() if len(turn) else 1.0
        self.times = (times - times[0]) * budget / (times[-1] - times[0])
        parts = [positions / (spread.mean() if len(spread) else 1.0), self.times[:, None]]
        self.points = np.hstack(parts if self.by_angle else [*parts, self.axes / self.turn])

    def __len__(self) -> int:
        return len(self.times)

    def distance(self, rows: slice, columns: slice) -> np.ndarray:
        squares = cdist(self.points[rows], self.points[columns], "sqeuclidean")
        if self.by_angle:
            squares += np.square(_angle(cdist(self.axes[rows], self.axes[columns])) / self.turn)
        return squares

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        # The floor keeps subnormal numbers, which are very slow, out of later products.
        return np.exp(np.maximum(-0.5 * self.distance(rows, columns), -60))
