"""Lengths, and poses that have no metric scale."""

from fractions import Fraction

import numpy as np

from memops import MemopsError

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048, "in": 0.0254}
_RANGE = 1e9
_AT_REST = 0.05
"""A step counts as none below this share of the clip's longer steps."""


def metres(unit: str, flag: str) -> float:
    """The metres in a unit that is given by name, as a number, or as a fraction such as 1/5000."""
    try:
        length = METRES.get(unit.strip().lower()) or float(Fraction(unit) if "/" in unit else unit)
    except (ValueError, ArithmeticError):
        length = 0.0
    if not 1 / _RANGE < length < _RANGE:
        raise MemopsError(f"{flag} must be m, cm, mm or a positive number such as 0.25, not '{unit}'")
    return length


def typical(lengths: np.ndarray) -> float:
    """The median length of the steps that are no pause, or 0 if all are."""
    lengths = lengths[lengths > 0]
    if not len(lengths):
        return 0.0
    return float(np.median(lengths[lengths >= _AT_REST * np.quantile(lengths, 0.75)]))


def typical_step(c2w: np.ndarray) -> float:
    """The typical distance between consecutive cameras [T, 4, 4]."""
    lengths = np.linalg.norm(np.diff(c2w[:, :3, 3], axis=0), axis=1)
    rounding = np.abs(c2w[:, :3, 3]).max() / _RANGE
    return typical(lengths[lengths > rounding])
