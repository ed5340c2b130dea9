"""A table, before it is written in any format."""

import attrs

from .stats import Interval


@attrs.frozen
class Cell:
    """`partial` is for a mean over only some of the clips, which can never be the best.

    A cell that `is_gap` is a paired difference, whose interval every format shows.
    """

    value: Interval | None = None
    digits: int = 0
    best: bool = False
    partial: bool = False
    is_gap: bool = False

    @property
    def text(self) -> str:
        if self.value is None:
            return "–"
        return self._rounded(self.value.mean) + "*" * self.partial

    @property
    def span(self) -> str:
        if self.value is None or self.value.low is None or self.value.high is None:
            return ""
        return f"[{self._rounded(self.value.low)}, {self._rounded(self.value.high)}]"

    def _rounded(self, number: float) -> str:
        return f"{round(number, self.digits) + 0.0:.{self.digits}f}"  # adding zero drops the sign of -0.0


@attrs.frozen
class Line:
    name: str
    cells: dict[str, Cell]
    control: bool = False


@attrs.frozen
class Table:
    title: str
    lines: list[Line]
    notes: list[str]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for line in self.lines for column in line.cells))

    def cells(self, line: Line) -> list[Cell]:
        return [line.cells.get(column, Cell()) for column in self.columns]
