"""A row's way from clips to a checkpoint."""

import attrs

from memops import Objective, Teacher, WorldModel, seeds
from memops.learner import Learner
from memops.model import read_config
from memops.registry import create, registry

from ..planning.rows import PlannedRow, slug
from ..provenance.parts import Provenance, changes
from ..support.messages import log
from ..support.progress import bar
from ..training import loop
from ..training.samples import Encoded, Samples
from ..training.trackers import tracking
from .row_folder import RowFolder
from .row_provenance import GENERATION
from .run_state import Experiment
from .validation import Monitor


def _objectives(row: PlannedRow, width: int, teacher: Teacher | None) -> dict[str, Objective]:
    objectives = {}
    for choice in row.objectives:
        taught = teacher if registry().find("objective", choice.name).needs_teacher else None
        grid, channels = ((0, 0), 0) if taught is None else (taught.grid, taught.width)
        with seeds.seeded(row.seed, choice.name):
            objectives[choice.name] = create(
                "objective", choice.name, choice.config, width=width, grid=grid, channels=channels
            )
    return objectives


def _prepare(experiment: Experiment, row: PlannedRow) -> tuple[Learner, Samples]:
    spec, cluster, clips = experiment.spec, experiment.cluster, experiment.train_clips
    with cluster.together():
        model = experiment.model_to_train(row)
        teacher = experiment.build_teacher() if row.teacher else None
        learner = Learner(model, _objectives(row, model.backbone.width, teacher))
        texts = experiment.texts(clips, model.backbone)
        for clip in cluster.share(clips) if row.needs_depth else ():
            experiment.depth(clip, len(clip))
    with cluster.together():
        encoded = [
            Encoded(
                clip=clip,
                latents=experiment.latents(clip, len(clip)),
                features=None if teacher is None else experiment.features(clip, teacher),
                text=None if texts is None else texts[number],
                depth=experiment.depth(clip, len(clip)) if row.needs_depth else None,
            )
            for number, clip in enumerate(clips)
        ]
    return learner, Samples(encoded, spec.train, spec.model.chunk, experiment.codec.stride, row.seed)


def _train(experiment: Experiment, row: PlannedRow, folder: RowFolder) -> tuple[WorldModel | None, loop.Record]:
    """Only the main process is sure to get the model."""
    spec, cluster = experiment.spec, experiment.cluster
    if not spec.train.steps:
        return experiment.model_to_train(row), loop.Record()
    learner, samples = _prepare(experiment, row)

    def current_model() -> WorldModel | None:
        if cluster.size == 1 or spec.train.parallel != "fsdp":
            return learner.model
        weights = cluster.unsharded(learner.model.state_dict())
        if not cluster.is_main:
            return None
        copy = experiment.model_to_train(row)
        copy.load_state_dict(weights)
        return copy.to(cluster.device)

    logs = spec.monitor.log if cluster.is_main else ()
    with (
        bar(f"{row.name}, seed {row.seed}: training", spec.train.steps) as progress,
        tracking(logs, experiment.out, f"{slug(row.name)}-seed-{row.seed}") as trackers,
    ):
        monitor = Monitor(experiment, row, current_model, progress, trackers)
        record = loop.train(learner, samples, cluster, folder.snapshot, monitor)
    return current_model(), record


def _for_training(provenance: Provenance) -> Provenance:
    return {role: part for role, part in provenance.items() if role != GENERATION}


def _trained_alike(experiment: Experiment, row: PlannedRow, folder: RowFolder) -> RowFolder | None:
    """A folder that already holds this very training: set-aside work, or this row under another value of --vary."""
    wanted = _for_training(experiment.lineage.of(row))
    for other in (*folder.earlier_versions(), *(RowFolder(row.home(out)) for out in experiment.plan.relatives)):
        recorded = other.provenance() or {}
        if other.is_trained and not changes(_for_training(recorded), wanted) and not other.why_stale(recorded, False):
            return other
    return None


def trained_model(experiment: Experiment, row: PlannedRow, folder: RowFolder | None = None) -> WorldModel:
    """Rollouts always come from saved weights, so that a resumed run makes the same ones."""
    assert row.memory is not None
    if experiment.plan.checkpoint and not experiment.spec.train.steps:
        return experiment.model_to_train(row)
    checkpoint = (folder or RowFolder(row.home(experiment.out))).checkpoint
    stored, _ = read_config(checkpoint)  # a pretrained base has replaced the sizes that the settings give
    config = attrs.evolve(stored, sampler=experiment.spec.model.sampler, base=experiment.spec.model.base)
    return WorldModel.restored(config, checkpoint, released=False, codec=experiment.codec)


def _make_checkpoint(experiment: Experiment, row: PlannedRow, folder: RowFolder) -> None:
    model: WorldModel | None
    if twin := _trained_alike(experiment, row, folder):
        log.info(f"{row.name}, seed {row.seed}: reusing the same training from {twin.path}")
        model, record = trained_model(experiment, row, twin), twin.record()
    else:
        model, record = _train(experiment, row, folder)
    with experiment.cluster.together():
        if experiment.cluster.is_main:
            assert model is not None and record is not None
            model.save_pretrained(folder.checkpoint)
            folder.save_record(record)


def train(experiment: Experiment, row: PlannedRow) -> None:
    """Leave the row's checkpoint in its folder, unless it is there. Nothing of training stays on the device."""
    cluster, folder = experiment.cluster, RowFolder(row.home(experiment.out))
    if experiment.plan.checkpoint and not experiment.spec.train.steps:
        return
    if not all(cluster.gather(folder.is_trained)):
        _make_checkpoint(experiment, row, folder)
        cluster.release()
    folder.snapshot.unlink(missing_ok=True)
