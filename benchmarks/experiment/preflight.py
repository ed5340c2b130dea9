"""What can be found wrong before training starts: weights, settings that cannot build, data and disk space."""

import math
import shutil
from pathlib import Path

import torch

from memops import MemopsError, WorldModel
from memops.config import Choice
from memops.registry import create

from ..datasets.clip import latent_count
from ..datasets.importers import agreement
from ..training.loop import micro_batches
from . import teaching
from .experiment import Experiment
from .faults import Faults
from .models import starting_model
from .progress import say

_CHECKED_CLIPS = 3


def _model(experiment: Experiment) -> WorldModel:
    """A model for the parts that all rows share, with a memory that is known to build."""
    checkpoint = experiment.request.checkpoint
    memory = experiment.request.rows[0].memory if checkpoint and experiment.request.rows else None
    memory = memory or (checkpoint.config.memory if checkpoint else Choice("recent"))
    return starting_model(experiment.config(memory), 0, checkpoint)


def _free(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


def _disk(experiment: Experiment, model: WorldModel | None) -> None:
    request, cache, teacher = experiment.request, experiment.cache, experiment.teacher
    tests = [clip for clips in request.data.tests.values() for clip in clips]
    arrays = [cache.latent_array(clip, len(clip)) for clip in experiment.train_clips]
    arrays += [cache.latent_array(clip, clip.mark) for clip in tests]
    arrays += [cache.feature_array(clip, teacher) for clip in experiment.train_clips if teacher]
    cached = sum(array.missing_bytes for array in set(arrays))

    unfinished = sum(not (row.folder(request.out) / "row.json").exists() for row in request.rows)
    trained = model is not None and request.settings.train.steps > 0
    weights = sum(p.nbytes for p in model.parameters() if p.requires_grad) if model and trained else 0
    frames = sum(request.settings.score.frames(len(clip) - clip.mark) for clip in tests)
    videos = frames * math.prod(request.settings.model.size) // 8  # H.264 at our quality: about a bit a pixel
    # A snapshot holds the weights and two moments, and its draft is written beside it.
    written = unfinished * (weights + videos) + bool(unfinished) * (6 * weights + 4 * videos)
    say(f"disk: about {cached / 1e9:.2f} GB more for caches, and {written / 1e9:.2f} GB for checkpoints and videos")
    together = request.cache.is_relative_to(request.out)
    needs = {request.out: written + cached} if together else {request.out: written, request.cache: cached}
    for folder, need in needs.items():
        if need > (free := _free(folder)):
            raise MemopsError(
                f"{folder}: needs about {need / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free. "
                "Free some space, or put --out or --cache on another disk."
            )


def _data(experiment: Experiment) -> None:
    data, chunk = experiment.data, experiment.settings.model.chunk
    if short := len(data.train) - len(experiment.train_clips):
        longest = max(latent_count(len(clip), experiment.codec.stride) for clip in data.train)
        if not experiment.train_clips:
            raise MemopsError(
                f"the longest training clip has {longest} latents, and training needs more than a chunk of "
                f"{chunk}. Use longer clips, or lower model.chunk."
            )
        say(f"warning: {short} training clips are no longer than a chunk of {chunk} latents, and are left out")


def _weights(experiment: Experiment, model: WorldModel) -> None:
    """Use each pretrained part once, unless all that it is needed for is cached."""
    faults, codec, cache = Faults(), experiment.codec, experiment.cache
    with faults.caught(), torch.no_grad():
        next(codec.encode([torch.zeros(*codec.size, 3, dtype=torch.uint8)]))
    with faults.caught():
        cache.texts(experiment.data.clips, model.backbone.to(experiment.cluster.device))
    with faults.caught():
        teacher, clips = experiment.teacher, experiment.train_clips
        if teacher and any(cache.feature_array(clip, teacher).missing_bytes for clip in clips):
            teaching.try_out(teacher, clips[0])
    faults.check()


def _memories(experiment: Experiment, model: WorldModel) -> None:
    shape = {"width": model.memory.width, "latent_shape": model.memory.latent_shape, "budget": model.memory.budget}
    for row in experiment.request.rows:
        try:
            assert row.memory
            create("operator", row.memory.name, row.memory.config, **shape)
        except Exception as error:  # a plugin's own error is its row's failure, and stops nothing else
            if isinstance(error, MemopsError):
                raise


def check(experiment: Experiment, every_clip: bool = False) -> None:
    """Raises all faults together, and prints warnings."""
    faults, model, settings = Faults(), None, experiment.settings
    with faults.caught():
        _data(experiment)
    with faults.caught():
        micro_batches(settings.train, experiment.cluster)
    with faults.caught():
        model = _model(experiment)
        _weights(experiment, model)
    with faults.caught():
        if model:
            _memories(experiment, model)
    with faults.caught():
        _disk(experiment, model)
    read = [clip for clip in experiment.data.clips if clip.folder]
    for clip in read if every_clip else read[:: max(len(read) // _CHECKED_CLIPS, 1)][:_CHECKED_CLIPS]:
        with faults.caught():
            agreement.warn(clip, decode_all=every_clip)
    agreement.warn_of_records(read)
    faults.check()
    experiment.scorer.warn()
