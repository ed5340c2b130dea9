"""Recall for several memories, as results."""

import functools
from pathlib import Path
from typing import Any

import attrs
import torch

from memops import MemopsError, MemoryOperator, list_operators
from memops.errors import one_line
from memops.registry import create
from memops.storage import load_strictly

from ..datasets.base import MEMORY_TEST, VALIDATION, Dataset
from ..datasets.clip import Clip
from ..evaluation.metrics.base import Column
from ..evaluation.recall import Exam, NoSources
from ..evaluation.scores import ClipScores
from ..experiment import protocol
from ..planning import rows, splits, workspace
from ..planning.plan import load_plugins
from ..planning.presets import ABLATIONS, overlaid
from ..planning.request import Request, as_tree
from ..planning.resolver import RECALL, open_dataset, resolve, warn_of_unused_defaults
from ..planning.rows import PlannedRow
from ..planning.spec import Spec
from ..provenance import parts
from ..report import publish, results, summary
from ..report.results import Absence, Results
from ..support.progress import track

DEFAULT_DATA = "walls"
_PRESET = "paper"
"""It gives the chunk, the budget and each memory's own settings."""
_DEFAULTS = {
    "world.context": 1088,
    "world.future": 200,
    "world.test_clips": 8,
    "model.size": [48, 64],
    "model.pace": 0.2,
    "codec.name": "thumbnail",
}
"""A data set changes these, and its own settings, in `defaults["recall"]`."""
_IN_USE = ("world.", "data.", "memory.", "model.size", "model.chunk", "model.memory_frames", "model.pace")
_COLUMNS = {
    "recall": Column(
        "Recall",
        3,
        higher=True,
        note="Recall measures what a memory keeps, not how well it is used. Of the surface that a chunk shows, and "
        "that was seen before but not in the last chunk, it is the share that lies in the frames the memory named. "
        "A sight from before a change does not count, nor does anything held in a state that names no frames.",
    ),
    "frames_kept": Column(
        "Frames",
        1,
        higher=False,
        note="Frames is how many a read drew on. A memory that compresses or warps them may draw on more than fit in "
        "its budget, which makes a high recall easier.",
    ),
}
_NOTHING_NEEDED = "its future shows nothing that was seen before the last chunk and not in it"


def _resolved(request: Request) -> tuple[Spec, Dataset]:
    load_plugins(request)
    asked = request.changes()
    for key in (f"{section}.{name}" for section, values in asked.items() for name in values):
        if not key.startswith(_IN_USE):
            raise MemopsError(f"recall has no use for '{key}'. It takes {', '.join(_IN_USE).replace('.,', '.*,')}.")
    data = request.data or asked.get("data", {}).get("name") or DEFAULT_DATA
    own = open_dataset(data, asked, request.perspective)[1].defaults.get(RECALL, {})
    defaults = as_tree((_DEFAULTS | dict(own)).items())
    changes = overlaid(defaults, asked)
    changes.get("data", {}).pop("name", None)
    opened = open_dataset(data, changes, request.perspective)
    return resolve(_PRESET, changes, data=opened, perspective=request.perspective), opened[1]


def _built(row: PlannedRow, **sizes: Any) -> MemoryOperator:
    assert row.memory is not None
    memory = create("operator", row.memory.name, row.memory.config, **sizes)
    if row.weights is not None:
        load_strictly(memory, row.weights, row.name)
    return memory


def _examine(
    planned: list[PlannedRow], clips: list[Clip], spec: Spec
) -> tuple[dict[PlannedRow, list[ClipScores]], dict[PlannedRow, Exception]]:
    """The scores of each row that has them all, and what stopped each other row."""
    model = spec.model
    codec = create("codec", model.codec.name, model.codec.config, size=model.size)
    scores: dict[PlannedRow, list[ClipScores]] = {row: [] for row in planned}
    errors: dict[PlannedRow, Exception] = {}
    for clip in track(clips, "recall"):
        exam = Exam(clip, codec, chunk=model.chunk, memory_frames=model.memory_frames, pace=model.pace)
        for row in list(scores):
            try:
                found = exam.recall(functools.partial(_built, row), row.seed)
            except Exception as error:  # one memory's fault must not cost the others their scores
                errors[row] = error
                del scores[row]
                continue
            entry = ClipScores(name=clip.name, frames=len(clip) - clip.mark, task=clip.task)
            entry.metrics = {"recall": found.share, "frames_kept": found.frames}
            entry.missing = {"recall": _NOTHING_NEEDED} if found.share is None else {}
            scores[row].append(entry)
    return scores, errors


def _entries(row: PlannedRow, clips: list[ClipScores], perspective: str) -> list[results.Row]:
    """One for each task."""
    assert row.memory is not None
    entry = results.Row(name=row.name, perspective=perspective, seed=row.seed, kind="memory", memory=row.memory)
    entry.uses_depth = row.needs_depth
    entry.provenance = {"memory": parts.describe("operator", row.memory)}
    return [
        summary.with_scores(attrs.evolve(entry, task=task), {MEMORY_TEST: [c for c in clips if c.task == task]})
        for task in dict.fromkeys(clip.task for clip in clips)
    ]


def _keep_earlier_rows(new: Results, out: Path, planned: list[PlannedRow]) -> None:
    """The folder's other rows stay, unless the code behind them has changed."""
    if not (out / "results.json").exists():
        return
    earlier = Results.load(out)
    replaced = {(row.name, row.seed) for row in planned}
    stale = {}
    for row in (row for row in earlier.rows if (row.name, row.seed) not in replaced):
        then = row.provenance or {}
        changed = parts.changes(then, {role: parts.as_it_is_now(part) for role, part in then.items()})
        if earlier.protocol.get("sources") != new.protocol["sources"]:
            changed.append("the code that measures recall changed")
        if changed:
            stale[row.name] = Absence(row.name, f"{'; '.join(changed)}. Ask for it again.")
        else:
            new.rows.append(row)
    new.stale = list(stale.values()) or None


def _sizes_note(clips: list[Clip], spec: Spec) -> str:
    shortest, longest = min(clip.mark for clip in clips), max(clip.mark for clip in clips)
    history = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    return (
        f"Untrained memories, after {history} latents of history, with a budget of {spec.model.memory_frames} frames "
        f"and chunks of {spec.model.chunk}."
    )


def recall(request: Request) -> Results:
    """Without `request.memory`, every memory that names its sources, and GIM under each pruning rule."""
    assert request.out is not None
    spec, dataset = _resolved(request)
    asked = request.memory or [*list_operators(), *ABLATIONS["pruning"]]
    planned, lost = rows.plan(asked, request.seed, spec, trained=None)
    warn_of_unused_defaults(spec)
    if not planned and not lost:
        raise MemopsError("recall has no controls. Name a memory.")
    clips = splits.read_split(dataset, VALIDATION if spec.world.validation else MEMORY_TEST, spec)
    tested = splits.Splits(dataset.label or spec.dataset.name, spec.perspective, [], {MEMORY_TEST: clips})
    if not tested.has_depth:
        raise MemopsError(f"recall needs true depth, which not every clip of '{tested.label}' has")

    sizes = {"size": list(spec.model.size), "chunk": spec.model.chunk, "memory_frames": spec.model.memory_frames}
    shared = {"recall": sizes, "data_hashes": {spec.perspective: tested.hashes()}}
    with workspace.locked(request.out):
        workspace.claim(request.out, {"command": "recall", **shared})
        scores, errors = _examine(planned, clips, spec)
        entries = [entry for row, own in scores.items() for entry in _entries(row, own, spec.perspective)]
        described = {"data": tested.label, **shared, "sources": {"recall": parts.describe_code("", Exam).source}}
        found = protocol.new_results(spec, described, entries, torch.device("cpu"))
        found.columns, found.notes = _COLUMNS, [_sizes_note(clips, spec)]
        found.failures = [Absence(name, "its plugin failed to load") for name in lost]
        for row, error in errors.items():
            if isinstance(error, NoSources) and row.name not in request.memory:
                found.notes.append(f"{row.name} is left out: {error}.")
            else:
                found.failures.append(Absence(row.name, one_line(error), row.seed))
        _keep_earlier_rows(found, request.out, planned)
        publish.publish(request.out, found)
    return found
