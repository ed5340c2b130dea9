"""The table of what each row costs."""

from statistics import fmean

from .cells import Cell, Line, Table
from .grouping import Groups, depth_notes
from .results import Cost
from .stats import Interval

_TIME = "Chunk (ms)"
_COLUMNS = {
    "Tokens": ("tokens", 1, 0),
    "Extra parameters": ("parameters", 1, 0),
    "State (kB)": ("state_bytes", 1e-3, 0),
    "On the device (kB)": ("device_bytes", 1e-3, 0),
    "On the host (kB)": ("host_bytes", 1e-3, 0),
    "Training (s)": ("train_seconds", 1, 0),
    _TIME: ("chunk_seconds", 1e3, 1),
    "Chunk (MFLOPs)": ("chunk_flops", 1e-6, 1),
    "Memory / backbone (%)": ("memory_over_backbone", 100, 1),
}
"""Each column's field of `Cost`, its factor and its digits."""
_NOTES = {
    "State (kB)": "The state is measured at the end of a clip.",
    "On the device (kB)": "The device and the host hold a policy's keys and values.",
    _TIME: "Times are wall-clock medians, and depend on what else the machine was doing; brackets hold their "
    "middle half.",
    "Chunk (MFLOPs)": "FLOPs do not, but count only matrix products, convolutions and attention.",
}


def _cell(heading: str, seeds: list[Cost]) -> Cell:
    """Average one column over a row's seeds."""
    field, factor, digits = _COLUMNS[heading]
    known = [value for cost in seeds if (value := getattr(cost, field)) is not None]
    if not known:
        return Cell()
    quartiles = [cost.chunk_quartiles for cost in seeds if cost.chunk_quartiles and heading == _TIME]
    spread = [factor * fmean(ends) for ends in zip(*quartiles)]
    return Cell(Interval(factor * fmean(known), *spread), digits)


def table(title: str, groups: Groups) -> Table:
    """Tabulate the costs that at least one of the rows has."""
    seeds = {name: [row.cost for row in rows if row.cost] for name, rows in groups.items()}
    columns = {heading: {name: _cell(heading, own) for name, own in seeds.items()} for heading in _COLUMNS}
    columns = {heading: cells for heading, cells in columns.items() if any(cell.value for cell in cells.values())}
    lines = [Line(name, {heading: cells[name] for heading, cells in columns.items()}) for name in groups]
    notes = [note for heading, note in _NOTES.items() if heading in columns] + depth_notes(groups)
    notes += [f"{name} was taught by {rows[0].teacher}." for name, rows in groups.items() if rows[0].teacher]
    return Table(title, lines, notes)
