"""The order of numbered files, and the times that their names give."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

T = TypeVar("T")
_WHOLE = re.compile(r"([0-9]{1,30})")
_DECIMAL = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?)")
_FRACTION = re.compile(r"[0-9]\.([0-9]+)")


def natural(name: str, number: re.Pattern[str] = _WHOLE) -> list[Any]:
    """A sort key under which frame2 comes before frame10."""
    return [Decimal(part) if i % 2 else part for i, part in enumerate(number.split(name))]


def _has_counters(names: Iterable[str]) -> bool:
    """Whether the digits after a point count up, as in take1.9 and take1.10, and are no fraction.

    Programs print a fraction to a fixed length, or else without its trailing zeros.
    """
    fractions = [digits for name in names for digits in _FRACTION.findall(name)]
    padded = any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
    return padded and len({len(digits) for digits in fractions}) > 1


def in_order(items: Iterable[T], name: Callable[[T], str]) -> list[T]:
    """Sorted by the numbers in their names: 2.png before 10.png, and 100.05.png before 100.4.png."""
    items = list(items)
    number = _WHOLE if _has_counters(map(name, items)) else _DECIMAL
    return sorted(items, key=lambda item: natural(name(item), number))


def numbers_in(stems: Sequence[str]) -> list[Decimal] | None:
    """The one number that changes from name to name, or None if there is no such number."""
    found = [_DECIMAL.findall(stem) for stem in stems]
    if len({len(numbers) for numbers in found}) != 1 or _has_counters(stems):
        return None
    changing = [column for column in zip(*found) if len(set(column)) > 1]
    return [Decimal(text) for text in changing[0]] if len(changing) == 1 else None
