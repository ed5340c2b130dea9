"""From the scores of clips to those of a row."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import attrs

from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..datasets.clip import Clip
from ..evaluation.revisits import r2m
from ..evaluation.scores import ClipScores, Summary
from ..evaluation.scoring import Scorer
from .results import Row


def _by_action(clips: Sequence[ClipScores]) -> dict[str, Any]:
    """Means over all steps of each action. Medians do not add up, so they stay with their clips."""
    groups = defaultdict(list)
    for clip in clips:
        for name, group in (clip.actions or {}).items():
            groups[name].append(group)
    means = {}
    for name, parts in sorted(groups.items()):
        counts = [part["count"] for part in parts]
        means[name] = {"count": sum(counts)}
        for key in ("rpe_trans", "rpe_rot"):
            means[name][key] = sum(part[f"{key}_mean"] * part["count"] for part in parts) / sum(counts)
    return means


def summarise(clips: Sequence[ClipScores]) -> Summary:
    """Each metric's mean over the clips that have it, with the reason where none has."""
    summary = Summary(clips=list(clips), actions=_by_action(clips))
    for key in dict.fromkeys(key for clip in clips for key in clip.metrics):
        values = [value for clip in clips if (value := clip.metrics.get(key)) is not None]
        summary.metrics[key] = fmean(values) if values else None
        if not values:
            summary.missing[key] = next(clip.missing[key] for clip in clips if key in clip.missing)
    summary.metrics |= r2m.pooled(clips)
    return summary


def with_scores(row: Row, tests: dict[str, list[ClipScores]]) -> Row:
    """The memory test is the row's own, and the other tests go under `tests`."""
    summaries = {test: summarise(clips) for test, clips in tests.items() if clips}
    own = summaries.pop(MEMORY_TEST, Summary())
    return attrs.evolve(row, **attrs.asdict(own, recurse=False), tests=summaries)


class Truths:
    """What is the same for every row: by test and task, the estimators' floor and the share of revisits."""

    def __init__(self, tests: dict[str, list[Clip]], scorer: Scorer) -> None:
        with_truth = {test: clips for test, clips in tests.items() if test != MIRROR_TEST}
        self.floors = {test: [scorer.floor(clip) for clip in clips] for test, clips in with_truth.items()}
        self.ages = {clip.name: scorer.since_seen(clip) for clip in tests.get(MEMORY_TEST, ())}

    def by_task(self, row: Row) -> list[Row]:
        """One row for each task that the clips have, or just one, each with its floors and its share of revisits."""
        tests = {MEMORY_TEST: row.clips} | {test: scores.clips for test, scores in row.tests.items()}
        rows = []
        for task in dict.fromkeys(clip.task for clips in tests.values() for clip in clips):
            own = {test: [clip for clip in clips if clip.task == task] for test, clips in tests.items()}
            part = with_scores(attrs.evolve(row, task=task), own)
            for test in own.keys() & self.floors.keys():
                part.scores(test).floor = summarise([clip for clip in self.floors[test] if clip.task == task]).metrics
            ages = [age for clip in part.clips for age in self.ages[clip.name]]
            part.revisit = fmean(age is not None for age in ages) if ages else None
            rows.append(part)
        return rows
