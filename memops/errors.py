"""The one error that bad input raises."""

import difflib
from collections.abc import Iterable


class MemopsError(ValueError):
    """Bad input. The message is one line that names the cause and, where there is one, the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.6):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def one_line(error: BaseException) -> str:
    """An exception as a line of text. Only foreign exceptions need their type to be understood."""
    text = " ".join(str(error).split())
    return text if isinstance(error, MemopsError) else f"{type(error).__name__}: {text[:300]}"
