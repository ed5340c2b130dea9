"""What the revisits say of each row, as a table and in words."""

from statistics import fmean

from ...datasets.loops.paths import RETURNS
from ...evaluation.metrics.consistency import NETWORKS
from ...evaluation.revisits.span import memory_span
from ...evaluation.scores import ClipScores, PairScores
from ..cells import Cell, Line, Table
from ..grouping import Groups
from ..results import Row
from ..stats import Interval

BLURRED = 0.5
"""A lower sharpness is pointed out."""
_COLUMNS_NOTE = (
    "The first columns are the consistency after each kind of return. Likeness is that of a return and its first "
    "visit, before chance, blur and the path are allowed for. Sharpness is 1 for frames as detailed as the start image."
)
_R2M_NOTE = (
    "MemoryGain and NMR follow R2M-Bench's formulas, on these paths and not its own: the gain is how much nearer "
    "revisits are than other frames as far apart in time, and an NMR of 1 is as near as frames a moment apart."
)


def clips(rows: list[Row]) -> list[ClipScores]:
    """List the clips that have revisits, over all of a row's seeds."""
    return [clip for row in rows for clip in row.clips if clip.pairs]


def pairs(rows: list[Row], kind: str | None = None) -> list[PairScores]:
    """List a row's revisits, or those of one kind of return."""
    return [pair for clip in clips(rows) for pair in clip.pairs or () if kind in (None, pair.kind)]


def kinds(groups: Groups) -> dict[str, str]:
    """Give the kinds of return that any row has, each with its title."""
    found = dict.fromkeys(pair.kind for rows in groups.values() for pair in pairs(rows))
    return {kind: RETURNS.get(kind, kind).capitalize() for kind in found}


def models(groups: Groups) -> Groups:
    """Keep the rows that have revisits, without the controls."""
    return {name: rows for name, rows in groups.items() if clips(rows) and not rows[0].is_control}


def flags(groups: Groups) -> list[str]:
    """Say which rows lose consistency for something other than forgetting."""
    sentences = []
    for name, rows in models(groups).items():
        videos = clips(rows)
        if astray := sum(bool(clip.ignores_path) for clip in videos):
            sentences.append(
                f"{name} ignores the path in {astray} of {len(videos)} videos: it makes less than half of the turns "
                "that it is asked for, which lowers its consistency there."
            )
        if blurred := sum(fmean(pair.sharpness for pair in clip.pairs or ()) < BLURRED for clip in videos):
            sentences.append(
                f"{name} draws the place with far less detail than the start image has in {blurred} of {len(videos)} "
                "videos, which lowers its consistency there."
            )
    return sentences


def spans(groups: Groups) -> list[str]:
    """Say for how long each row remembers."""
    sentences = []
    for name, rows in models(groups).items():
        span = memory_span(pairs(rows))
        if span is None:
            sentences.append(f"{name} is not consistent at any of these times out of view.")
        elif span.falls:
            sentences.append(f"{name} forgets after about {span.seconds:.1f} s ({span.frames:.0f} frames) out of view.")
        else:
            longest = f"{span.seconds:.1f} s ({span.frames:.0f} frames)"
            sentences.append(f"{name} shows no clear fall with time, up to the longest absence of {longest}.")
    return sentences


def _mean(values: list[float | None], digits: int) -> Cell:
    known = [value for value in values if value is not None]
    return Cell(Interval(fmean(known)), digits) if known else Cell()


def table(title: str, groups: Groups) -> Table | None:
    """Tabulate consistency by kind of return, and R2M-Bench's figures. There is no table without revisits."""
    if not (titles := kinds(groups)):
        return None
    figures = {
        f"{network} {figure} ↑": f"{key}_{suffix}"
        for key, network in NETWORKS.items()
        for suffix, figure in (("gain", "MemoryGain"), ("nmr", "NMR"))
        if any(f"{key}_{suffix}" in row.metrics for rows in groups.values() for row in rows)
    }
    lines = []
    for name, rows in groups.items():
        cells = {f"{words} ↑": _mean([p.consistency for p in pairs(rows, kind)], 2) for kind, words in titles.items()}
        cells["Likeness"] = _mean([pair.likeness for pair in pairs(rows)], 2)
        cells["Sharpness"] = _mean([pair.sharpness for pair in pairs(rows)], 2)
        cells |= {heading: _mean([row.metrics.get(key) for row in rows], 3) for heading, key in figures.items()}
        lines.append(Line(name, cells, rows[0].is_control))
    notes = [*flags(groups), *spans(groups), _COLUMNS_NOTE, *([_R2M_NOTE] if figures else [])]
    return Table(f"Revisits: {title}", lines, notes)
