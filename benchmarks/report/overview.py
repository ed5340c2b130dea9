"""What a report of several tasks opens with: one score of each row, task by task and on average."""

import attrs

from ..datasets.base import MEMORY_TEST
from .comparison import Comparison
from .grouping import Groups, Section, is_baseline
from .results import Results

MEAN = "mean"
_DARKEST_SHADE = 0.8
_DARKEST_SHARE = 1 / 3
"""A gap of this share of the best score is darkest: about 8 dB in PSNR."""


@attrs.frozen
class Spot:
    """A row's score in a task, and its `gap` to the best rival without true depth, which is negative if it is worse.

    The gap `is_clear` if its paired interval excludes zero. `best` is the table's bold type.
    """

    score: float
    gap: float
    is_clear: bool
    is_reference: bool
    best: bool
    shade: float
    digits: int

    @property
    def score_text(self) -> str:
        return f"{self.score:.{self.digits}f}"

    @property
    def gap_text(self) -> str:
        """The gap with its sign, or ≈ if it is within the noise."""
        if self.is_reference:
            return "0"
        digits = self.digits + (round(self.gap, self.digits) == 0)
        return f"{self.gap:+.{digits}f}".replace("-", "−") if self.is_clear else "≈"


@attrs.frozen
class OverviewLine:
    """A row's spots, by task and under `MEAN`."""

    name: str
    control: bool
    spots: dict[str, Spot]

    @property
    def weakest(self) -> str | None:
        """The task in which it is furthest behind, of those in which it clearly is."""
        behind = {
            task: spot.gap for task, spot in self.spots.items() if task != MEAN and spot.is_clear and spot.gap < 0
        }
        return None if self.control else min(behind, key=behind.__getitem__, default=None)


def _spots(comparison: Comparison) -> dict[str, Spot]:
    if not comparison.complete:
        return {}
    fair = [name for name in comparison.rivals if not comparison.groups[name][0].uses_depth]
    reference = comparison.best(fair or comparison.rivals or comparison.complete)
    top, winner = comparison.mean(reference), comparison.winner()
    spots = {}
    for name in comparison.complete:
        score = comparison.mean(name)
        gap = score - top if comparison.column.higher else top - score
        is_behind = comparison.beats(reference, name)
        darkness = min(-gap / (_DARKEST_SHARE * abs(top) or 1), 1) if is_behind else 0
        spots[name] = Spot(
            score=score,
            gap=gap,
            is_clear=is_behind or comparison.beats(name, reference),
            is_reference=name == reference,
            best=name == winner,
            shade=_DARKEST_SHADE * darkness,
            digits=max(comparison.column.digits - (abs(top) >= 1), 0),  # so that nine tasks fit a phone
        )
    return spots


@attrs.frozen
class Overview:
    """The comparison in each task, and that of their mean."""

    results: Results
    title: str
    tasks: dict[str, Comparison]
    mean: Comparison

    @classmethod
    def of(cls, sections: list[Section], key: str | None) -> "Overview | None":
        """Compare the sections of one perspective in the score `key`, if several tasks have it."""
        if key is None or key not in sections[0].columns:
            return None
        column = sections[0].columns[key]
        tasks = {one.task: Comparison.of(one.main_groups(), MEMORY_TEST, key, column) for one in sections if one.task}
        tasks = {f"task {task}" if task == MEAN else task: one for task, one in tasks.items() if one.scores}
        if len(tasks) < 2:
            return None
        title = attrs.evolve(sections[0], task=None).title
        return cls(sections[0].results, title, tasks, Comparison.across(list(tasks.values())))

    @property
    def groups(self) -> Groups:
        """Every row, the best on average first, and the controls last."""
        groups = {name: rows for comparison in self.tasks.values() for name, rows in comparison.groups.items()}
        sign = -1 if self.mean.column.higher else 1

        def rank(name: str) -> tuple[bool, bool, float]:
            is_known = name in self.mean.scores
            return groups[name][0].is_control, not is_known, sign * self.mean.mean(name) if is_known else 0

        return {name: groups[name] for name in sorted(groups, key=rank)}

    def lines(self) -> list[OverviewLine]:
        """Give the heat map: the rivals, and then the controls that they should beat."""
        spots = {task: _spots(comparison) for task, comparison in (self.tasks | {MEAN: self.mean}).items()}
        return [
            OverviewLine(name, row.is_control, {task: own[name] for task, own in spots.items() if name in own})
            for name, (row, *_) in self.groups.items()
            if not row.is_control or is_baseline(row)
        ]
