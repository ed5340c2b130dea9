"""Greedy selection under the pose and time kernel."""

from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

from .kernel import JITTER, REACH, Kernel

_NEAR = 3
"""A pick's effect falls about a hundredfold a span, and scores feel its square: past these spans, it is rounding."""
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
    back gives the diagonal blocks, which are all that is stored of P.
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

        for i in reversed(range(len(spans) - 1)):
            self.blocks[i] += self.gains[i] @ self.blocks[i + 1] @ self.gains[i].T
        self.inverse_diagonal = np.concatenate([block.diagonal() for block in self.blocks])

    def columns(self, h: int) -> tuple[slice, np.ndarray, np.ndarray]:
        """The frames near h, and column h of K and of P at those frames."""
        j = int(self.span_of[h])
        first, last = max(j - _NEAR, 0), min(j + _NEAR, len(self.spans) - 1)
        parts, carry = [self.blocks[j][h - self.spans[j].start]], self.gains[j][h - self.spans[j].start]
        for gain in reversed(self.gains[first:j]):
            parts.insert(0, gain @ parts[0])
        for i in range(j + 1, last + 1):
            parts.append(carry @ self.blocks[i])
            if i < last:
                carry = carry @ self.gains[i]
        near, band = slice(self.spans[first].start, self.spans[last].stop), self.bands[j]
        column = np.zeros(near.stop - near.start)
        column[band.start - near.start : band.stop - near.start] = self.kernel.block(slice(h, h + 1), band)[0]
        column[h - near.start] += JITTER
        return near, column, np.concatenate(parts)


class Elimination:
    """The diagonal of a symmetric matrix's Schur complement, as rows are eliminated: an incremental LDLᵀ."""

    def __init__(self, diagonal: np.ndarray, most: int) -> None:
        self.diagonal, self.count = diagonal, 0
        self.rows, self.pivots = np.zeros((most, len(diagonal))), np.empty(most)

    def eliminate(self, h: int, near: slice, column: np.ndarray) -> None:
        done, row = self.rows[: self.count], self.rows[self.count, near]
        np.subtract(column, (done[:, h] / self.pivots[: self.count]) @ done[:, near], out=row)
        self.pivots[self.count] = pivot = row[h - near.start]
        self.diagonal[near] -= row * row / pivot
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
        near, column, inverse_column = matrix.columns(h)
        variance.eliminate(h, near, column)
        precision.eliminate(h, near, inverse_column)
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
