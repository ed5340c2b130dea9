"""Results as tables."""

from collections.abc import Iterator
from statistics import fmean

import attrs
import numpy as np

from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..evaluation.metrics.base import Column
from . import costs, mirror
from .cells import Cell, Line, Table
from .consistency import findings
from .grouping import Groups, Section, depth_notes, sections
from .results import PERSPECTIVES, TESTS, Results, Row
from .stats import FEWEST_CLIPS, Bootstrap, Interval

_ABLATIONS = {"geometry": "Geometry loss", "pruning": "Pruning", "compact": "Compact attention"}
TASK_SCORES = ("task_psnr", "psnr")
"""What stands for a task in the overview: the first of these that it has."""


class Comparison:
    """One score of several rows in one test, resampled on the same clips."""

    def __init__(self, groups: Groups, test: str, key: str, column: Column) -> None:
        self.column = column
        self.values = {name: self._values(rows, test, key) for name, rows in groups.items()}
        most = max(values.shape[1] for values in self.values.values())
        full = {name: values for name, values in self.values.items() if values.shape[1] == most}
        # A clip that no row has a score for, such as one without task pixels, makes no row partial.
        scored = np.any([~np.isnan(values).all(0) for values in full.values()], 0)
        kept = {name: values[:, scored] for name, values in full.items() if scored.any()}
        self.complete = {name: values for name, values in kept.items() if not np.isnan(values).any()}
        self.bootstrap = Bootstrap(self.complete)
        self.rivals = [name for name in self.complete if not groups[name][0].is_control]

    @staticmethod
    def _values(rows: list[Row], test: str, key: str) -> np.ndarray:
        """[seeds, clips], with NaN for null."""
        seeds = [sorted(row.scores(test).clips, key=lambda clip: clip.name) for row in rows]
        return np.array([[clip.metrics.get(key) for clip in clips] for clips in seeds], dtype=np.float64)

    def best(self, names: list[str]) -> str:
        return (max if self.column.higher else min)(names, key=lambda name: self.complete[name].mean())

    def cells(self) -> dict[str, Cell]:
        winner, digits = self.bootstrap.winner(self.rivals, self.column.higher), self.column.digits
        cells = {}
        for name, values in self.values.items():
            if name in self.complete:
                cells[name] = Cell(self.bootstrap.interval(name), digits, best=name == winner)
            elif not np.isnan(values).all():
                cells[name] = Cell(Interval(float(np.nanmean(values))), digits, partial=True)
        return cells

    def gaps(self) -> dict[str, Cell]:
        """Each row's paired difference from the best memory."""
        if not self.rivals:
            return {}
        top = self.best(self.rivals)
        others = [name for name in self.complete if name != top]
        return {name: Cell(self.bootstrap.interval(name, top), self.column.digits, is_gap=True) for name in others}


def _heading(column: Column, row: Row) -> str:
    estimator = f" ({getattr(row, column.estimator)})" if column.estimator else ""
    return f"{column.title}{estimator} {'↑' if column.higher else '↓'}"


def _statistics_notes(groups: Groups, test: str, lines: list[Line]) -> list[str]:
    clips = max(len(rows[0].scores(test).clips) for rows in groups.values())
    if clips >= FEWEST_CLIPS:
        notes = [
            f"{clips} clips. Brackets are 95% bootstrap intervals over clips and seeds. Bold marks a memory whose "
            "paired interval against every other memory excludes zero."
        ]
    else:
        notes = [f"{clips} clips are too few for intervals, so nothing is bold."]
    if several := [f"{name} ({len(rows)})" for name, rows in groups.items() if len(rows) > 1]:
        notes.append(f"Rows of more than one seed: {', '.join(several)}.")
    if any(cell.partial for line in lines for cell in line.cells.values()):
        notes.append("* Over only some of the clips.")
    revisits = sorted({f"{row.revisit:4.0%}" for rows in groups.values() for row in rows if row.revisit is not None})
    if revisits and test == MEMORY_TEST:
        share = " to ".join(dict.fromkeys([revisits[0].strip(), revisits[-1].strip()]))
        notes.append(f"{share} of the generated frames revisit a place that the context showed.")
    return notes


def _gap_notes(groups: Groups, test: str, columns: dict[str, Column]) -> list[str]:
    """Why some scores are not there."""
    notes = []
    stills = {name: sum(clip.still for row in rows for clip in row.scores(test).clips) for name, rows in groups.items()}
    if flagged := [f"{name} ({count})" for name, count in stills.items() if count]:
        notes.append(f"Videos that never move, and so get no mirror or reprojection score: {', '.join(flagged)}.")
    for name, rows in groups.items():
        if short := [clip.shortfall for row in rows for clip in row.scores(test).clips if clip.shortfall]:
            notes.append(
                f"{name} ends early in {len(short)} clips, by at most {max(short)} frames, which are unscored."
            )
    firsts = [rows[0].scores(test) for rows in groups.values()]
    reasons = {key: reason for scores in firsts for key, reason in scores.missing.items()}
    for key, reason in reasons.items():
        if key in columns and all(scores.metrics.get(key) is None for scores in firsts):
            notes.append(f"No {columns[key].title}: {reason}")
    return notes


def scores(title: str, section: Section, groups: Groups, test: str = MEMORY_TEST) -> Table:
    first = next(iter(groups.values()))[0]
    columns: dict[str, dict[str, Cell]] = {}
    floor, column_notes = {}, []
    for key, column in section.columns.items():
        comparison = Comparison(groups, test, key, column)
        if not (cells := comparison.cells()):
            continue
        heading = _heading(column, first)
        heading = f"{heading} ({key})" if heading in columns else heading
        columns[heading] = cells
        if key == section.headline and (gaps := comparison.gaps()):
            columns[f"{column.title} − best"] = gaps
        if (value := first.scores(test).floor.get(key)) is not None:
            floor[heading] = Cell(Interval(value), column.digits)
        if column.note:
            column_notes.append(column.note)
    lines = [
        Line(name, {heading: cells.get(name, Cell()) for heading, cells in columns.items()}, rows[0].is_control)
        for name, rows in groups.items()
    ]
    notes = [*(section.results.notes or ()), *_statistics_notes(groups, test, lines), *depth_notes(groups)]
    notes += column_notes + _gap_notes(groups, test, section.columns)
    if floor:
        lines.append(Line("true video (the estimator's floor)", floor, control=True))
    return Table(title, lines, notes)


def across_tasks(tasks: list[Section], keys: tuple[str, ...]) -> dict[str, dict[str, Cell]]:
    """By row and task, the first of `keys` that the task has."""
    table: dict[str, dict[str, Cell]] = {}
    for section in tasks:
        groups = section.main_groups()
        comparisons = (Comparison(groups, MEMORY_TEST, k, section.columns[k]) for k in keys if k in section.columns)
        cells = next(filter(None, (comparison.cells() for comparison in comparisons)), {}) if groups else {}
        for name, cell in cells.items():
            table.setdefault(name, {})[str(section.task)] = cell
    return table


def task_sections(results: Results, perspective: str) -> list[Section]:
    """Empty unless there are several tasks."""
    tasks = [section for section in sections(results) if section.perspective == perspective and section.task]
    return tasks if len(tasks) > 1 else []


def _overviews(results: Results, perspective: str) -> Iterator[Table]:
    if not (tasks := task_sections(results, perspective)):
        return
    groups, headline = tasks[0].main_groups(), tasks[0].headline or ""
    measures: dict[str, tuple[str, ...]] = {tasks[0].columns[headline].title: (headline,)} if headline else {}
    if TASK_SCORES[0] in tasks[0].columns:
        measures["PSNR of each task's pixels"] = TASK_SCORES
    for measure, keys in measures.items():
        lines = []
        for name, cells in across_tasks(tasks, keys).items():
            means = [cell.value.mean for cell in cells.values() if cell.value]
            average = Cell(Interval(fmean(means)), next(iter(cells.values())).digits, partial=len(means) < len(tasks))
            lines.append(Line(name, cells | {"mean": average}, name in groups and groups[name][0].is_control))
        where = f"{results.protocol.get('data')}, {PERSPECTIVES[perspective]}"
        yield Table(f"{measure} by task: {where}", lines, [*(results.notes or ()), *depth_notes(groups)])


def _of_section(section: Section) -> Iterator[Table]:
    for test, title in TESTS.items():
        if test != MIRROR_TEST and (groups := section.main_groups(test)):
            yield scores(f"{title}: {section.title}", section, groups, test)
    if revisits := findings.table(section.title, section.main_groups()):
        yield revisits
    for title, note, groups in mirror.comparable(section.main_groups(MIRROR_TEST)):
        table = scores(f"{title}: {section.title}", section, groups, MIRROR_TEST)
        yield attrs.evolve(table, notes=[note, *table.notes])
    everything = section.groups()
    for key, names in section.results.ablations.items():
        if set(names) <= everything.keys():
            variants = {name: everything[name] for name in names}
            yield scores(f"{_ABLATIONS.get(key, key)}: {section.title}", section, variants)


def _absences(results: Results) -> list[str]:
    notes = [f"{row.name} has no score: {row.error}" for row in results.failures]
    return notes + [f"{row.name} has left the tables: {row.error}" for row in results.stale or ()]


def build(results: Results) -> Iterator[Table]:
    """The first table's notes say which rows are absent, so that no copy of the tables hides that."""
    built: list[Table] = []
    for perspective in PERSPECTIVES:
        own = [section for section in sections(results) if section.perspective == perspective]
        built += _overviews(results, perspective)
        built += [table for section in own for table in _of_section(section)]
        if own and (priced := {name: rows for name, rows in own[0].groups().items() if rows[0].cost}):
            built.append(costs.table(f"Cost: {attrs.evolve(own[0], task=None).title}", priced))
    if absences := _absences(results):
        first = built[0] if built else Table("No row has a score", [], [])
        built[:1] = [attrs.evolve(first, notes=absences + first.notes)]
    return iter(built)
