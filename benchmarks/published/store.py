"""The published scores, as a file of JSON lines: first the draw, and then a line for each finished row."""

import json
import threading
from pathlib import Path
from statistics import fmean

import attrs

from memops import MemopsError
from memops.config import structure, unstructure
from memops.files.storage import write_text

from ..evaluation.scores import ClipScores
from ..report.results import Cost, Row

_SEED_DIGITS = 8
_DECIMALS = 3
_PARTS_OF_CONSISTENCY = ("likeness", "chance", "sharpness")
ONLY_TASK = "all"
"""Stands for the task, in data that has no tasks."""


@attrs.frozen
class Draw:
    """The commit whose code makes every row, and where it ran."""

    commit: str
    machine: str

    @property
    def short_hash(self) -> str:
        return self.commit[:_SEED_DIGITS]

    @property
    def world_seed(self) -> int:
        """Read the first digits of the commit's hash as a number, which nobody can know before the code is fixed."""
        return int(self.short_hash, 16)


@attrs.frozen(kw_only=True)
class StoredRow:
    study: str
    name: str
    seed: int
    kind: str
    uses_depth: bool
    cost: Cost | None
    """Sizes and FLOPs. Times are left out, since the rows shared their machine."""
    scores: dict[str, dict[str, list[float | None]]]
    """By score and then by task, a value for each clip, in the data's order."""

    @classmethod
    def of(cls, study: str, row: Row) -> "StoredRow":
        scores: dict[str, dict[str, list[float | None]]] = {}
        for clip in row.clips:
            for key, value in _scores_of(clip).items():
                values = scores.setdefault(key, {}).setdefault(clip.task or ONLY_TASK, [])
                values.append(None if value is None else round(value, _DECIMALS))
        measured = {key: tasks for key, tasks in scores.items() if _has_a_value(tasks)}
        cost = row.cost and _without_times(row.cost)
        uses_depth = bool(row.uses_depth)
        return cls(
            study=study, name=row.name, seed=row.seed, kind=row.kind, uses_depth=uses_depth, cost=cost, scores=measured
        )

    @property
    def key(self) -> tuple[str, str, int]:
        return self.study, self.name, self.seed

    def mean(self, score: str) -> float:
        """Average a score over each task's clips, and then over the tasks."""
        tasks = self.scores[score].values()
        return fmean(fmean(value for value in values if value is not None) for values in tasks)


def _scores_of(clip: ClipScores) -> dict[str, float | None]:
    """Give a clip's metrics and, if it has revisits, the parts of their consistency."""
    if not clip.pairs:
        return clip.metrics
    return clip.metrics | {part: fmean(getattr(pair, part) for pair in clip.pairs) for part in _PARTS_OF_CONSISTENCY}


def _has_a_value(tasks: dict[str, list[float | None]]) -> bool:
    return any(value is not None for values in tasks.values() for value in values)


def _without_times(cost: Cost) -> Cost:
    return attrs.evolve(cost, train_seconds=None, chunk_seconds=None, chunk_quartiles=None, memory_over_backbone=None)


@attrs.define
class Store:
    """A row is written as soon as it is added, from any thread."""

    path: Path
    draw: Draw
    rows: dict[tuple[str, str, int], StoredRow] = attrs.field(factory=dict)
    _lock: threading.Lock = attrs.field(factory=threading.Lock, init=False, eq=False)

    @classmethod
    def load(cls, path: Path) -> "Store":
        try:
            first, *others = map(json.loads, path.read_text(encoding="utf-8").splitlines())
            rows = [structure(line, StoredRow, "") for line in others]
            return cls(path, structure(first, Draw, ""), {row.key: row for row in rows})
        except (ValueError, MemopsError) as error:
            raise MemopsError(f"{path}: not whole results ({error}). Restore the file with git.") from None

    def save(self) -> None:
        records = [self.draw, *(self.rows[key] for key in sorted(self.rows))]
        lines = [json.dumps(unstructure(record), separators=(",", ":")) for record in records]
        write_text(self.path, "\n".join(lines) + "\n")

    def add(self, row: StoredRow) -> None:
        with self._lock:
            self.rows[row.key] = row
            self.save()
