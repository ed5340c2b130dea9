"""Which rows stand together in a table, and in what order."""

from collections.abc import Iterator

import attrs

from ..datasets.base import MEMORY_TEST
from ..evaluation.controls import CONTROLS
from ..evaluation.metrics.base import Column
from .results import PERSPECTIVES, Results, Row

Groups = dict[str, list[Row]]
"""By name, each with one row a seed."""
DEPTH_MARK = "†"
_HEADLINES = ("task_psnr", "psnr")


def display_name(row: Row) -> str:
    return f"{row.name} {DEPTH_MARK}" if row.uses_depth else row.name


def depth_notes(groups: Groups) -> list[str]:
    has_depth = any(rows[0].uses_depth for rows in groups.values())
    return [f"{DEPTH_MARK} Given true depth, which is more than the others get."] if has_depth else []


def is_baseline(row: Row) -> bool:
    """Whether it is a control that a memory should beat."""
    control = CONTROLS.get(row.varied.series if row.varied else row.name)
    return row.is_control and control is not None and not control.sees_truth


@attrs.frozen
class Section:
    """The rows of one perspective and one task."""

    results: Results
    perspective: str
    task: str | None

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.results.rows if (row.perspective, row.task) == (self.perspective, self.task)]

    @property
    def title(self) -> str:
        task = f", task {self.task}" if self.task else ""
        return f"{self.results.protocol.get('data', 'unnamed data')}{task}, {PERSPECTIVES[self.perspective]}"

    @property
    def columns(self) -> dict[str, Column]:
        return self.results.described_columns()

    @property
    def headline(self) -> str | None:
        """The one score that ranks rows from the overview to the verdict: the first that every task has.

        Task PSNR and PSNR come before the other columns. If the tasks share none, each takes its own first.
        """
        known: dict[str | None, set[str]] = {}
        for row in self.results.rows:
            if row.perspective == self.perspective:
                known.setdefault(row.task, set()).update(key for key, value in row.metrics.items() if value is not None)
        columns = self.columns
        keys = [key for key in (*_HEADLINES, *columns) if key in columns and key in known.get(self.task, ())]
        keys = [key for key in keys if not columns[key].pays_stillness]
        shared = [key for key in keys if all(key in own for own in known.values() if own)]
        return next(iter(shared or keys), None)

    def groups(self, test: str = MEMORY_TEST) -> Groups:
        """The best first, and the controls last."""
        groups: Groups = {}
        for row in self.rows:
            if row.scores(test).clips:
                groups.setdefault(display_name(row), []).append(row)
        key = self.headline
        sign = -1 if key is None or self.columns[key].higher else 1

        def rank(name: str) -> tuple[bool, bool, float]:
            scores = [row.scores(test).metrics.get(key or "") for row in groups[name]]
            known = [score for score in scores if score is not None]
            return groups[name][0].is_control, not known, sign * sum(known) / max(len(known), 1)

        return {name: groups[name] for name in sorted(groups, key=rank)}

    def main_groups(self, test: str = MEMORY_TEST) -> Groups:
        """Without the variants that have an ablation's table."""
        variants = {name for names in self.results.ablations.values() for name in names[1:]}
        return {name: rows for name, rows in self.groups(test).items() if rows[0].name not in variants}


def sections(results: Results) -> Iterator[Section]:
    for perspective in PERSPECTIVES:
        for task in dict.fromkeys(row.task for row in results.rows if row.perspective == perspective):
            yield Section(results, perspective, task)
