"""Score a row's videos, and make its entry in the results."""

from collections.abc import Iterable
from statistics import median

import attrs
import numpy as np

from memops import MemopsError

from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..datasets.clip import Clip, Footage, first_frames
from ..evaluation import generation
from ..evaluation.controls import CONTROLS
from ..evaluation.scores import ClipScores
from ..evaluation.videos import Notes, Videos
from ..planning.plan import Plan
from ..planning.rows import PlannedRow
from ..report import results, summary, views
from ..report.consistency import pictures
from ..training.loop import Record
from .row_folder import RowFolder
from .run_state import Experiment


def score(experiment: Experiment, test: str, clip: Clip, predicted: Footage) -> ClipScores:
    if test == MIRROR_TEST:
        return experiment.scorer.against_itself(predicted, clip.name, clip.task)
    return experiment.scorer.against_truth(predicted, clip)


def _largest(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _cost(notes: list[Notes], train_seconds: float | None) -> results.Cost:
    chunks = [chunk for clip in notes for chunk in clip.chunks or ()]
    least_batch = min(chunk.batch for chunk in chunks)
    alone = [chunk for chunk in chunks if chunk.batch == least_batch]  # a batch speeds up the backbone alone
    timed = notes[0].repeats or alone
    low, middle, high = np.quantile([chunk.seconds for chunk in timed], [0.25, 0.5, 0.75]).tolist()
    return results.Cost(
        tokens=max(chunk.tokens for chunk in chunks),
        budget=_largest(clip.budget for clip in notes),
        parameters=_largest(clip.parameters for clip in notes),
        state_bytes=_largest(clip.state_bytes for clip in notes),
        device_bytes=_largest(clip.device_bytes for clip in notes),
        host_bytes=_largest(clip.host_bytes for clip in notes),
        train_seconds=train_seconds,
        chunk_seconds=middle,
        chunk_quartiles=(low, high),
        chunk_flops=notes[0].flops,
        memory_over_backbone=median(chunk.seconds / chunk.backbone - 1 for chunk in timed),
    )


def _backbone(plan: Plan, row: PlannedRow) -> str | None:
    """Name the weights that a policy ran on, or that a memory's training began from."""
    if row.policy and plan.causal:
        return plan.causal.name
    if row.memory and plan.checkpoint and plan.spec.train.steps:
        return f"{plan.checkpoint.config.memory.name}'s trained backbone"
    return None


def describe(experiment: Experiment, row: PlannedRow) -> results.Row:
    """Make the row's entry, without its scores."""
    entry = results.Row(
        name=row.label,
        perspective=experiment.splits.perspective,
        seed=row.seed,
        kind=row.kind,
        memory=row.memory,
        policy=row.policy,
        model=row.model,
        backbone=_backbone(experiment.plan, row),
        provenance=experiment.provenance(row),
        folder=row.folder(experiment.out).relative_to(experiment.out).as_posix(),
        uses_depth=row.needs_depth and experiment.plan.has_true_depth,
    )
    if row.kind == "control":
        return attrs.evolve(entry, about=CONTROLS[row.name].about)
    if row.swapped:
        return attrs.evolve(entry, kind="control", about="the same model, given another clip's context")
    if not row.reads_latents:
        return entry

    clips = experiment.splits.tests[MEMORY_TEST]
    videos = Videos(row.folder(experiment.out), entry.perspective)
    notes = {clip: videos.notes(MEMORY_TEST, clip) or Notes() for clip in clips}
    entry.stride = experiment.codec.stride
    entry.kept = {clip.name: [chunk.kept for chunk in notes[clip].chunks or ()] for clip in views.shown(clips)}
    if row.policy:
        cost = _cost(list(notes.values()), train_seconds=None)
        return attrs.evolve(entry, cost=attrs.evolve(cost, memory_over_backbone=None))  # it is not timed apart
    record = RowFolder(row.home(experiment.out)).record() or Record()
    return attrs.evolve(
        entry,
        objectives=list(row.objectives),
        teacher=row.teacher.name if row.teacher else None,
        cost=_cost(list(notes.values()), record.seconds),
        curve=record.curve,
        validation=record.validation,
        weights=record.weights,
    )


def _glimpse(experiment: Experiment, entry: results.Row, clip: Clip, predicted: Footage) -> str | None:
    """A picture of what the chunk halfway through the rollout drew on."""
    kept, causal = (entry.kept or {}).get(clip.name, []), experiment.plan.causal
    stride, middle = experiment.codec.stride, len(kept) // 2
    if not kept or not kept[middle]:
        return None
    length = causal.config.block if entry.policy and causal else experiment.spec.model.chunk
    spans = generation.chunks(clip.mark, predicted.info.frames, stride, length)
    if len(spans) != len(kept):  # a policy's row that this run did not ask for, on a model of another block
        return None
    start, _ = spans[middle]
    frame_of = first_frames(start + 1, stride).tolist()
    sources = [frame_of[latent] for latent in kept[middle] if latent < start]
    previews = views.Previews(experiment.out, experiment.scorer)
    return previews.of_sources(predicted, clip, max(frame_of[start], clip.mark), sources)


def with_scores(experiment: Experiment, entry: results.Row) -> results.Row:
    """The entry, with today's scores and previews of the videos in its folder."""
    assert entry.folder is not None
    videos = Videos(experiment.out / entry.folder, entry.perspective)
    shown = views.shown(experiment.splits.tests[MEMORY_TEST])
    tests: dict[str, list[ClipScores]] = {}
    glimpses = {}
    has_model = bool(entry.memory or entry.policy) or not entry.is_control
    for test, clips in experiment.splits.tests_for(has_model).items():
        for clip in clips:
            predicted = videos.finished(test, clip)
            if predicted is None:
                raise MemopsError(
                    f"its video of '{clip.name}' is missing or damaged. Ask for this row to make it again."
                )
            scores = score(experiment, test, clip, predicted)
            tests.setdefault(test, []).append(scores)
            pictures.add_worst(experiment.out, scores, predicted, clip)
            if test == MEMORY_TEST and clip in shown:
                scores.preview = views.Previews(experiment.out, experiment.scorer).of_prediction(predicted, clip)
                if glimpse := _glimpse(experiment, entry, clip, predicted):
                    glimpses[clip.name] = glimpse
    spec = experiment.spec
    entry = attrs.evolve(entry, estimator=spec.estimator.name, depth_estimator=spec.depth_estimator.name)
    mirror = experiment.splits.mirror if MIRROR_TEST in tests else None
    return summary.with_scores(attrs.evolve(entry, glimpses=glimpses or None, mirror=mirror), tests)
