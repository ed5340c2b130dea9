"""What a run made, it can make again: a damaged file of its own is discarded, with a word."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from memops.errors import one_line

from .messages import log

T = TypeVar("T")


def discard(path: Path, cause: str) -> None:
    cause = cause.removeprefix(f"{path}: ").partition(". ")[0]
    log.warning(f"{path} is damaged ({cause}), so it is made again")
    path.unlink(missing_ok=True)


def read_or_discard(path: Path, read: Callable[[Path], T]) -> T | None:
    """None if the file is absent or damaged."""
    if not path.exists():
        return None
    try:
        return read(path)
    except (ValueError, EOFError) as error:
        discard(path, one_line(error))
        return None
