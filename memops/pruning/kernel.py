"""The Gaussian kernel over position, direction and time (Eq. 15), and its median bandwidths."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy.spatial.distance import cdist, pdist

KernelName = Literal["chord", "up-angle"]
JITTER = 1e-4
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


def middle_distances(points: np.ndarray) -> np.ndarray:
    """The two middle values of the non-zero pairwise distances, exactly; empty if there are none.

    A sample of the pairs brackets the median, so only those within the bracket are held and sorted.
    """
    bracket = (_ZERO, np.inf)
    if len(points) > 256:
        i, j = np.random.default_rng(0).integers(len(points), size=(2, 8 * len(points)))
        sample = np.square(points[i] - points[j]).sum(1)
        sample = np.sort(sample[sample > _ZERO])
        middle, margin = len(sample) // 2, int(2 * len(sample) ** 0.5) + 1
        if margin < middle - 1:
            bracket = (np.nextafter(sample[middle - margin], 0), sample[middle + margin])
    for low, high in (bracket, (_ZERO, np.inf)):
        total = above = 0
        inside = []
        for squares in _pairs(points):
            over = squares > low
            total += int(np.count_nonzero(squares > _ZERO))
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
    """

    def __init__(self, c2w: np.ndarray, times: np.ndarray, budget: int, name: KernelName) -> None:
        self.by_angle = name == "up-angle"
        positions = c2w[:, :3, 3] - c2w[0, :3, 3]
        axes = c2w[:, :3, 1 if self.by_angle else 2]
        self.axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        spread, turn = middle_distances(positions), middle_distances(self.axes)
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
