"""A study's stored rows, compared by the same statistics as in a run's report."""

from collections.abc import Sequence

import attrs

from ..datasets.base import MEMORY_TEST
from ..evaluation.metrics.base import Column
from ..evaluation.scores import ClipScores
from ..report import stats
from ..report.comparison import Comparison
from ..report.results import Row
from ..report.stats import Interval
from .store import Store, StoredRow
from .studies import STUDIES, Study

SCORES = {
    "task_psnr": Column("Task PSNR", 2, higher=True),
    "psnr": Column("PSNR", 2, higher=True),
    "correlation": Column("Corr.", 2, higher=True),
    "ssim": Column("SSIM", 2, higher=True),
    "reprojection": Column("Reproj.", 1, higher=True),
    "consistency": Column("Consistency", 2, higher=True),
    "likeness": Column("Likeness", 2, higher=True),
    "sharpness": Column("Sharpness", 2, higher=True),
    "path_following": Column("Follows path", 2, higher=True),
}


def _as_row(stored: StoredRow, score: str, task: str) -> Row:
    values = stored.scores.get(score, {}).get(task, [])
    clips = [ClipScores(name=f"{place:06d}", frames=0, metrics={score: value}) for place, value in enumerate(values)]
    return Row(name=stored.name, perspective="1st", seed=stored.seed, kind=stored.kind, clips=clips)


@attrs.frozen
class Sheet:
    """`rows` has each name's seeds. Where `score` is left out, it is the study's; where `task` is, the tasks' mean."""

    study: Study
    rows: dict[str, list[StoredRow]]

    @classmethod
    def of(cls, store: Store, study: str) -> "Sheet":
        rows: dict[str, list[StoredRow]] = {}
        for _, row in sorted(store.rows.items()):
            if row.study == study:
                rows.setdefault(row.name, []).append(row)
        return cls(STUDIES[study], rows)

    @property
    def _clips_by_task(self) -> dict[str, list[float | None]]:
        return next((seeds[0].scores[self.study.score] for seeds in self.rows.values()), {})

    @property
    def tasks(self) -> list[str]:
        return list(self._clips_by_task)

    @property
    def clips_a_task(self) -> int:
        return max(map(len, self._clips_by_task.values()), default=0)

    def training_seeds(self, names: Sequence[str]) -> dict[str, int]:
        """Count the seeds of those of these rows that were trained."""
        return {name: len(self.rows[name]) for name in names if self.rows[name][0].kind == "memory"}

    def _has(self, score: str | None) -> bool:
        return any((score or self.study.score) in seeds[0].scores for seeds in self.rows.values())

    def comparison(self, score: str | None = None, task: str | None = None) -> Comparison:
        score = score or self.study.score
        if task is None:
            return Comparison.across([self.comparison(score, each) for each in self.tasks])
        groups = {name: [_as_row(row, score, task) for row in seeds] for name, seeds in self.rows.items()}
        return Comparison.of(groups, MEMORY_TEST, score, SCORES[score])

    def means(self, score: str | None = None, task: str | None = None) -> dict[str, Interval]:
        """Give the mean of each row that has this score on every clip."""
        if not self._has(score):
            return {}
        found = self.comparison(score, task)
        return {name: stats.interval(found.scores[name][:, found.scored]) for name in found.complete}

    def gaps(self, reference: str, score: str | None = None, task: str | None = None) -> dict[str, Interval]:
        """Give each other row's paired difference from `reference`."""
        if reference not in self.rows or not self._has(score):
            return {}
        cells = self.comparison(score, task).gaps(reference)
        return {name: cell.value for name, cell in cells.items() if cell.value}

    def ranked(self, kind: str) -> list[str]:
        """List the rows of a kind, the best first."""
        means = self.means()
        names = [name for name in means if self.rows[name][0].kind == kind]
        return sorted(names, key=lambda name: -means[name].mean)
