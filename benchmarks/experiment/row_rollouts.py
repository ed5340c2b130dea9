"""A row's way from a model to videos."""

import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError, WorldModel
from memops.config import Sparse, structure, unstructure
from memops.storage import read_json, write_json

from ..datasets import layout, video
from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..datasets.clip import Clip, Footage, VideoFile
from ..evaluation import generation, views
from ..evaluation.controls import CONTROLS
from ..evaluation.generation import ChunkNote
from ..training.cluster import inference
from .damage import discard, read_or_discard
from .experiment import Experiment
from .row_training import trained_model
from .rows import Row


@attrs.frozen
class Notes(Sparse):
    """Kept beside each video: its digest and, for a model, what it cost."""

    video: str | None = None
    chunks: list[ChunkNote] | None = None
    state_bytes: int | None = None
    budget: int | None = None
    parameters: int | None = None


@attrs.frozen
class Videos:
    """The videos in a row's folder."""

    folder: Path
    perspective: str

    def path(self, test: str, clip: Clip) -> Path:
        return layout.prediction(self.folder, self.perspective, test, clip.name)

    def notes_file(self, test: str, clip: Clip) -> Path:
        return self.folder / "notes" / test / f"{clip.name}.json"

    def notes(self, test: str, clip: Clip) -> Notes | None:
        return read_or_discard(self.notes_file(test, clip), lambda path: structure(read_json(path), Notes, ""))

    def finished(self, test: str, clip: Clip) -> Footage | None:
        """The video, if it is there and is the one that was generated."""
        path, notes = self.path(test, clip), self.notes(test, clip)
        if notes is None or (info := read_or_discard(path, video.probe)) is None:
            return None
        footage = VideoFile(path, info)
        if notes.video not in (None, footage.digest):
            discard(path, "it is not the video that was generated")
            return None
        return footage


@attrs.frozen
class _Context:
    """A clip's footage up to its mark."""

    clip: Clip
    info: video.VideoInfo
    digest: str

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        if stop > self.clip.mark:
            raise MemopsError(f"a prediction may read only the {self.clip.mark} frames before the mark: clip.context()")
        return self.clip.pixels(None, start, stop)

    def depth(self) -> None:
        return None


def _without_future(clip: Clip, count: int) -> Clip:
    """A copy with `count` cameras after the mark, whose frames and depth there cannot be read."""
    stop = clip.mark + count
    footage = _Context(clip, clip.footage.info, clip.footage.digest)
    return Clip(
        clip.name, footage, clip.cameras.take(slice(stop)).clone(), clip.actions[:stop].clone(), clip.mark, clip.caption
    )


def _checked(frames: Iterable[object], count: int) -> Iterator[Tensor]:
    number, shape = 0, None
    for number, given in enumerate(islice(frames, count + 1), 1):
        frame = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
        shape = shape or frame.shape
        if frame.dtype != torch.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.shape != shape:
            raise MemopsError(
                f"frames must be uint8 [H, W, 3] of one size, and {number - 1} is {frame.dtype} {list(frame.shape)}"
            )
        yield frame
    if number != count:
        found = "more" if number > count else number
        raise MemopsError(f"a prediction has one frame for each of the {count} cameras from the mark on, not {found}")


class Rollouts:
    """Makes the videos that a row lacks. Its model is loaded only if one is needed."""

    def __init__(self, experiment: Experiment, row: Row) -> None:
        self.experiment, self.row = experiment, row
        self.videos = Videos(row.folder(experiment.out), experiment.splits.perspective)
        self.shown = views.shown(experiment.splits.tests[MEMORY_TEST])

    @functools.cached_property
    def model(self) -> WorldModel:
        return trained_model(self.experiment, self.row)

    def _donor(self, test: str, clip: Clip) -> Clip:
        """The clip before this one. In a mirror test, several paths may start from one image, and are passed over."""
        clips = self.experiment.splits.tests[test]
        place = clips.index(clip)
        earlier = [clips[place - back] for back in range(1, len(clips) + 1)]
        if test != MIRROR_TEST:
            return earlier[0]
        return next((other for other in earlier if other.footage.digest != clip.footage.digest), earlier[0])

    def _roll_out(self, test: str, clip: Clip, count: int, partial: Path) -> tuple[Iterator[Tensor], Notes]:
        experiment, spec, model = self.experiment, self.experiment.spec, self.model
        donor = self._donor(test, clip) if self.row.swapped else None
        context = experiment.context(clip, self.row.needs_depth, donor)
        text = experiment.text(clip, model.backbone)
        with inference(model, experiment.cluster.device, spec.train.bfloat16, spec.run.compile):
            made = generation.generate(
                model,
                clip,
                context,
                count,
                seed=self.row.seed,
                text=text,
                path=partial,
                save_every=spec.train.save_every,
                with_sources=clip in self.shown,
            )
        parameters = sum(parameter.numel() for parameter in model.memory.parameters())
        notes = Notes(None, made.notes, made.state_bytes, model.memory.budget, parameters)
        return generation.decode(experiment.codec, context.latents[0], made.latents, clip.mark, count), notes

    def _make(self, test: str, clip: Clip, partial: Path) -> Notes:
        future, codec = len(clip) - clip.mark, self.experiment.codec
        count = future if test == MIRROR_TEST else self.experiment.spec.score.frames(future)
        path, notes = self.videos.path(test, clip), Notes()
        if self.row.predictor is not None:
            frames = _checked(self.row.predictor(_without_future(clip, count)), count)
            video.write(path, frames, clip.fps, lossless=True)
            return notes
        if self.row.memory is None:
            # Where a control takes no part there is no truth to read, and its video is never shown.
            takes_part = test in self.experiment.splits.tests_for(has_model=False)
            frames = CONTROLS[self.row.name if takes_part else "frozen"].predict(clip, count, codec)
        else:
            frames, notes = self._roll_out(test, clip, count, partial)
        generation.write_video(path, frames, clip, codec)
        return notes

    def video(self, test: str, clip: Clip) -> Footage:
        notes_file = self.videos.notes_file(test, clip)
        partial = notes_file.with_suffix(".safetensors")
        footage = self.videos.finished(test, clip)
        if footage is None:
            notes = self._make(test, clip, partial)
            path = self.videos.path(test, clip)
            footage = VideoFile(path, video.probe(path))
            write_json(notes_file, unstructure(attrs.evolve(notes, video=footage.digest)), indent=None)
        partial.unlink(missing_ok=True)
        return footage
