"""What can be found wrong before training starts: weights, settings that cannot build, data and disk space."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch

from memops import MemopsError, Teacher, WorldModel
from memops.config import Choice
from memops.guards.isolation import isolated
from memops.model import ModelConfig
from memops.registry import create

from ..datasets.clip import Clip, latent_count
from ..importing import agreement
from ..planning.rows import PlannedRow
from ..support.faults import Faults
from ..support.messages import log
from ..support.progress import bar
from ..training import trackers
from ..training.arrays import Array
from ..training.loop import micro_batches
from .row_folder import RowFolder
from .run_state import Experiment

_CHECKED_CLIPS = 3
_TIMED_FRAMES = 96
_PLAIN_MEMORY = Choice("recent")
_SNAPSHOT_COPIES = 6
"""A snapshot holds the weights and two moments, and its draft is written beside it."""
_CONTROL_VIDEOS = 4
_PIXELS_A_BYTE = 8
"""H.264 at our quality."""


@contextmanager
def _only_bad_input() -> Iterator[None]:
    """A plugin's own fault is left to fail its rows, and stops nothing else."""
    bad_input = None
    with suppress(Exception), isolated():
        try:
            yield
        except MemopsError as error:
            bad_input = error
    if bad_input is not None:
        raise bad_input


def _free(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


def _feature_arrays(experiment: Experiment, teacher: Teacher | None) -> list[Array]:
    if teacher is None:
        return []
    return [experiment.inputs.cache.feature_array(clip, teacher) for clip in experiment.train_clips]


@torch.no_grad()
def _try_out(teacher: Teacher, clip: Clip) -> None:
    """Load its weights, and show it one frame."""
    depths = clip.footage.depth()
    if teacher.needs_depth and depths is None:
        raise MemopsError(f"the teacher {type(teacher).__name__} needs true depth. For footage, use dinov2 or colour.")
    pixels = next(clip.pixels(teacher.size, 0, 1)).permute(2, 0, 1)[None, None] / 255
    depth = None if depths is None else next(depths)[None, None].clone()
    teacher.cpu()(pixels, clip.cameras.take([0]), depth)


def _disk(experiment: Experiment, model: WorldModel | None, teacher: Teacher | None) -> None:
    plan, spec, cache = experiment.plan, experiment.spec, experiment.inputs.cache
    tests = [clip for clips in plan.splits.tests.values() for clip in clips]
    arrays = [cache.latent_array(clip, len(clip)) for clip in experiment.train_clips]
    arrays += [cache.latent_array(clip, clip.mark) for clip in tests]
    cached = sum(array.missing_bytes for array in {*arrays, *_feature_arrays(experiment, teacher)})

    unfinished = sum(not RowFolder(row.folder(plan.out)).result_file.exists() for row in plan.rows)
    weights = sum(p.nbytes for p in model.parameters() if p.requires_grad) if model and spec.train.steps else 0
    frames = sum(spec.score.frames(len(clip) - clip.mark) for clip in tests)
    videos = frames * math.prod(spec.model.size) // _PIXELS_A_BYTE
    written = unfinished * (weights + videos)
    if unfinished:
        written += _SNAPSHOT_COPIES * weights + _CONTROL_VIDEOS * videos
    log.info(f"disk: about {cached / 1e9:.2f} GB more for caches, and {written / 1e9:.2f} GB for weights and videos")
    together = plan.cache.is_relative_to(plan.out)
    needs = {plan.out: written + cached} if together else {plan.out: written, plan.cache: cached}
    for folder, need in needs.items():
        if need > (free := _free(folder)):
            raise MemopsError(
                f"{folder}: needs about {need / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free. "
                "Free some space, or put --out or --cache on another disk."
            )


def _training_clips(experiment: Experiment) -> None:
    spec, clips = experiment.spec, experiment.splits.train
    if not spec.train.steps or not any(row.memory for row in experiment.plan.rows):
        return
    if not experiment.train_clips:
        longest = max(latent_count(len(clip), experiment.codec.stride) for clip in clips)
        raise MemopsError(
            f"the longest training clip has {longest} latents, and training needs more than a chunk of "
            f"{spec.model.chunk}. Use longer clips, or lower model.chunk."
        )
    if short := len(clips) - len(experiment.train_clips):
        log.warning(f"{short} training clips are left out, being no longer than a chunk of {spec.model.chunk}")
    if spec.monitor.clips and not experiment.splits.monitored:
        log.info("note: with no spare validation clips, training shows only its losses. Set data.hold_out for some.")


def _weights(experiment: Experiment, model: WorldModel, teacher: Teacher | None) -> None:
    """Use each pretrained part once, unless all that it is needed for is cached."""
    faults, codec = Faults(), experiment.codec
    with faults.caught(), torch.no_grad():
        if experiment.codec_is_ready:
            next(iter(codec.encode([torch.zeros(*codec.size, 3, dtype=torch.uint8)])))
    with faults.caught():
        experiment.inputs.cache.texts(experiment.splits.clips, model.backbone.to(experiment.cluster.device))
    with faults.caught(), _only_bad_input():
        if teacher is not None and any(array.missing_bytes for array in _feature_arrays(experiment, teacher)):
            _try_out(teacher, experiment.train_clips[0])
    faults.check()


def _memories(experiment: Experiment, model: WorldModel) -> None:
    sizes = {"width": model.memory.width, "latent_shape": model.memory.latent_shape, "budget": model.memory.budget}
    checkpoint = experiment.plan.checkpoint
    for row in experiment.plan.rows:
        if row.memory is None:
            continue
        with _only_bad_input():
            if row.weights is not None or (checkpoint and checkpoint.config.memory != row.memory):
                experiment.row_model(row).initial(experiment.codec)
            else:
                create("operator", row.memory.name, row.memory.config, **sizes)


def _decode_all(clips: list[Clip], faults: Faults) -> None:
    """Progress goes by frames, since one of MIND's clips takes minutes."""
    total, finished = sum(map(len, clips)), 0
    with suppress(MemopsError):  # it is reported below
        began = time.perf_counter()
        timed = sum(1 for _ in clips[0].pixels(None, 0, min(len(clips[0]), _TIMED_FRAMES)))
        estimate = timedelta(seconds=math.ceil((time.perf_counter() - began) * total / timed))
        log.info(f"decoding {len(clips)} clips, {total:,} frames in all, will take about {estimate}")
    with bar("decoding and checking clips", total) as report:
        for clip in clips:
            with faults.caught():
                for number, _ in enumerate(clip.pixels()):
                    report(finished + number)
                agreement.warn(clip)
            finished += len(clip)
        report(total)


def _footage(experiment: Experiment, every_clip: bool, faults: Faults) -> None:
    on_disk = [clip for clip in experiment.splits.clips if clip.folder]
    if every_clip and on_disk:
        _decode_all(on_disk, faults)
    else:
        for clip in on_disk[:: max(len(on_disk) // _CHECKED_CLIPS, 1)][:_CHECKED_CLIPS]:
            with faults.caught():
                agreement.warn(clip)
    agreement.warn_of_records(on_disk)


def _needs_download(source: str | None) -> bool:
    """Whether it is a hub id of which no weights are on this machine. If so, that is said."""
    if not source or Path(source).expanduser().exists():
        return False
    from huggingface_hub import errors, snapshot_download

    try:
        if any(Path(snapshot_download(source, local_files_only=True)).rglob("*.safetensors")):
            return False
    except errors.HFValidationError:
        return False  # a mistyped folder, which loading it reports
    except errors.LocalEntryNotFoundError:
        pass
    log.info(f"note: {source} is not on this machine, so nothing that needs it is checked. A run downloads it.")
    return True


def check(experiment: Experiment, every_clip: bool = False, download: bool = True) -> ModelConfig:
    """Raises all faults together, and prints warnings. Without `download`, absent weights are passed over.

    Returns the model's config, with the sizes of any pretrained base that was loaded.
    """
    faults, model, teacher = Faults(), None, None
    checkpoint = experiment.plan.checkpoint
    with faults.caught():
        _training_clips(experiment)
    with faults.caught():
        micro_batches(experiment.spec.train, experiment.cluster)
    with faults.caught():
        trackers.check_installed(experiment.spec.monitor.log)
    with faults.caught(), _only_bad_input():
        choice = experiment.plan.teacher
        if choice and (download or not _needs_download(choice.config.get("model"))):
            teacher = experiment.inputs.build_teacher()
    with faults.caught(), isolated():
        if download or not _needs_download(experiment.spec.model.base):
            plain = PlannedRow("", checkpoint.config.memory if checkpoint else _PLAIN_MEMORY)
            model = experiment.row_model(plain).initial(experiment.codec)
            _weights(experiment, model, teacher)
    with faults.caught():
        if model:
            _memories(experiment, model)
    with faults.caught():
        _disk(experiment, model, teacher)
    _footage(experiment, every_clip, faults)
    faults.check()
    return experiment.spec.model if model is None else model.config
