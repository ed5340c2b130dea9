"""What all charts share: a row's colour, a column's width, and the files that they become."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle, product
from typing import Any

import attrs
import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..formats import one_line
from ..grouping import display_name
from ..results import Row

COLUMN_INCHES = 3.3
"""The width of a column in a two-column paper."""
FORMATS = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
"""Each with the metadata to leave out."""
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7b3294",
    "#8c510a",
    "#b2182b",
    "#5a7d00",
    "#1b2a6b",
    "#00a5a5",
    "#f26d9b",
    "#3d2b1f",
)
_DASHES = ("-", "--", ":", "-.", (0, (7, 2, 1, 2, 1, 2)))
_CONTROL_LINES = (
    (":", "#999999"),
    ("-.", "#999999"),
    ("--", "#999999"),
    ("--", "#222222"),
    (":", "#222222"),
    ("-.", "#222222"),
    ("-", "#999999"),
)
_LINE_CHARACTERS, _LEGEND_HANDLE, _LEGEND_COLUMNS = 52, 7, 4
"""A legend's width, and that of a line's sample, in characters; and the most columns that it has."""
_LEGEND_LINE_INCHES = 0.15
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "memops",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,
    "font.size": 8,
    "legend.fontsize": 7,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Styles = dict[str, dict[str, Any]]
"""The keywords of each row's line, by the name that tables give it."""


def styles(rows: Sequence[Row]) -> Styles:
    """Give each method one colour, whatever its rank, and each control a grey dash. Pass all of a report's rows."""
    methods = cycle(product(_DASHES, _COLOURS))
    controls = cycle(_CONTROL_LINES)
    looks: dict[str, tuple[Any, str]] = {}
    found = {}
    for row in rows:
        series = row.varied.series if row.varied else row.name
        if series not in looks:
            looks[series] = next(controls if row.is_control else methods)
        dash, colour = looks[series]
        found[display_name(row)] = {"color": colour, "linestyle": dash, "linewidth": 0.9 if row.is_control else 1.4}
    return found


def value_dash(place: int) -> Any:
    """Choose the dash that tells one value of `--vary` from the others, which share its colour."""
    return _DASHES[place % len(_DASHES)]


def wrapped(text: str, width: int = _LINE_CHARACTERS - _LEGEND_HANDLE) -> str:
    return textwrap.fill(one_line(text), width)


def plain_log_ticks(axis: Axis, multiples: tuple[int, ...]) -> None:
    """Label a log axis in plain numbers. Its own labels are mathematics, which is off so that names stay text."""
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _add_legend(figure: Figure, axes: Axes) -> None:
    """List the lines whose `gid` is "named" below the axes, and make the figure taller to hold them."""
    named = [line for line in axes.lines if line.get_gid() == "named"]
    if not named:
        return
    labels = [wrapped(str(line.get_label())) for line in named]
    text_lines = [line for label in labels for line in label.splitlines()]
    longest = max(map(len, text_lines), default=0)
    columns = max(min(_LINE_CHARACTERS // (longest + _LEGEND_HANDLE), _LEGEND_COLUMNS), 1)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE_INCHES * -(-len(text_lines) // columns))
    figure.legend(named, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1)
    for line in named:
        line.set_gid(None)


@attrs.frozen
class Chart:
    """`draw` fills axes that are labelled `x` and `y`. The `size` is in inches, without the legend."""

    draw: Callable[[Axes], None]
    x: str = ""
    y: str = ""
    size: tuple[float, float] = (COLUMN_INCHES, 2.3)

    def figure(self) -> Figure:
        """Draw it, and lay it out once for all formats."""
        figure = Figure(self.size, layout="constrained")
        axes = figure.add_subplot(xlabel=wrapped(self.x), ylabel=wrapped(self.y, 32))
        self.draw(axes)
        _add_legend(figure, axes)
        layout = figure.get_layout_engine()
        assert layout is not None
        layout.execute(figure)
        figure.set_layout_engine(None)  # or each format would be drawn twice
        return figure

    def files(self) -> dict[str, bytes]:
        """Render it in each of `FORMATS`. The same chart gives the same bytes."""
        files = {}
        # A glyph that matplotlib's own font lacks is only a box in the PDF, and a browser draws the SVG's text.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            figure = self.figure()
            for kind, metadata in FORMATS.items():
                figure.savefig(content := io.BytesIO(), format=kind, metadata=metadata)
                files[kind] = content.getvalue()
        return files


@attrs.define
class Gallery:
    """A report's charts as `files`, by their paths in its folder."""

    files: dict[str, bytes] = attrs.field(factory=dict)

    def add(self, name: str, chart: Chart) -> dict[str, str]:
        """Render a chart under a file name that is made from `name`. Return its paths by format."""
        stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
        if f"charts/{stem}.svg" in self.files:
            stem = f"{stem}-{len(self.files)}"
        paths = {}
        for kind, content in chart.files().items():
            paths[kind] = f"charts/{stem}.{kind}"
            self.files[paths[kind]] = content
        return paths
