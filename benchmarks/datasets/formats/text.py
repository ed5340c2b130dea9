"""Lines and cells of text files, as programs, editors and spreadsheets save them."""

import csv
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer

from memops import MemopsError
from memops.files.storage import read_bytes

from ..video import MAX_FRAMES

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NO_VALUE = re.compile(r"[-+]?(nan|inf(inity)?|#?n/a|#[a-z/0]+[!?])", re.IGNORECASE)
_COMMENT = re.compile(r'"?#(?!N/A\b|[A-Z/0]+[!?][,;\t])|```')
_MAX_LINES = 8 * MAX_FRAMES
_MAX_DIGITS = 64
_LARGEST = 1e30
_TO_ASCII = {ord("\N{MINUS SIGN}"): "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
"""The typographic minus, and the full-width forms that East Asian keyboards type."""
_ENCODINGS = ["utf_8", "cp1252", "latin_1", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
"""The likeliest first. A table has too few letters for the library to rank them, or to tell more apart."""
_MOST_MESS = 3
"""Far above the library's default, since a table is all digits and marks."""
_SEPARATORS = ";\t,"
"""The likeliest first, for a line that has several."""


def read_text(path: Path, limit: int) -> str:
    """Decode a file of up to `limit` bytes."""
    readings = charset_normalizer.from_bytes(read_bytes(path, limit), threshold=_MOST_MESS, cp_isolation=_ENCODINGS)
    if not readings:
        raise MemopsError(f"{path}: is damaged, or is not text")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def read_lines(path: Path, limit: int = 512 * 2**20) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not blank."""
    text = read_text(path, limit)
    for number, line in enumerate(re.finditer(r"([^\r\n]*)(\r\n?|\n|$)", text), 1):
        if number > _MAX_LINES:
            raise MemopsError(f"{path}: is over the limit of {_MAX_LINES} lines")
        if line[1].strip():
            yield number, line[1].strip(" ")


def is_comment(text: str) -> bool:
    """A spreadsheet's #N/A or #DIV/0! in the first cell is a bad number, and no comment."""
    return bool(_COMMENT.match(text.lstrip()))


def is_missing(cell: str) -> bool:
    """Whether this is what a program writes where it has no number."""
    return bool(_NO_VALUE.fullmatch(cell))


def plain(cell: str) -> str:
    """Spell a cell as Python reads it, with a point for a decimal comma."""
    return cell.replace(",", ".") if cell.isascii() else cell.translate(_TO_ASCII).replace(",", ".")


def is_numeric(cell: str) -> bool:
    """Whether a cell holds a number, or stands for one. It may have a decimal comma."""
    return bool(_NUMBER.fullmatch(plain(cell))) or is_missing(cell)


def numbers(cells: Sequence[str], path: Path, line: int) -> list[float]:
    values = []
    for cell in cells:
        text = plain(cell)
        if not cell:
            raise MemopsError(f"{path}, line {line}: has an empty cell where a number should be")
        if len(cell) > _MAX_DIGITS or not _NUMBER.fullmatch(text) or not abs(float(text)) < _LARGEST:
            raise MemopsError(f"{path}, line {line}: {cell!r:.40} is not a finite number. Write it as in -1234.5.")
        values.append(float(text))
    return values


@functools.lru_cache
def _separator(outline: str) -> str | None:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(outline, _SEPARATORS).delimiter
    except csv.Error:
        return None


def split(text: str) -> list[str]:
    """Split a line into cells, empty ones too. Between numbers that blanks part, a comma is a decimal point."""
    if not re.search(r"[a-df-zA-DF-Z]", text):  # the brackets of a printed matrix
        text = re.sub(r"[][]", " ", text).strip(" ")
    words = text.split()
    has_blanks = len(words) > 1 and re.search(r"[^\S\t]", text)  # between tabs alone, a cell may be empty
    if has_blanks and all(is_numeric(word) and not word.endswith(",") for word in words):
        return words
    text = text.replace(",\t", ", ")
    separator = _separator(re.sub(f'[^{_SEPARATORS}"]+', "0", text))  # the rows of a table share this outline
    if separator is None:
        return [word.strip('"') for word in words]
    # Before Python 3.11, csv refuses a NUL. Like any damage, it makes its number unreadable.
    row = csv.reader([text.replace("\0", "\N{REPLACEMENT CHARACTER}")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(row)]
