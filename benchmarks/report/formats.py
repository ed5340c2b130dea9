"""Tables for a terminal, Markdown, CSV and LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import attrs
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from . import schema
from .tables import GAP, Cell, Table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "−": "$-$", "–": "--", "×": r"$\times$"},
}


def _line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def show(tables: Sequence[Table]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    wide = console.width >= 120
    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        grid.add_column("", overflow="fold")
        columns = [column for column in table.columns if wide or column != GAP]
        for column in columns:
            grid.add_column(Text(column), justify="right", overflow="fold", max_width=None if wide else 10)
        for line in table.lines:
            cells = [
                Text(f"{cell.text} {cell.span * (column == GAP)}".strip(), "bold" * cell.best)
                for column, cell in zip(table.columns, table.cells(line))
                if column in columns
            ]
            grid.add_row(Text(_line(line.name)), *cells, style="dim" * line.control)
        console.print(
            Text(f"\n{_line(table.title)}", "bold"), grid, *(Text(_line(n), "dim") for n in table.notes), sep="\n"
        )


def markdown(tables: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]|~$#!]", r"\\\g<0>", _line(text)).replace("&", "&amp;").replace("<", "&lt;")

    def number(cell: Cell) -> str:
        return f"{'**' * cell.best}{plain(cell.text)}{'**' * cell.best} {cell.span}".strip()

    lines = []
    for table in tables:
        lines += [f"### {plain(table.title)}", "", f"| | {' | '.join(map(plain, table.columns))} |"]
        lines += ["|:--|" + "--:|" * len(table.columns)]
        lines += [f"| {plain(line.name)} | {' | '.join(map(number, table.cells(line)))} |" for line in table.lines]
        lines += ["", " ".join(map(plain, table.notes)), ""]
    return "\n".join(lines)


def latex(tables: Sequence[Table]) -> str:
    def plain(text: str) -> str:
        return _line(text).translate(str.maketrans(_LATEX))

    def number(cell: Cell) -> str:
        text = rf"\textbf{{{plain(cell.text)}}}" if cell.best else plain(cell.text)
        return text + (rf" {{\scriptsize {cell.span}}}" if cell.span else "")

    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        lines += [r"\begin{table*}\centering", rf"\caption{{{plain(' '.join([table.title + '.', *table.notes]))}}}"]
        lines += [rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{l{'r' * len(table.columns)}}}\toprule"]
        lines += [" & ".join(["", *map(plain, table.columns)]) + r" \\ \midrule"]
        lines += [" & ".join([plain(line.name), *map(number, table.cells(line))]) + r" \\" for line in table.lines]
        lines += [r"\bottomrule\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(lines)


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


def clips_csv(results: schema.Results) -> str:
    clips = [
        (row, test, clip)
        for row in results["rows"]
        for test in schema.TESTS
        for clip in schema.part(row, test).get("clips", ())
    ]
    names = list(dict.fromkeys(name for _, _, clip in clips for name in clip["metrics"]))
    rows = [
        (
            row["name"],
            row["perspective"],
            row["seed"],
            test,
            clip["name"],
            clip["frames"],
            *map(clip["metrics"].get, names),
        )
        for row, test, clip in clips
    ]
    return _csv([("row", "perspective", "seed", "test", "clip", "frames", *names), *rows])
