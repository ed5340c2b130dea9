"""Any model's predictions, scored from their files."""

import shutil
from contextlib import ExitStack
from itertools import count as counting
from pathlib import Path

import attrs

from memops import MemopsError
from memops.errors import one_line
from memops.files.storage import atomic

from ..datasets import layout
from ..datasets.base import MEMORY_TEST
from ..datasets.folder import Folder
from ..evaluation.scores import ClipScores
from ..evaluation.scoring import Scorer
from ..experiment import protocol
from ..experiment.row_provenance import data_part
from ..planning import workspace
from ..planning.plan import resolved
from ..planning.request import Request
from ..planning.spec import Spec
from ..planning.splits import Splits
from ..report import merge, publish, summary, views
from ..report.results import Absence, Results, Row
from ..support.faults import Faults
from ..support.progress import track
from ..training.processes import Cluster
from .alignment import Alignment
from .prediction_files import Prediction, find

_FIXED_FOR_A_FOLDER = (
    "size",
    "fit",
    "horizon",
    "official_frames",
    "pose_frames",
    "dino_model",
    "estimator",
    "depth_estimator",
)


def _row(name: str, splits: Splits, predictions: list[Prediction], previews: views.Previews, spec: Spec) -> list[Row]:
    shown = views.shown(splits.tests.get(MEMORY_TEST, []))
    tests: dict[str, list[ClipScores]] = {}
    for prediction in predictions:
        scores = prediction.score(previews.scorer)
        if prediction.clip is not None and prediction.clip in shown:
            scores.preview = previews.of_prediction(prediction.footage, prediction.covered)
        tests.setdefault(prediction.test, []).append(scores)
    row = Row(name=name, perspective=splits.perspective, seed=0, kind="prediction", mirror=splits.mirror)
    row.estimator, row.depth_estimator = spec.estimator.name, spec.depth_estimator.name
    return summary.Truths(splits.tests, previews.scorer).by_task(summary.with_scores(row, tests))


def _with_earlier_rows(results: Results, out: Path, accept_changes: bool) -> Results:
    """The folder's other rows stay, if they were scored in the same way. Otherwise their file is kept beside it."""
    if not (out / "results.json").exists():
        return results
    earlier = Results.load(out)
    replaced = {(row.name, row.perspective) for row in results.rows}
    earlier.rows = [row for row in earlier.rows if (row.name, row.perspective) not in replaced]
    if not earlier.rows:
        return results
    try:
        merged = merge.merge([results, earlier], accept_changes=accept_changes)
    except MemopsError as error:
        copy = next(path for number in counting(1) if not (path := out / f"results-old-{number}.json").exists())
        with atomic(copy) as draft:
            shutil.copyfile(out / "results.json", draft)
        reason = f"{one_line(error).partition(': ')[2]} Its scores are in {copy.name}; score it again."
        results.stale = [Absence(name, reason) for name in dict.fromkeys(row.name for row in earlier.rows)]
        return results
    return attrs.evolve(merged, runs=None, stale=None)


def score(request: Request, predicted: Path, name: str | None = None, alignment: Alignment | None = None) -> Results:
    """Score the predictions in a folder against `request.data`, as one more row of `request.out`."""
    assert request.out is not None
    found = resolved(request, default_preset="paper")
    if not isinstance(found.dataset, Folder):
        raise MemopsError(f"{request.data}: no such folder. score takes a root in MIND's layout.")
    spec, out, root = found.spec, request.out, found.dataset.root
    sides, faults = [], Faults()
    for perspective in [request.perspective] if request.perspective else layout.sides(predicted):
        with faults.caught():
            sides.append(find(root, layout.side(predicted, perspective), perspective, spec, alignment))
    faults.check()

    cluster = Cluster(spec.run.device)
    scorer = Scorer(
        spec.scoring, request.cache or out / "cache", cluster.device, data_part(spec.dataset, found.dataset).source
    )
    shared = protocol.scoring_protocol(spec, [splits for splits, _ in sides], scorer)
    with ExitStack() as held:
        with cluster.together():
            if cluster.is_main:
                held.enter_context(workspace.locked(out))
                workspace.claim(out, {"command": "score"} | {key: shared[key] for key in _FIXED_FOR_A_FOLDER})
                scorer.warn()
        with cluster.together():
            for prediction in track(cluster.share([one for _, side in sides for one in side]), "scoring"):
                prediction.score(scorer)
                if prediction.clip is not None:
                    scorer.floor(prediction.clip)
        with cluster.together():
            if cluster.is_main:
                previews = views.Previews(out, scorer)
                label = name or predicted.resolve().name
                rows = [row for splits, side in sides for row in _row(label, splits, side, previews, spec)]
                results = protocol.new_results(spec, shared, rows, cluster.device)
                results.columns = scorer.columns
                results.views = {s.perspective: previews.views(s.tests.get(MEMORY_TEST, [])) for s, _ in sides}
                publish.publish(out, _with_earlier_rows(results, out, request.accept_changes))
    return Results.load(out)
