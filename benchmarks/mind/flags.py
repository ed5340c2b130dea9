"""The types of the flags that several commands have."""

from argparse import ArgumentTypeError
from pathlib import Path


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not '{text}'")
    return int(text)
