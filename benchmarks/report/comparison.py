"""One score of several rows, clip by clip. Every word, mark and bold figure of a report follows from this."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from ..evaluation.metrics.base import Column
from . import stats
from .cells import Cell
from .grouping import Groups, is_baseline
from .results import Row
from .stats import Interval


def _by_clip(row: Row, test: str, key: str, column: Column) -> dict[str, float | None]:
    clips = row.scores(test).clips
    return {clip.name: None if clip.still and column.pays_stillness else clip.metrics.get(key) for clip in clips}


@attrs.frozen(eq=False, slots=False)
class Comparison:
    """`scores` are [seeds, clips] by row, in one order of clips, with NaN where a row lacks a score."""

    groups: Groups
    column: Column
    scores: dict[str, np.ndarray]

    @classmethod
    def of(cls, groups: Groups, test: str, key: str, column: Column) -> "Comparison":
        """Compare the rows that have the score `key` in a test."""
        seeds = {
            name: [_by_clip(row, test, key, column) for row in sorted(rows, key=lambda row: row.seed)]
            for name, rows in groups.items()
        }
        clips = sorted({clip for own in seeds.values() for seed in own for clip in seed})
        scores = {
            name: np.array([[seed.get(clip) for clip in clips] for seed in own], dtype=np.float64)
            for name, own in seeds.items()
        }
        return cls(groups, column, {name: own for name, own in scores.items() if not np.isnan(own).all()})

    @classmethod
    def across(cls, tasks: Sequence["Comparison"]) -> "Comparison":
        """Compare the mean over tasks, for the rows that are complete in each, with as many seeds.

        Tasks may share their scenes, so the clips that have one place in their tasks are taken together, as one.
        """
        places = max(len(task.scored) for task in tasks)
        scores = {}
        for name in tasks[0].complete:
            if all(name in task.complete and len(task.scores[name]) == len(tasks[0].scores[name]) for task in tasks):
                scores[name] = np.mean([task._spread_over(name, places) for task in tasks], 0)
        return cls(tasks[0].groups, tasks[0].column, scores)

    def _spread_over(self, name: str, places: int) -> np.ndarray:
        """Fill a row's unscored places with its mean, so that the mean stays, and its variance too."""
        known = self.scores[name][:, self.scored]
        means = known.mean(1, keepdims=True)
        filled = means.repeat(places, 1)
        filled[:, np.flatnonzero(self.scored)] += (known - means) * places / known.shape[1]
        return filled

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """Mark the clips that any row has a score for. One without task pixels, say, makes no row partial."""
        return np.any([~np.isnan(own).all(0) for own in self.scores.values()], 0)

    @functools.cached_property
    def complete(self) -> list[str]:
        return [name for name, own in self.scores.items() if not np.isnan(own[:, self.scored]).any()]

    @property
    def rivals(self) -> list[str]:
        """The rows that may win."""
        return [name for name in self.complete if not self.groups[name][0].is_control]

    @property
    def baselines(self) -> list[str]:
        """The controls that a winner must beat too."""
        return [name for name in self.scores if is_baseline(self.groups[name][0])]

    def mean(self, name: str) -> float:
        return float(np.nanmean(self.scores[name]))

    def best(self, names: Sequence[str]) -> str:
        return (max if self.column.higher else min)(names, key=self.mean)

    def difference(self, name: str, other: str) -> Interval | None:
        """Subtract another row's score on the clips that both have, if there are any."""
        shared = ~np.isnan(np.concatenate([self.scores[name], self.scores[other]])).any(0)
        return stats.interval(self.scores[name][:, shared], self.scores[other][:, shared]) if shared.any() else None

    def beats(self, name: str, other: str) -> bool:
        """Tell whether a row is better than another by more than the noise."""
        gap = self.difference(name, other)
        return gap is not None and gap.excludes_zero and (gap.mean > 0) == self.column.higher

    def leading_control(self) -> str | None:
        """Find the best control, if it scores as well as every rival."""
        if not self.rivals or not self.baselines:
            return None
        best = self.best([*self.baselines, *self.rivals])
        return best if best in self.baselines else None

    def winner(self) -> str | None:
        """Find the rival that beats every other, and every control, if one does."""
        if not self.rivals or self.column.pays_stillness or self.leading_control():
            return None
        best = self.best(self.rivals)
        others = [name for name in (*self.rivals, *self.baselines) if name != best]
        return best if others and all(self.beats(best, other) for other in others) else None

    def cells(self) -> dict[str, Cell]:
        winner, digits = self.winner(), self.column.digits
        return {
            name: Cell(stats.interval(own[:, self.scored]), digits, best=name == winner)
            if name in self.complete
            else Cell(Interval(self.mean(name)), digits, partial=True)
            for name, own in self.scores.items()
        }

    def gaps(self, reference: str | None = None) -> dict[str, Cell]:
        """Give each other row's paired difference from `reference`, which by default is the best rival."""
        reference = reference or (self.best(self.rivals) if self.rivals else None)
        if reference is None or reference not in self.scores:
            return {}
        gaps = {}
        for name in self.scores:
            if name != reference and (gap := self.difference(name, reference)):
                partial = name not in self.complete or reference not in self.complete
                gaps[name] = Cell(gap, self.column.digits, partial=partial, is_gap=True)
        return gaps
