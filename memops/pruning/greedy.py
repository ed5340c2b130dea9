"""Greedy selection under the pose and time kernel."""

from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

from .kernel import JITTER, REACH, Kernel

_DENSE_UP_TO = 2048
_TIE = 1e-8
"""Scores this close are a tie, which goes to the earlier frame rather than to rounding."""


def _invert(matrix: np.ndarray) -> np.ndarray:
    factor, failed = lapack.dpotrf(matrix, lower=True)
    if failed:  # the release's angle kernel is not always positive definite
        return np.linalg.inv(matrix)
    root, _ = lapack.dtrtri(factor, lower=True)
    return root.T @ root


class Banded:
    """The kernel matrix K and its inverse P, a column at a time.

    Cut into spans of `REACH` time bandwidths, K is block-tridiagonal. One pass forward takes the Schur
    complements S, and the gains G_i = -S_i⁻¹ K_{i,i+1}. Then P_{i,j} = G_i P_{i+1,j} for i < j, and one pass
    back gives the diagonal blocks, which are all that a long history stores.
    """

    def __init__(self, kernel: Kernel) -> None:
        cuts = np.unique(kernel.times // REACH, return_index=True)[1].tolist()
        self.spans = spans = [slice(a, b) for a, b in pairwise([*cuts, len(kernel)])]
        self.span_of = np.repeat(np.arange(len(spans)), np.diff([*cuts, len(kernel)]))
        self.bands = [slice(a.start, b.stop) for a, b in zip([spans[0], *spans], [*spans[1:], spans[-1]])]
        self.kernel, self.gains, self.blocks = kernel, [], []
        explained: np.ndarray | float = 0.0
        for span, band in zip(spans, self.bands):
            size = span.stop - span.start
            own, coupling = np.hsplit(kernel.block(span, slice(span.start, band.stop)), [size])
            self.blocks.append(_invert(own + JITTER * np.eye(size) + explained))
            self.gains.append(-self.blocks[-1] @ coupling)
            explained = coupling.T @ self.gains[-1]

        self.dense = np.empty((len(kernel),) * 2) if len(kernel) <= _DENSE_UP_TO else None
        for i, span in reversed(list(enumerate(spans))):
            if i + 1 < len(spans):
                self.blocks[i] += self.gains[i] @ self.blocks[i + 1] @ self.gains[i].T
            if self.dense is not None:  # only the upper block triangle is filled
                self.dense[span, span] = self.blocks[i]
                if i + 1 < len(spans):
                    below = self.dense[spans[i + 1], span.stop :]
                    np.matmul(self.gains[i], below, out=self.dense[span, span.stop :])
        self.inverse_diagonal = np.concatenate([block.diagonal() for block in self.blocks])

    def column(self, h: int) -> np.ndarray:
        band, column = self.bands[self.span_of[h]], np.zeros(len(self.kernel))
        column[band] = self.kernel.block(slice(h, h + 1), band)[0]
        column[h] += JITTER
        return column

    def inverse_column(self, h: int) -> np.ndarray:
        j = self.span_of[h]
        start = self.spans[j].start
        if self.dense is not None:
            return np.concatenate([self.dense[:start, h], self.dense[h, start:]])
        parts, carry = [self.blocks[j][h - start]], self.gains[j][h - start]
        for gain in reversed(self.gains[:j]):
            parts.insert(0, gain @ parts[0])
        for block, gain in zip(self.blocks[j + 1 :], self.gains[j + 1 :]):
            parts.append(carry @ block)
            carry = carry @ gain
        return np.concatenate(parts)


class Elimination:
    """The diagonal of a symmetric matrix's Schur complement, as rows are eliminated: an incremental LDLᵀ."""

    def __init__(self, diagonal: np.ndarray, most: int) -> None:
        self.diagonal, self.count = diagonal, 0
        self.rows, self.pivots = np.empty((most, len(diagonal))), np.empty(most)

    def eliminate(self, h: int, column: np.ndarray) -> None:
        done, row = self.rows[: self.count], self.rows[self.count]
        np.subtract(column, (done[:, h] / self.pivots[: self.count]) @ done, out=row)
        self.pivots[self.count] = row[h]
        self.diagonal -= row * row / row[h]
        self.count += 1


def _best(scores: np.ndarray) -> int:
    return int((scores >= scores.max() * (1 - _TIE)).argmax())


def most_informative(kernel: Kernel, budget: int) -> list[int]:
    """Eq. 18: repeatedly keep the h with the largest σ²(h | kept) / σ²(h | the other dropped frames).

    Eliminating the kept frames from K leaves the numerator on its diagonal. Eliminating them from K⁻¹ leaves
    the inverse of the dropped frames' kernel, whose diagonal is one over the denominator.
    """
    matrix = Banded(kernel)
    variance = Elimination(np.full(len(kernel), 1 + JITTER), budget)
    precision = Elimination(matrix.inverse_diagonal, budget)
    free, picks = np.ones(len(kernel)), [0, len(kernel) - 1]
    for step in range(budget - 1):
        h = picks[step]
        variance.eliminate(h, matrix.column(h))
        precision.eliminate(h, matrix.inverse_column(h))
        free[h] = 0
        if step:
            picks.append(_best(np.maximum(variance.diagonal, 1e-12) * np.maximum(precision.diagonal, 1e-12) * free))
    return picks


def farthest_points(kernel: Kernel, budget: int) -> list[int]:
    """Repeatedly keep the frame that is farthest from all those kept."""
    nearest, picks = np.full(len(kernel), np.inf), [0, len(kernel) - 1]
    for step in range(budget - 1):
        nearest = np.minimum(nearest, kernel.distance(slice(picks[step], picks[step] + 1), slice(None))[0])
        if step:
            picks.append(_best(nearest))
    return picks
