"""Recall for several memories, as results."""

from pathlib import Path

import attrs
import torch

from memops import MemopsError, list_operators
from memops.errors import one_line
from memops.registry import create

from ..datasets.base import MEMORY_TEST, VALIDATION, Dataset
from ..datasets.clip import Clip
from ..evaluation.metrics.base import Column
from ..evaluation.recall import Exam, NoSources, memory_factory
from ..evaluation.score_cache import Measurements
from ..evaluation.scores import ClipScores
from ..experiment import protocol
from ..experiment.row_provenance import data_part, with_weights
from ..planning import rows, splits, workspace
from ..planning.plan import load_plugins
from ..planning.presets import ABLATIONS, RECALL, RECALL_SIZES, overlaid
from ..planning.request import Request
from ..planning.resolver import dataset_defaults, open_dataset, resolve, split_named_memories, warn_of_unused_defaults
from ..planning.rows import PlannedRow
from ..planning.spec import Spec
from ..provenance import parts
from ..provenance.fingerprints import fingerprint
from ..report import publish, results, summary
from ..report.results import Absence, Results
from ..support.progress import track

DEFAULT_DATA = "walls"
_PRESET = "paper"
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
    general, _ = split_named_memories(asked)
    for key in (f"{section}.{name}" for section, values in general.items() for name in values):
        if not key.startswith(_IN_USE):
            raise MemopsError(f"recall has no use for '{key}'. It takes {', '.join(_IN_USE).replace('.,', '.*,')}.")
    data = request.data or asked.get("data", {}).get("name") or DEFAULT_DATA
    _, dataset = open_dataset(data, asked, request.perspective)
    defaults = overlaid(RECALL_SIZES, dataset_defaults(dataset, RECALL))
    opened = open_dataset(data, overlaid(defaults, asked), request.perspective)
    return resolve(_PRESET, asked, data=opened, perspective=request.perspective, over_preset=defaults), opened[1]


def _examine(
    planned: list[PlannedRow], clips: list[Clip], spec: Spec, cache: Path, method: str
) -> tuple[dict[PlannedRow, list[ClipScores]], dict[PlannedRow, Exception]]:
    """Return the scores of each row that has them all, and what stopped each other row.

    Each score is kept in the `cache`, under the digest of the `method` and of its memory.
    """
    model = spec.model
    codec = create("codec", model.codec.name, model.codec.config, size=model.size)
    keys = {row: (_provenance(row)["memory"].key, row.seed) for row in planned}
    scores: dict[PlannedRow, list[ClipScores]] = {row: [] for row in planned}
    errors: dict[PlannedRow, Exception] = {}
    for clip in track(clips, "recall"):
        known = Measurements(cache / "recall", clip.digest, method)
        if missing := [row for row in scores if keys[row] not in known]:
            exam = Exam(clip, codec, chunk=model.chunk, memory_frames=model.memory_frames, pace=model.pace)
        for row in missing:
            assert row.memory is not None
            try:
                found = exam.recall(memory_factory(row.memory, row.weights), row.seed)
                known[keys[row]] = {"recall": found.share, "frames_kept": found.frames}
            except Exception as error:  # one memory's fault must not cost the others their scores
                errors[row] = error
                del scores[row]
            known.save()
        for row in scores:
            entry = ClipScores(name=clip.name, frames=len(clip) - clip.mark, task=clip.task, metrics=known[keys[row]])
            entry.missing = {"recall": _NOTHING_NEEDED} if entry.metrics["recall"] is None else {}
            scores[row].append(entry)
    return scores, errors


def _provenance(row: PlannedRow) -> parts.Provenance:
    assert row.memory is not None
    return {"memory": with_weights(parts.describe("operator", row.memory), row.weights)}


def _method(spec: Spec, dataset: Dataset) -> str:
    """Return the digest of all that a score rests on, but for its memory and its clip."""
    sizes = {key: getattr(spec.model, key) for key in ("size", "chunk", "memory_frames", "pace")}
    exam = parts.describe_code("recall", Exam, config=sizes)
    return fingerprint(exam.key, parts.describe("codec", spec.model.codec).key, data_part(spec.dataset, dataset).source)


def _entries(row: PlannedRow, clips: list[ClipScores], perspective: str) -> list[results.Row]:
    """One for each task."""
    assert row.memory is not None
    entry = results.Row(name=row.name, perspective=perspective, seed=row.seed, kind="memory", memory=row.memory)
    entry.uses_depth = row.needs_depth
    entry.provenance = _provenance(row)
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
        then = {role: parts.completed(part) for role, part in (row.provenance or {}).items()}
        changed = parts.changes(then, {role: parts.as_it_is_now(part) for role, part in then.items()})
        if earlier.protocol.get("sources") != new.protocol["sources"]:
            changed.code.append("measurement")
        if changed:
            stale[row.name] = Absence(row.name, f"{changed}. Ask for it again.")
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
    """Without `request.memory`, every memory that names its sources, and GIM under each pruning rule.

    By default there are 1,088 latents of history, with a budget and chunks of 20, in `walls` with 16 rooms. Each of 8
    clips is read 10 times, with the true frames written in between. `gap` has 16 clips, each away for 1,024 frames;
    they, and those of `suite`, are read once, at the mark. Visibility is decided on 24×32 depth maps, and a sight from
    before a surface changed does not count. Results have `metrics["recall"]` and `metrics["frames_kept"]`.
    """
    assert request.out is not None
    spec, dataset = _resolved(request)
    asked = request.memory or [*list_operators(), *ABLATIONS["pruning"]]
    memories, lost = rows.memory_rows(asked, spec, trained=None)
    planned = rows.with_seeds(memories, request.seed, spec)
    warn_of_unused_defaults(dataset, RECALL)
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
        method = _method(spec, dataset)
        scores, errors = _examine(planned, clips, spec, request.out / "cache", method)
        entries = [entry for row, own in scores.items() for entry in _entries(row, own, spec.perspective)]
        described = {"data": tested.label, **shared, "sources": {"recall": method}}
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
