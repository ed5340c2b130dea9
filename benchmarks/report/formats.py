"""Tables for a terminal, Markdown, CSV and LaTeX. In each, a user's text stays text."""

import csv
import functools
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs
import jinja2
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from ..datasets.base import MIRROR_TEST
from .cells import Cell, Table
from .results import TESTS, Results

_WIDE, _FILE_WIDTH = 120, 200
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "−": "$-$",
        "–": r"\textendash{}",
        "×": r"$\times$",
        "†": r"$\dagger$",
        "→": r"$\to$",
        "≈": r"$\approx$",
    },
}
_LATEX_COLUMNS = 5
"""With more, intervals go under their means, or the table would shrink past reading."""
_LATEX_KNOWS = "ßøØæÆœŒłŁ°·±µ§‘’“”—…"
_LATEX_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"
_LATIN_1_ENDS = "\u00ff"
_LATEX_GREEK = "αβγδεζηθικλμνξπρστυφχψω"
_LATEX_OPENING = r"""% Compile this file as it is, or \input it after \usepackage{booktabs,graphicx}.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\memopsnext{}\def\memopsend{}
\else
  \documentclass{article}\usepackage{booktabs,graphicx}
  \setlength{\textwidth}{6.9in}\setlength{\oddsidemargin}{-0.2in}
  \def\memopsnext{\clearpage}\def\memopsend{\end{document}}
  \begin{document}
\fi
"""


def one_line(text: str) -> str:
    """Replace control characters with a space, and what is no character with a question mark."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text).encode(errors="replace").decode()


@functools.cache
def template(name: str) -> jinja2.Template:
    """Load one of the report's templates, which escape all that they are given."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)


def _draw(tables: Sequence[Table], console: Console) -> None:
    wide = console.width >= _WIDE
    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        grid.add_column("", overflow="fold")
        gaps = {column for line in table.lines for column, cell in line.cells.items() if cell.is_gap}
        columns = [column for column in table.columns if wide or column not in gaps] or table.columns
        for column in columns:
            grid.add_column(Text(column), justify="right", overflow="fold", max_width=None if wide else 10)
        for line in table.lines:
            cells = [line.cells.get(column, Cell()) for column in columns]
            grid.add_row(Text(one_line(line.name)), *map(_terminal_cell, cells), style="dim" if line.control else "")
        notes = [Text(one_line(note), "dim") for note in table.notes]
        console.print(Text(f"\n{one_line(table.title)}", "bold"), grid, *notes, sep="\n")


def _terminal_cell(cell: Cell) -> Text:
    words = f"{cell.text} {cell.span}".strip() if cell.is_gap else cell.text
    return Text(words, "bold" if cell.best else "")


def show(tables: Sequence[Table]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    _draw(tables, console)


def text(tables: Sequence[Table]) -> str:
    buffer = io.StringIO()
    _draw(tables, Console(file=buffer, width=_FILE_WIDTH, highlight=False, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in buffer.getvalue().strip().splitlines())


def markdown(tables: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]|~$#!]", r"\\\g<0>", one_line(text)).replace("&", "&amp;").replace("<", "&lt;")

    def number(cell: Cell) -> str:
        mean = f"**{plain(cell.text)}**" if cell.best else plain(cell.text)
        return f"{mean} {cell.span}".strip()

    lines = []
    for table in tables:
        lines += [f"### {plain(table.title)}", "", f"| | {' | '.join(map(plain, table.columns))} |"]
        lines += ["|:--|" + "--:|" * len(table.columns)]
        lines += [f"| {plain(line.name)} | {' | '.join(map(number, table.cells(line)))} |" for line in table.lines]
        lines += ["", " ".join(map(plain, table.notes)), ""]
    return "\n".join(lines)


def _latex_character(character: str) -> str:
    """Write a character so that pdfLaTeX can set it with no further package, or else write its code point."""
    if character in _LATEX:
        return _LATEX[character]
    if character in _LATEX_GREEK:
        letter = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{letter}$"
    is_accented = character <= _LATIN_1_ENDS and unicodedata.normalize("NFD", character)[-1] in _LATEX_ACCENTS
    if character.isascii() or character in _LATEX_KNOWS or is_accented:
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"


def latex(tables: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(text))))
        return re.sub(r"(?<=[-!?])(?=[-`])", "{}", escaped)  # or -- would become a dash

    def number(cell: Cell, stacked: bool) -> str:
        text = plain(cell.text).replace("-", "$-$") if cell.value else "--"
        text = rf"\textbf{{{text}}}" if cell.best else text
        if not cell.span:
            return text
        span = rf"{{\scriptsize {cell.span.replace('-', '$-$')}}}"
        return (
            rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\[-3pt]{span}\end{{tabular}}" if stacked else f"{text} {span}"
        )

    lines = [_LATEX_OPENING]
    for table in tables:
        lines += [r"\begin{table*}\centering", rf"\caption{{{plain(table.title)}.}}\smallskip"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
        lines += [rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}\toprule"]
        lines += [" & ".join(["", *map(plain, table.columns)]) + r" \\ \midrule"]
        for place, line in enumerate(table.lines):
            if place and line.control and not table.lines[place - 1].control:
                lines.append(r"\midrule")
            numbers = [number(cell, len(table.columns) > _LATEX_COLUMNS) for cell in table.cells(line)]
            lines.append(" & ".join([plain(line.name), *numbers]) + r" \\")
        lines += [r"\bottomrule\end{tabular}}\par\smallskip"]
        lines += [rf"\parbox{{\linewidth}}{{\footnotesize {plain(' '.join(table.notes))}}}"]
        lines += [r"\end{table*}\memopsnext", ""]
    return "\n".join([*lines, r"\memopsend", ""])


def _csv(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]", value) else value for value in row]
        for row in rows
    )
    return text.getvalue()


def table_csv(tables: Sequence[Table]) -> str:
    rows = [
        (table.title, line.name, column, *attrs.astuple(cell.value), cell.best, cell.partial)
        for table in tables
        for line in table.lines
        for column, cell in line.cells.items()
        if cell.value
    ]
    return _csv([("table", "row", "column", "mean", "low", "high", "best", "partial"), *rows])


def clips_csv(results: Results) -> str:
    clips = [(row, test, clip) for row in results.rows for test in TESTS for clip in row.scores(test).clips]
    keys = list(dict.fromkeys(key for _, _, clip in clips for key in clip.metrics))
    heading = ("row", "perspective", "seed", "test", "clip", "frames", *keys, "task", "uses_depth", "mirror")
    lines: list[Sequence[object]] = [heading]
    for row, test, clip in clips:
        place = (row.name, row.perspective, row.seed, test, clip.name, clip.frames)
        scores = [clip.metrics.get(key) for key in keys]
        mirror = row.mirror_kind if test == MIRROR_TEST else None
        lines.append((*place, *scores, row.task, bool(row.uses_depth), mirror))
    return _csv(lines)
