"""Results as tables, before they are written in any format."""

from collections.abc import Iterator
from statistics import fmean

import attrs
import numpy as np

from . import schema
from .schema import Results, Row, is_control, part
from .stats import FEWEST_CLIPS, Bootstrap, Interval

_ABLATIONS = {"geometry": "Geometry loss", "pruning": "Pruning", "compact": "Compact attention"}
GAP = "PSNR − best"


@attrs.frozen
class Cell:
    """`partial` is for a mean over only some of the clips, which can never be the best."""

    value: Interval | None = None
    digits: int = 0
    best: bool = False
    partial: bool = False

    @property
    def text(self) -> str:
        return "–" if self.value is None else f"{self.value.mean:.{self.digits}f}" + "*" * self.partial

    @property
    def span(self) -> str:
        if self.value is None or self.value.low is None:
            return ""
        return f"[{self.value.low:.{self.digits}f}, {self.value.high:.{self.digits}f}]"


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


def _scores(rows: list[Row], test: str, name: str) -> np.ndarray:
    """[seeds, clips], with NaN for null."""
    clips = [sorted(part(row, test)["clips"], key=lambda clip: clip["name"]) for row in rows]
    return np.array([[clip["metrics"].get(name) for clip in seed] for seed in clips], dtype=np.float64)


def _column(groups: dict[str, list[Row]], test: str, name: str, metric: schema.Metric) -> dict[str, dict[str, Cell]]:
    """The cells of a metric by row, under its title; and for PSNR, each row's paired gap to the best."""
    scores = {key: _scores(rows, test, name) for key, rows in groups.items()}
    most = max(values.shape[1] for values in scores.values())
    whole = {key: values for key, values in scores.items() if values.shape[1] == most and not np.isnan(values).any()}
    stats, rivals = Bootstrap(whole), [key for key in whole if not is_control(groups[key][0])]
    best = stats.winner(rivals, metric.higher)
    cells = {
        key: Cell(stats.interval(key), metric.digits, key == best)
        if key in whole
        else Cell(Interval(float(np.nanmean(values))), metric.digits, partial=True)
        for key, values in scores.items()
        if not np.isnan(values).all()
    }
    first = next(iter(groups.values()))[0]
    title = metric.title + (f" ({first.get(metric.estimator)})" if metric.estimator else "")
    columns = {f"{title} {'↑' if metric.higher else '↓'}": cells} if cells else {}
    if name == "psnr" and rivals and len(groups) > 1:
        top = max(rivals, key=lambda key: whole[key].mean())
        columns[GAP] = {key: Cell(stats.interval(key, top), 2) for key in whole if key != top}
    return columns


def _notes(groups: dict[str, list[Row]], test: str, lines: list[Line]) -> list[str]:
    parts = {name: [part(row, test) for row in rows] for name, rows in groups.items()}
    clips = max(len(seeds[0]["clips"]) for seeds in parts.values())
    notes = [
        f"{clips} clips. Brackets are 95% bootstrap intervals over clips and seeds. Bold marks a memory whose "
        "paired interval against every other memory excludes zero."
        if clips >= FEWEST_CLIPS
        else f"{clips} clips are too few for intervals, so nothing is bold."
    ]
    if several := [f"{name} ({len(seeds)})" for name, seeds in parts.items() if len(seeds) > 1]:
        notes.append(f"Rows of more than one seed: {', '.join(several)}.")
    if any(cell.partial for line in lines for cell in line.cells.values()):
        notes.append("* Over only some of the clips.")
    stills = {
        name: sum(clip.get("still", 0) for seed in seeds for clip in seed["clips"]) for name, seeds in parts.items()
    }
    if flagged := [f"{name} ({count})" for name, count in stills.items() if count]:
        notes.append(f"Videos that never move, and so get no mirror or reprojection score: {', '.join(flagged)}.")
    reasons = {key: why for seeds in parts.values() for key, why in seeds[0].get("missing", {}).items()}
    for key, why in reasons.items():
        if (metric := schema.metric(key)) and all(seeds[0]["metrics"].get(key) is None for seeds in parts.values()):
            notes.append(f"No {metric.title}: {why}")
    return notes


def scores(title: str, groups: dict[str, list[Row]], test: str = "mem_test") -> Table:
    first = part(next(iter(groups.values()))[0], test)
    names = {name for rows in groups.values() for name in part(rows[0], test)["metrics"]}
    columns: dict[str, dict[str, Cell]] = {}
    floor = {}
    for name in [*(name for name in schema.METRICS if name in names), *sorted(names - schema.METRICS.keys())]:
        if metric := schema.metric(name):
            columns |= (found := _column(groups, test, name, metric))
            if found and (value := first.get("floor", {}).get(name)) is not None:
                floor[next(iter(found))] = Cell(Interval(value), metric.digits)
    lines = [
        Line(name, {column: cells.get(name, Cell()) for column, cells in columns.items()}, is_control(rows[0]))
        for name, rows in groups.items()
    ]
    notes = _notes(groups, test, lines)
    return Table(title, lines + [Line("true video (the estimator's floor)", floor, True)] * bool(floor), notes)


def costs(title: str, groups: dict[str, list[Row]]) -> Table:
    columns = {
        "Tokens": ("tokens", 1, 0),
        "Extra parameters": ("parameters", 1, 0),
        "State (kB)": ("state_bytes", 1e-3, 0),
        "Training (s)": ("train_seconds", 1, 0),
        "Chunk (ms)": ("chunk_seconds", 1e3, 1),
        "Memory / backbone (%)": ("memory_over_backbone", 100, 1),
    }
    lines = [
        Line(
            name,
            {
                column: Cell(Interval(scale * fmean(row["cost"][key] for row in rows)), digits)
                for column, (key, scale, digits) in columns.items()
            },
        )
        for name, rows in groups.items()
    ]
    notes = [f"{name} was taught by {rows[0]['teacher']}." for name, rows in groups.items() if rows[0].get("teacher")]
    return Table(title, lines, ["The state is measured at the end of a clip. Times are wall-clock.", *notes])


def main_groups(results: Results, perspective: str, test: str = "mem_test") -> dict[str, list[Row]]:
    """Without the variants that have an ablation's table."""
    variants = {name for names in results.get("ablations", {}).values() for name in names[1:]}
    return {name: rows for name, rows in schema.by_name(results, perspective, test).items() if name not in variants}


def build(results: Results) -> Iterator[Table]:
    for perspective, side in schema.PERSPECTIVES.items():
        where = f"{results['protocol'].get('data', 'unnamed data')}, {side}"
        for test, title in schema.TESTS.items():
            if groups := main_groups(results, perspective, test):
                yield scores(f"{title}: {where}", groups, test)
        everything = schema.by_name(results, perspective)
        for key, names in results.get("ablations", {}).items():
            if set(names) <= everything.keys():
                yield scores(f"{_ABLATIONS.get(key, key)}: {where}", {name: everything[name] for name in names})
        if priced := {name: rows for name, rows in everything.items() if "cost" in rows[0]}:
            yield costs(f"Cost: {where}", priced)
