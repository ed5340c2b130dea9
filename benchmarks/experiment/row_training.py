"""Leave a row's checkpoint in its folder: by training it, or by finding the same training elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from memops import WorldModel

from ..planning.rows import PlannedRow, slug
from ..provenance.parts import Provenance
from ..support.messages import log
from ..support.progress import bar
from ..training import stage
from ..training.checkpoint import Heads
from ..training.trackers import tracking
from .row_folder import RowFolder
from .row_provenance import GENERATION
from .run_state import Experiment
from .staleness import changes_since
from .validation import Monitor


def _trained_alike(experiment: Experiment, row: PlannedRow) -> RowFolder | None:
    """Find this very training: in set-aside work, under another name, or under another value of --vary."""
    wanted: Provenance = experiment.provenance(row)
    for out in (experiment.out, *experiment.plan.relatives):
        for other in map(RowFolder, sorted(out.glob(f"rows/*/*seed-{row.seed}"))):
            recorded = experiment.lineage.recorded(other) or {}
            if GENERATION not in recorded or not other.is_trained:
                continue
            if not changes_since(experiment, other, wanted | {GENERATION: recorded[GENERATION]}):
                return other
    return None


def trained_model(experiment: Experiment, row: PlannedRow, folder: RowFolder) -> WorldModel:
    saved = None if experiment.only_evaluates else folder.checkpoint
    return experiment.row_model(row).trained(experiment.codec, saved)


def _make_checkpoint(experiment: Experiment, row: PlannedRow, folder: RowFolder) -> None:
    spec, cluster = experiment.spec, experiment.cluster
    title = f"{row.name}, seed {row.seed}"

    @contextmanager
    def watching(current_model: stage.CurrentModel) -> Iterator[Monitor]:
        logs = spec.monitor.log if cluster.is_main else ()
        run_name, run_id = f"{slug(row.name)}-seed-{row.seed}", folder.tracker_id() if logs else ""
        with (
            bar(f"{title}: training", spec.train.steps) as progress,
            tracking(logs, experiment.out, run_name, run_id) as trackers,
        ):
            yield Monitor(experiment, row, current_model, progress, trackers)

    if twin := _trained_alike(experiment, row):
        log.info(f"{title}: reusing the same training from {twin.path}")
        record = twin.record()
        assert record is not None
        trained = stage.Trained(trained_model(experiment, row, twin), record, Heads.load(twin.checkpoint))
    else:
        trained = stage.train(experiment.training(row), cluster, folder.snapshot, watching)
    with cluster.together():
        if cluster.is_main:
            assert trained.model is not None
            trained.model.save_pretrained(folder.checkpoint)
            if trained.heads:
                trained.heads.save(folder.checkpoint)
            folder.save_record(trained.record)


def train(experiment: Experiment, row: PlannedRow) -> None:
    """Train one row and save its checkpoint, unless that is there. Nothing of training stays on the device."""
    cluster, folder = experiment.cluster, RowFolder(row.home(experiment.out))
    if experiment.only_evaluates:
        return
    if not all(cluster.gather(folder.is_trained)):
        _make_checkpoint(experiment, row, folder)
        cluster.release()
    folder.snapshot.unlink(missing_ok=True)
