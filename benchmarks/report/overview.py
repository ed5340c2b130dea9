"""The figure that a report of several tasks opens with: memories against tasks."""

from statistics import fmean

import attrs

from . import tables
from .grouping import Section, is_baseline

_DARKEST_GAP, _DARKEST_SHADE = 8.0, 0.8
_LEAST_WEAKNESS = 0.2
"""In dB. A smaller gap is no reason to watch a task."""


@attrs.frozen
class Spot:
    """`gap` is in dB from the task's best memory without true depth."""

    task: str
    anchor: str
    score: float
    gap: float

    @property
    def shade(self) -> float:
        return _DARKEST_SHADE * min(max(-self.gap / _DARKEST_GAP, 0), 1)


@attrs.frozen
class OverviewLine:
    name: str
    control: bool
    spots: list[Spot | None]

    @property
    def weakest(self) -> Spot | None:
        behind = [spot for spot in self.spots if spot and spot.gap < -_LEAST_WEAKNESS and not self.control]
        return min(behind, key=lambda spot: spot.gap, default=None)


def lines(tasks: list[Section], anchors: dict[str, str]) -> list[OverviewLine]:
    """The memories, best first, and then the controls that they should beat. `anchors` has each task's link."""
    rows = {name: seeds[0] for section in tasks for name, seeds in section.main_groups().items()}
    scores = {
        name: {task: cell.value.mean for task, cell in cells.items() if cell.value}
        for name, cells in tables.across_tasks(tasks, tables.TASK_SCORES).items()
        if not rows[name].is_control or is_baseline(rows[name])
    }
    fair = [own for name, own in scores.items() if not rows[name].is_control and not rows[name].uses_depth]
    best = {task: max((own[task] for own in fair or scores.values() if task in own), default=0) for task in anchors}

    def spot(own: dict[str, float], task: str) -> Spot | None:
        return Spot(task, anchors[task], own[task], own[task] - best[task]) if task in own else None

    order = sorted(scores, key=lambda name: (rows[name].is_control, -fmean(scores[name].values())))
    return [OverviewLine(name, rows[name].is_control, [spot(scores[name], task) for task in anchors]) for name in order]
