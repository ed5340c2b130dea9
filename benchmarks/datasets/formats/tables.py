"""Tables of numbers, with the titles, remarks and headers that people leave above them."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError
from memops.files.storage import MAX_TEXT_BYTES

from . import arrays, headers
from .headers import Column
from .text import is_comment, is_numeric, numbers, read_lines, split
from .trajectory import check_count

_MAX_LINE = 4096
_DIGIT = re.compile("[0-9]")
_NARROWEST_POSE = 7
"""Numbers. A narrower line is one row of a matrix."""
Row = tuple[int, list[str]]
"""A line's number and its cells."""


@attrs.frozen(eq=False)
class Table:
    """`values` [rows, columns], and each column's title and unit, which are "" where the file gives none."""

    values: np.ndarray
    titles: list[str]
    units: list[str]

    @classmethod
    def untitled(cls, values: np.ndarray) -> "Table":
        return cls(values, [""] * values.shape[1], [""] * values.shape[1])


def _starts_the_numbers(cells: list[str], named: bool) -> bool:
    """Below a header that names every column, one number is enough: the other cells may be text."""
    filled = [cell for cell in cells if cell]
    if len(filled) > 2 and filled == [str(place) for place in range(len(filled))]:  # pandas' titles
        return False
    numeric = sum(map(is_numeric, filled))
    return numeric > 0 if named else 2 * numeric > len(filled)


def _sections(path: Path, columns: Sequence[Column], is_path: bool) -> tuple[list[str], list[Row]]:
    """The lines above the numbers, and the rows."""
    above: list[str] = []
    rows: list[Row] = []
    named = False
    lines = list(read_lines(path, MAX_TEXT_BYTES))
    for place, (line, text) in enumerate(lines):
        if len(text) > _MAX_LINE:
            raise MemopsError(f"{path}, line {line}: is over the limit of {_MAX_LINE} characters")
        cells = [] if is_comment(text) else split(text)
        if rows or _starts_the_numbers(cells, named):
            if is_path and not rows:  # before the slow work of splitting every line
                count = sum(bool(_DIGIT.search(text)) and not is_comment(text) for _, text in lines[place:])
                check_count(count if sum(map(bool, cells)) >= _NARROWEST_POSE else count // 4, path)
            if any(cells):
                rows.append((line, cells))
        else:
            above.append(text)
            if cells and columns and None not in headers.parse(text).places(columns):
                named = True
    if not rows:
        raise MemopsError(f"{path}: has no rows of numbers")
    return above, rows


def _fitted(row: Row, widths: Sequence[int], path: Path) -> list[str]:
    """Empty cells are padding if the row is whole without them, and otherwise keep their places."""
    line, cells = row
    filled = [cell for cell in cells if cell]
    if len(filled) in widths:
        return filled
    for width in widths:
        if len(cells) >= width and not any(cells[width:]):
            return cells[:width]
    hint = ""
    if not all(map(is_numeric, filled)):
        hint = f", and {next(cell for cell in filled if not is_numeric(cell))!r:.40} is not a number"
    raise MemopsError(f"{path}, line {line}: has {len(filled)} fields, not {' or '.join(map(str, widths))}{hint}")


def _check_decimal_marks(rows: Sequence[Row], path: Path) -> None:
    """Where a file has both marks, one of them parts thousands."""
    commas = ((line, cell) for line, cells in rows for cell in cells if "," in cell)
    points = (cell for _, cells in rows for cell in cells if "." in cell)
    if (comma := next(commas, None)) and (point := next(points, None)):
        raise MemopsError(
            f"{path}, line {comma[0]}: has {comma[1]}, and the file also has {point}, so one mark may part "
            "thousands. Save it with no thousands separator."
        )


def _check_frame_order(header: headers.Header, rows: Sequence[Row], path: Path) -> None:
    for place, title in enumerate(header.titles):
        if re.fullmatch(r"frame(index|number)?", title) and all(cells[place].isdecimal() for _, cells in rows):
            for (_, before), (line, cells) in zip(rows, rows[1:]):  # noqa: RUF007
                if int(cells[place]) <= int(before[place]):
                    raise MemopsError(f"{path}, line {line}: frame {cells[place]} is out of order. Sort the rows.")


def _from_array(path: Path, widths: Sequence[int]) -> Table:
    found = arrays.read_arrays(path)
    fitting = [array for array in found.values() if array.ndim == 2 and array.shape[1] in widths]
    if len(fitting) != 1:
        raise MemopsError(f"{path}: needs one array [frames, {widths[0]}]. It has {arrays.describe(found)}.")
    if not (finite := np.isfinite(fitting[0]).all(1)).all():
        raise MemopsError(f"{path}: row {finite.argmin()} has a number that is not finite")
    return Table.untitled(np.array(fitting[0], dtype=np.float64))


def read_table(
    path: Path,
    widths: Sequence[int],
    columns: Sequence[Column] = (),
    *,
    optional: Sequence[Column] = (),
    is_path: bool = False,
) -> Table:
    """Read rows of one of these widths, from text or from a NumPy file.

    If a header names all of `columns`, those are taken, wherever they are, and then those of `optional` that it
    names. With `is_path`, more poses than a video may have frames are refused at once.

    Cells may be parted by blanks, tabs, commas or semicolons. A table may have a title, `#` comments, row numbers and
    decimal commas, and be in UTF-8, UTF-16 or Windows-1252. Columns that a header names may come in any order, and a
    unit such as `x [cm]` is applied. A header that leaves the meaning open is refused. So are thousands separators; but
    in a file with no other decimal mark, `1,234` in one cell is read as 1.234.
    """
    if arrays.is_array_file(path):
        return _from_array(path, widths)
    above, rows = _sections(path, columns, is_path)
    if header := headers.find(above, rows[0][1], columns):
        try:
            places = header.select(columns, widths)
        except MemopsError as error:
            raise MemopsError(f"{path}: {error}") from None
        if extra := [place for place in header.known(optional) if place not in places]:
            places, widths = places + extra, [len(places) + len(extra)]
        rows = [(row[0], _fitted(row, [len(header.titles)], path)) for row in rows]
        _check_frame_order(header, rows, path)
        rows = [(line, [cells[place] for place in places]) for line, cells in rows]
    width = len(_fitted(rows[0], widths, path))
    rows = [(row[0], _fitted(row, [width], path)) for row in rows]
    values = np.array([numbers(cells, path, line) for line, cells in rows])
    _check_decimal_marks(rows, path)
    if not header:
        return Table.untitled(values)
    return Table(values, [header.titles[place] for place in places], [header.units[place] for place in places])
