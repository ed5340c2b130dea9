"""Results as tables."""

from collections.abc import Iterator

import attrs

from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..evaluation.metrics.base import Column
from . import costs, mirror, notes
from .cells import Cell, Line, Table
from .comparison import Comparison
from .consistency import findings
from .grouping import Groups, Section, depth_notes, display_name, is_baseline, sections
from .overview import MEAN, Overview
from .results import PERSPECTIVES, TESTS, Results, Row
from .stats import Interval

_ABLATIONS = {"geometry": "Geometry loss", "pruning": "Pruning", "compact": "Compact attention"}
_WHOLE_FRAMES = "psnr"

Columns = dict[str, dict[str, Cell]]
"""By heading, and then by row."""


def _heading(column: Column, row: Row) -> str:
    estimator = f" ({getattr(row, column.estimator)})" if column.estimator else ""
    return f"{column.title}{estimator} {column.arrow}"


def _table(title: str, groups: Groups, columns: Columns, said: list[str]) -> Table:
    lines = [
        Line(name, {heading: cells.get(name, Cell()) for heading, cells in columns.items()}, rows[0].is_control)
        for name, rows in groups.items()
    ]
    is_partial = any(cell.partial for cells in columns.values() for cell in cells.values())
    return Table(title, lines, [*said, *[notes.PARTIAL] * is_partial, *notes.backbones(groups), *depth_notes(groups)])


def _clip_count(groups: Groups, test: str) -> int:
    return max(len(rows[0].scores(test).clips) for rows in groups.values())


def _comparisons(section: Section, groups: Groups, test: str) -> dict[str, tuple[str, Comparison]]:
    """Compare the rows in each score that they have. Give its key and comparison by heading."""
    first = next(iter(groups.values()))[0]
    found: dict[str, tuple[str, Comparison]] = {}
    for key, column in section.columns.items():
        comparison = Comparison.of(groups, test, key, column)
        if comparison.scores:
            heading = _heading(column, first)
            found[f"{heading} ({key})" if heading in found else heading] = key, comparison
    return found


def scores(title: str, section: Section, groups: Groups, test: str = MEMORY_TEST) -> Table:
    compared = _comparisons(section, groups, test)
    floors, headline = next(iter(groups.values()))[0].scores(test).floor, section.headline
    columns: Columns = {}
    floor = {}
    for heading, (key, comparison) in compared.items():
        columns[heading] = comparison.cells()
        if key == headline and (gaps := comparison.gaps()):
            columns[f"{comparison.column.title} − best"] = gaps
        if (value := floors.get(key)) is not None:
            floor[heading] = Cell(Interval(value), comparison.column.digits)

    by_title = {comparison.column.title: comparison for _, comparison in compared.values()}
    said = [*(section.results.notes or ()), *notes.statistics(groups, _clip_count(groups, test))]
    said += notes.led_by_controls(by_title) + notes.revisits(groups, test)
    said += [comparison.column.note for _, comparison in compared.values() if comparison.column.note]
    table = _table(title, groups, columns, said + notes.missing_scores(groups, test, section.columns))
    if floor:
        table.lines.append(Line("true video (the estimator's floor)", floor, control=True))
    return table


def _baseline(results: Results, groups: Groups) -> str | None:
    """Find what these tables call the row that `--baseline` names."""
    return next((display_name(rows[0]) for rows in groups.values() if rows[0].name == results.baseline), None)


def _differences(section: Section, test: str) -> Iterator[Table]:
    groups = section.groups(test)
    if baseline := _baseline(section.results, groups):
        compared = _comparisons(section, groups, test)
        columns = {heading: gaps for heading, (_, one) in compared.items() if (gaps := one.gaps(baseline))}
        said = [*(section.results.notes or ()), *notes.statistics(groups, _clip_count(groups, test), bold=False)]
        yield _table(f"{TESTS[test]}, minus {baseline}: {section.title}", groups, columns, said)


def _by_task(overview: Overview) -> Iterator[Table]:
    results, groups, column = overview.results, overview.groups, overview.mean.column
    comparisons = overview.tasks | {MEAN: overview.mean}
    headings = {f"{task} {column.arrow}": comparison for task, comparison in comparisons.items()}
    clips = max(len(comparison.scored) for comparison in overview.tasks.values())

    columns = {heading: comparison.cells() for heading, comparison in headings.items()}
    if gaps := overview.mean.gaps():
        columns[f"{MEAN} − best"] = gaps
    said = [*(results.notes or ()), *notes.statistics(groups, clips, " a task"), *notes.led_by_controls(comparisons)]
    yield _table(f"{column.title} by task: {overview.title}", groups, columns, said)

    if baseline := _baseline(results, groups):
        columns = {heading: comparison.gaps(baseline) for heading, comparison in headings.items()}
        said = [*(results.notes or ()), *notes.statistics(groups, clips, " a task", bold=False)]
        yield _table(f"{column.title} by task, minus {baseline}: {overview.title}", groups, columns, said)


def _of_section(section: Section) -> Iterator[Table]:
    for test, title in TESTS.items():
        if test != MIRROR_TEST and (groups := section.main_groups(test)):
            yield scores(f"{title}: {section.title}", section, groups, test)
            yield from _differences(section, test)
    if revisits := findings.table(section.title, section.main_groups()):
        yield revisits
    for title, note, groups in mirror.comparable(section.main_groups(MIRROR_TEST)):
        table = scores(f"{title}: {section.title}", section, groups, MIRROR_TEST)
        yield attrs.evolve(table, notes=[note, *table.notes])
    everything = section.groups()
    controls = {name: rows for name, rows in everything.items() if is_baseline(rows[0])}
    for key, names in section.results.ablations.items():
        if set(names) <= everything.keys():
            variants = {name: everything[name] for name in names}
            yield scores(f"{_ABLATIONS.get(key, key)}: {section.title}", section, variants | controls)


def build(results: Results) -> Iterator[Table]:
    """Make every table. The first one's notes say which rows are absent, so that no copy of the tables hides that."""
    built: list[Table] = []
    for perspective in PERSPECTIVES:
        own = [section for section in sections(results) if section.perspective == perspective]
        if not own:
            continue
        for key in dict.fromkeys([own[0].headline, _WHOLE_FRAMES]):
            if overview := Overview.of(own, key):
                built += _by_task(overview)
        built += [table for section in own for table in _of_section(section)]
        if priced := {name: rows for name, rows in own[0].groups().items() if rows[0].cost}:
            built.append(costs.table(f"Cost: {attrs.evolve(own[0], task=None).title}", priced))
    if absences := notes.absent_rows(results):
        first = built[0] if built else Table("No row has a score", [], [])
        built[:1] = [attrs.evolve(first, notes=absences + first.notes)]
    return iter(built)
