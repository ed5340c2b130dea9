"""The header of a table, which is obeyed or refused, and never ignored."""

import re
from collections.abc import Sequence

import attrs

from memops import MemopsError

from .text import is_comment, split

_UNITS = "m|cm|mm|km|ft|in|s|ms|us|ns"
_BRACKETED = re.compile(r"\s*[\[(]\s*([^\[\]()]*?)\s*[\])]")
_WITH_UNIT = re.compile(rf"(.*?)(?:\[(.*)\]|[_ ]({_UNITS}))?", re.DOTALL)
_ROW_NUMBERS = re.compile(r"|index|idx|id|no|row|frame(id|index|number)?|unnamed0")
_ELEMENT = re.compile(r"[a-z]+([0-4][0-4])")
_NOT_PROSE = re.compile(r".{1,2}|.*[_0-9].*")


@attrs.frozen
class Column:
    name: str
    pattern: str
    """Its titles, in lower case and with only their letters and digits."""
    must_be_named: bool = True
    """Whether a header that calls it something else is refused, even where it could be in its usual place."""


@attrs.frozen
class Header:
    """`titles` are in lower case, with only their letters and digits. A unit is "" where none is stated."""

    titles: list[str]
    units: list[str]

    def places(self, columns: Sequence[Column]) -> list[int | None]:
        """Where each column is, if exactly one title names it."""
        matches = [
            [place for place, title in enumerate(self.titles) if re.fullmatch(column.pattern, title)]
            for column in columns
        ]
        return [found[0] if len(found) == 1 else None for found in matches]

    def known(self, columns: Sequence[Column]) -> list[int]:
        return [place for place in self.places(columns) if place is not None]

    def elements(self) -> dict[int, str]:
        """By place, the row and column of each title that is an element of a matrix, such as m01."""
        matches = (_ELEMENT.fullmatch(title) for title in self.titles)
        return {place: match[1] for place, match in enumerate(matches) if match}

    def select(self, columns: Sequence[Column], widths: Sequence[int]) -> list[int]:
        """The places of the cells to read."""
        places = self.places(columns)
        if columns and None not in places:
            return self.known(columns)
        if len(elements := self.elements()) in widths:
            return sorted(elements, key=elements.__getitem__)
        rest = list(range(len(self.titles)))
        if len(rest) not in widths and _ROW_NUMBERS.fullmatch(self.titles[0]):
            rest = rest[1:]
        if all(title.isdecimal() for title in self.titles if title):  # what pandas writes for columns with no names
            return rest
        if len(rest) != len(columns) and (len(rest) in widths or not columns):  # the rows of a matrix
            if list(elements.values()) != sorted(elements.values()):
                raise MemopsError("its header does not list each matrix row by row. Put the columns in that order.")
            return rest
        misplaced = any(place not in (None, usual) for place, usual in zip(places, rest))
        unnamed = [column.name for column, place in zip(columns, places) if place is None and column.must_be_named]
        if misplaced or unnamed or len(rest) != len(columns):
            absent = unnamed or [column.name for column, place in zip(columns, places) if place is None]
            raise MemopsError(
                f"its header '{' '.join(self.titles).strip():.80}' does not name {', '.join(absent)} exactly once. "
                f"Name the columns {' '.join(column.name for column in columns)}, in any order."
            )
        return rest


def _lowered(cell: str) -> str:
    return cell.lower().replace("\N{MICRO SIGN}s", "us").replace("\N{GREEK SMALL LETTER MU}s", "us")


def parse(text: str) -> Header:
    if is_comment(text):
        text = re.sub(r'^(\s*"?)#+ *', r"\1", text)
    titles, units = [], []
    for cell in split(_BRACKETED.sub(r"[\1]", text)):  # joined to its title, a unit is no cell of its own
        match = _WITH_UNIT.fullmatch(_lowered(cell))
        assert match is not None
        titles.append(re.sub(r"[\W_]", "", match[1]))
        units.append(match[2] or match[3] or "")
    while titles and not titles[-1]:
        titles.pop()
    return Header(titles, units[: len(titles)])


def _is_header(text: str, header: Header, columns: Sequence[Column], widths: Sequence[int]) -> bool:
    """A title or a remark may happen to have a word for each column."""
    known = header.known(columns)
    if 2 * len(known) > len(columns):
        return True
    if len(header.titles) not in widths:
        return False
    if not is_comment(text) or re.search(r"[;\t]|,\S", text) or text.count(",") == len(header.titles) - 1:
        return True
    labels = [place in known or bool(_NOT_PROSE.fullmatch(title)) for place, title in enumerate(header.titles)]
    return 3 * sum(labels) > 2 * len(labels)


def _with_units_below(header: Header, lines: Sequence[str]) -> Header:
    units = list(header.units)
    for text in lines:
        if not is_comment(text):
            cells = [_lowered(cell.strip("[]()")) for cell in split(text)]
            for place, cell in enumerate(cells[: len(units)]):
                if re.fullmatch(_UNITS, cell):
                    units[place] = cell
    return Header(header.titles, units)


def find(above: Sequence[str], first_row: Sequence[str], columns: Sequence[Column]) -> Header | None:
    """Of the lines above the numbers, the last of those that name the most columns."""
    widths = (len(first_row), sum(map(bool, first_row)))
    candidates = []
    for number, text in enumerate(above):
        header = parse(text)
        if _is_header(text, header, columns, widths):
            candidates.append((len(header.known(columns)), number, header))
    if not candidates:
        return None
    _, number, header = max(candidates, key=lambda candidate: candidate[:2])
    known = header.known(columns)
    if len(header.titles) > len(first_row) and max(known) - min(known) + 1 == len(first_row):
        inner = slice(min(known), max(known) + 1)  # as in "# format: t x y z ..."
        header = Header(header.titles[inner], header.units[inner])
    elif len(header.titles) + 1 == len(first_row) == sum(map(bool, first_row)) and first_row[0] in ("0", "1"):
        header = Header(["", *header.titles], ["", *header.units])  # R gives its row numbers no title
    return _with_units_below(header, above[number + 1 :])
