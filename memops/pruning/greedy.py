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
        self.strips, self.gains, self.blocks = [], [], []
        explained: np.ndarray | float = 0.0
        for span, after in zip(spans, [*spans[1:], spans[-1]]):
            size = span.stop - span.start
            self.strips.append(kernel.block(span, slice(span.start, after.stop)))  # K_{i,i} and K_{i,i+1}
            own, coupling = self.strips[-1][:, :size], self.strips[-1][:, size:]
            self.blocks.append(_invert(own + JITTER * np.eye(size) + explained))
            self.gains.append(-self.blocks[-1] @ coupling)
            explained = coupling.T @ self.gains[-1]

        for i in reversed(range(len(spans) - 1)):
            self.blocks[i] += self.gains[i] @ self.blocks[i + 1] @ self.gains[i].T
        self.inverse_diagonal = np.concatenate([block.diagonal() for block in self.blocks])

    def columns(self, h: int) -> tuple[slice, np.ndarray, np.ndarray]:
        """The frames near h, and column h of K and of P at those frames."""
        j = int(self.span_of[h])
        first, last, start = max(j - _NEAR, 0), min(j + _NEAR, len(self.spans) - 1), self.spans[j].start
        parts, carry = [self.blocks[j][h - start]], self.gains[j][h - start]
        for gain in reversed(self.gains[first:j]):
            parts.insert(0, gain.dot(parts[0]))
        for i in range(j + 1, last + 1):
            parts.append(carry.dot(self.blocks[i]))
            carry = carry.dot(self.gains[i]) if i < last else carry
        near = slice(self.spans[first].start, self.spans[last].stop)
        column, middle, row = np.zeros(near.stop - near.start), start - near.start, self.strips[j][h - start]
        column[middle : middle + len(row)] = row
        if j:
            before = self.strips[j - 1][:, h - self.spans[j - 1].start]
            column[middle - len(before) : middle] = before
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
