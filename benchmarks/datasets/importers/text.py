"""Text files of numbers, as programs, editors and spreadsheets save them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from memops import MemopsError
from memops.storage import read_bytes

from ..video import MAX_FRAMES

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def read_lines(path: Path, limit: int = 512 * 2**20) -> Iterator[tuple[int, str]]:
    """The numbers and text of the lines that are not blank."""
    content = read_bytes(path, limit)
    # Only a comment or an image's name can hold more than ASCII, and a number with U+FFFD in it is refused.
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(re.finditer(r"([^\r\n]*)(\r\n?|\n|$)", text), 1):
        if number > 8 * MAX_FRAMES:
            raise MemopsError(f"{path}: is over the limit of {8 * MAX_FRAMES} lines")
        if stripped := line[1].strip():
            yield number, stripped


def is_comment(text: str) -> bool:
    """A spreadsheet's #N/A or #DIV/0! in the first cell is a bad number, and no comment."""
    return bool(re.match(r'"?#(?!N/A\b|[A-Z/0]+[!?][,;\t])', text))


def numbers(fields: Sequence[str], path: Path, line: int) -> list[float]:
    for field in fields:
        if len(field) > 64 or not _NUMBER.fullmatch(field) or not abs(float(field)) < 1e30:
            raise MemopsError(f"{path}, line {line}: {field!r:.40} is not a finite number")
    return [float(field) for field in fields]


def _fields(text: str) -> list[str]:
    """Where semicolons or blanks part the fields, a comma between digits is a decimal point."""
    text = re.sub(r"(?<![^,;\t])\"([-+]?[0-9]+),([0-9eE+-]+)\"", r"\1.\2", text).replace('"', "").strip(",; \t")
    if ";" in text or (re.search(r"\s", text) and not re.search(r",\s|\s,", text)):
        return re.split(r"\s*;\s*|\s+", text.replace(",", "."))
    return re.split(r"\s*,\s*", text) if text else []


def _columns(header: list[str], names: Sequence[str], path: Path) -> list[int] | None:
    """Where a header has each of `names`, or None if it does not have them all."""
    titles = [title.lower() for title in header]
    found = [next((i for i, title in enumerate(titles) if title in name.split("|")), -1) for name in names]
    if names and -1 not in found:
        return found
    if len(header) == len(names) and any(place not in (-1, usual) for usual, place in enumerate(found)):
        expected = " ".join(name.partition("|")[0] for name in names)
        raise MemopsError(f"{path}: its header has another order than '{expected}'. Give the columns those names.")
    return None


def table(path: Path, *widths: int, names: Sequence[str] = ()) -> np.ndarray:
    """Rows of one of these widths. A first line that holds no number, or the last comment above it, is a header.

    If the header has all of `names` (each as "name|alias"), those columns are taken, wherever they are.
    """
    rows: list[list[float]] = []
    header: list[str] = []
    headed, columns = False, None
    for line, text in read_lines(path, 64 * 2**20):
        if len(text) > 4096:
            raise MemopsError(f"{path}, line {line}: is over the limit of 4096 characters")
        fields = _fields(text.lstrip('"# ') if is_comment(text) else text)
        if is_comment(text) or not fields:
            header = header if headed or not fields else fields
            continue
        if not headed and not any(map(_NUMBER.fullmatch, fields)):
            header, headed = fields, True
            continue
        if not rows and len(header) == len(fields):
            columns = _columns(header, names, path)
        if len(fields) not in (expected := [len(header)] if columns else [len(rows[0])] if rows else widths):
            raise MemopsError(f"{path}, line {line}: has {len(fields)} fields, not {' or '.join(map(str, expected))}")
        rows.append(numbers([fields[i] for i in columns] if columns else fields, path, line))
        headed = True
    if not rows:
        raise MemopsError(f"{path}: has no rows of numbers")
    return np.array(rows)
