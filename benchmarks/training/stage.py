"""Train one row. A row's `training` digest covers all the code that this file imports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import attrs
from torch import nn

from memops import Objective, Teacher, WorldModel, seeds
from memops.config import Choice
from memops.nn.learner import Learner
from memops.registry import create, registry

from ..datasets.clip import Clip, latent_count
from ..datasets.habits import recorded
from . import loop
from .checkpoint import Heads, RowModel
from .config import TrainConfig
from .inputs import Inputs
from .processes import Cluster
from .samples import Encoded, Samples

CurrentModel = Callable[[], WorldModel | None]
"""Gives the main process the weights so far. Every process must call it."""


@attrs.frozen(eq=False, kw_only=True)
class Training:
    """All that a training depends on. Every seed derives from the model's."""

    model: RowModel
    config: TrainConfig
    objectives: tuple[Choice, ...]
    clips: Sequence[Clip]
    inputs: Inputs


@attrs.frozen(eq=False)
class Trained:
    """Only the main process is sure to get the `model` and the `heads`."""

    model: WorldModel | None
    record: loop.Record
    heads: Heads | None = None


def long_enough(clips: Sequence[Clip], stride: int, chunk: int) -> list[Clip]:
    """Return the clips that hold a chunk and some history."""
    return [clip for clip in clips if latent_count(len(clip), stride) > chunk]


def _objectives(job: Training, width: int, teacher: Teacher | None) -> dict[str, Objective]:
    objectives = {}
    for choice in job.objectives:
        taught = teacher if registry().find("objective", choice.name).needs_teacher else None
        grid, channels = ((0, 0), 0) if taught is None else (taught.grid, taught.width)
        with seeds.seeded(job.model.seed, choice.name):
            objectives[choice.name] = create(
                "objective", choice.name, choice.config, width=width, grid=grid, channels=channels
            )
    return objectives


def _prepare(job: Training, cluster: Cluster) -> tuple[Learner, Samples]:
    inputs, chunk = job.inputs, job.model.config.chunk
    clips = long_enough(job.clips, inputs.codec.stride, chunk)
    with cluster.together():
        model = job.model.initial(inputs.codec)
        needs_teacher = any(registry().find("objective", choice.name).needs_teacher for choice in job.objectives)
        teacher = inputs.build_teacher() if needs_teacher else None
        learner = Learner(model, _objectives(job, model.backbone.width, teacher))
        texts = inputs.cache.texts(clips, model.backbone)
        for clip in cluster.share(clips) if model.memory.needs_depth else ():
            inputs.depth(clip, len(clip))
    with cluster.together():
        encoded = [
            Encoded(
                clip=clip,
                latents=inputs.latents(clip, len(clip)),
                features=None if teacher is None else inputs.features(clip, teacher),
                text=None if texts is None else texts[number],
                depth=inputs.depth(clip, len(clip)) if model.memory.needs_depth else None,
            )
            for number, clip in enumerate(clips)
        ]
    return learner, Samples(encoded, job.config, chunk, inputs.codec.stride, job.model.seed)


def _heads(job: Training, learner: Learner, cluster: Cluster) -> Heads | None:
    kept = [own for own in job.objectives if type(learner.objectives[own.name]).predict is not Objective.predict]  # type: ignore[attr-defined]
    if not kept or job.inputs.teacher is None:
        return None
    predicting = nn.ModuleDict({choice.name: learner.objectives[choice.name] for choice in kept})
    return Heads(tuple(kept), job.inputs.teacher, cluster.unsharded(predicting.state_dict()))


def train(
    job: Training,
    cluster: Cluster,
    snapshot: Path,
    watching: Callable[[CurrentModel], AbstractContextManager[loop.Watcher]],
) -> Trained:
    """Train to the last step, going on from the `snapshot` if there is one."""
    if not job.config.steps:
        return Trained(job.model.initial(job.inputs.codec), loop.Record())
    learner, samples = _prepare(job, cluster)

    def current_model() -> WorldModel | None:
        if cluster.size == 1 or job.config.parallel != "fsdp":
            return learner.model
        weights = cluster.unsharded(learner.model.state_dict())
        if not cluster.is_main:
            return None
        copy = job.model.initial(job.inputs.codec)
        copy.load_state_dict(weights)
        return copy.to(cluster.device)

    with watching(current_model) as watcher:
        record = loop.train(learner, samples, cluster, snapshot, watcher)
    if (model := current_model()) is not None:
        start = job.model.checkpoint
        model.trained_on = recorded(job.clips, model.config.perspective, start.folder if start else None)
    return Trained(model, record, _heads(job, learner, cluster))
