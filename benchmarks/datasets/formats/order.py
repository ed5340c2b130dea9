"""The order of numbered files, and the times that their names give."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from memops import MemopsError

from .. import layout

T = TypeVar("T")
_WHOLE = re.compile(r"([0-9]{1,30})")
_DECIMAL = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?)")
_LARGEST_COUNT = 10**6


def in_any_case(path: Path) -> Path:
    """Find a file whose name Windows would take for this one's. Return `path` if it is there, or if there is none."""
    others = () if path.exists() else layout.visible(path.parent)
    return next((other for other in others if other.name.lower() == path.name.lower()), path)


def natural(name: str, number: re.Pattern[str] = _WHOLE) -> list[Any]:
    """A sort key under which frame2 comes before frame10."""
    return [Decimal(part) if i % 2 else part for i, part in enumerate(number.split(name))]


def _has_counters(names: Iterable[str]) -> bool:
    """Whether the digits after a point count up, as in take1.9 and take1.10, and are no fraction.

    Programs print a fraction to a fixed length, or else without its trailing zeros.
    """
    decimals = [set(_DECIMAL.findall(name)) for name in names]
    changing = set().union(*decimals) - set.intersection(*decimals) if decimals else set()
    fractions = [decimal.partition(".")[2] for decimal in changing if "." in decimal]
    padded = any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
    return padded and len({len(digits) for digits in fractions}) > 1


def in_order(items: Iterable[T], name: Callable[[T], str]) -> list[T]:
    """Sorted by the numbers in their names: 2.png before 10.png, and 100.05.png before 100.4.png."""
    items = list(items)
    number = _WHOLE if _has_counters(map(name, items)) else _DECIMAL
    return sorted(items, key=lambda item: natural(name(item), number))


def largest_series(files: Iterable[Path]) -> list[Path]:
    """In order, the files whose names differ only in their numbers. That leaves out a K.txt among the poses."""
    series = defaultdict(list)
    for path in files:
        if _DECIMAL.search(path.stem):
            series[_DECIMAL.sub("#", path.name)].append(path)
    groups = sorted(series.values(), key=len, reverse=True)
    if len(groups) > 1 and len(groups[0]) == len(groups[1]):
        one, other = groups[0][0], groups[1][0]
        raise MemopsError(f"{one.parent}: has files like {one.name} and like {other.name}. Keep one kind in it.")
    return in_order(groups[0], lambda path: path.name) if groups else []


def numbers_in(stems: Sequence[str]) -> np.ndarray | None:
    """[N]: the one number that changes from name to name, if there is such a number and it only grows."""
    found = [_DECIMAL.findall(stem) for stem in stems]
    if len({len(numbers) for numbers in found}) != 1 or _has_counters(stems):
        return None
    changing = [column for column in zip(*found) if len(set(column)) > 1]
    if len(changing) != 1:
        return None
    numbers = np.array([float(text) for text in changing[0]])
    return numbers if (np.diff(numbers) > 0).all() else None


def are_times(numbers: np.ndarray) -> bool:
    """Whether the numbers in some names are times, and not a count of frames."""
    return bool((numbers != numbers.round()).any() or (numbers[-1] > _LARGEST_COUNT and np.diff(numbers).min() > 1))
