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
from ..datasets.clip import Clip, Footage
from ..evaluation import generation
from ..evaluation.controls import CONTROLS
from ..evaluation.generation import ChunkNote
from ..planning.rows import PlannedRow
from ..provenance.fingerprints import file_digest
from ..report import views
from ..support.damaged_files import discard, read_or_discard
from ..training.acceleration import inference
from .row_training import trained_model
from .run_state import Experiment


@attrs.frozen
class Notes(Sparse):
    """Kept beside each video: its digest and, for a model, what it cost."""

    video: str | None = None
    chunks: list[ChunkNote] | None = None
    state_bytes: int | None = None
    budget: int | None = None
    parameters: int | None = None


@attrs.frozen(slots=False)
class _OwnVideo:
    """A video that a row wrote. It is opened only for what has not been measured yet."""

    path: Path
    digest: str

    @functools.cached_property
    def info(self) -> video.VideoInfo:
        return video.probe(self.path)

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        return video.read(self.path, start, stop)

    def depth(self) -> None:
        return None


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

    def partial(self, test: str, clip: Clip) -> Path:
        """Where the latents of an unfinished rollout are kept."""
        return self.notes_file(test, clip).with_suffix(".safetensors")

    def footage(self, test: str, clip: Clip) -> Footage:
        return _OwnVideo(self.path(test, clip), file_digest(self.path(test, clip)))

    def finish(self, test: str, clip: Clip, notes: Notes) -> None:
        """Call this once the video is whole."""
        notes = attrs.evolve(notes, video=file_digest(self.path(test, clip)))
        write_json(self.notes_file(test, clip), unstructure(notes), indent=None)

    def finished(self, test: str, clip: Clip) -> Footage | None:
        """The video, if it is there and is the one that was generated."""
        path, notes = self.path(test, clip), self.notes(test, clip)
        if notes is None or not path.exists():
            return None
        footage = self.footage(test, clip)
        if notes.video is None:  # version 0.1.0 kept no digest
            return footage if read_or_discard(path, video.probe) else None
        if notes.video != footage.digest:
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

    def __init__(self, experiment: Experiment, row: PlannedRow) -> None:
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

    def batches(self) -> list[tuple[str, list[Clip]]]:
        """The clips that are made together, with their test. The first goes alone, and is timed for the cost table."""
        size = self.experiment.spec.run.batch if self.row.memory else 1
        has_model = self.row.memory is not None or self.row.predictor is not None
        batches = []
        for test, clips in self.experiment.splits.tests_for(has_model).items():
            if test == MEMORY_TEST:
                batches.append((test, clips[:1]))
                clips = clips[1:]
            batches += [(test, batch) for batch in video.groups(clips, size)]
        return batches

    def _count(self, test: str, clip: Clip) -> int:
        future = len(clip) - clip.mark
        return future if test == MIRROR_TEST else self.experiment.spec.score.frames(future)

    def _order(self, test: str, clip: Clip) -> generation.Order:
        donor = self._donor(test, clip) if self.row.swapped else None
        return generation.Order(
            clip=clip,
            context=self.experiment.context(clip, self.row.needs_depth, donor),
            count=self._count(test, clip),
            text=self.experiment.text(clip, self.model.backbone),
            path=self.videos.partial(test, clip),
            with_sources=clip in self.shown,
        )

    def _roll_out(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        """The whole batch is rolled out, even for one missing video, so that its rounding is always the same."""
        spec, codec, model = self.experiment.spec, self.experiment.codec, self.model
        orders = [self._order(test, clip) for clip in clips]
        with inference(model, self.experiment.cluster.device, spec.train.bfloat16, spec.run.compile):
            made = generation.generate(model, orders, seed=self.row.seed, save_every=spec.train.save_every)
        parameters = sum(parameter.numel() for parameter in model.memory.parameters())
        for clip, order, own in zip(clips, orders, made):
            if clip in missing:
                frames = generation.decode(codec, order.context.latents[0], own.latents, clip.mark, order.count)
                generation.write_video(self.videos.path(test, clip), frames, clip, codec)
                self.videos.finish(test, clip, Notes(None, own.notes, own.state_bytes, model.memory.budget, parameters))

    def _predict(self, test: str, clip: Clip) -> None:
        """For a user's function, or a control."""
        count, codec, path = self._count(test, clip), self.experiment.codec, self.videos.path(test, clip)
        if self.row.predictor is not None:
            frames = _checked(self.row.predictor(_without_future(clip, count)), count)
            video.write(path, frames, clip.fps, lossless=True)
        else:
            frames = CONTROLS[self.row.name].predict(clip, count, codec)
            generation.write_video(path, frames, clip, codec)
        self.videos.finish(test, clip, Notes())

    def make(self, test: str, clips: list[Clip]) -> list[Footage]:
        """The videos of one of `batches`."""
        found = {clip: self.videos.finished(test, clip) for clip in clips}
        missing = [clip for clip, footage in found.items() if footage is None]
        if missing and self.row.memory is not None:
            self._roll_out(test, clips, missing)
        else:
            for clip in missing:
                self._predict(test, clip)
        for clip in clips:
            self.videos.partial(test, clip).unlink(missing_ok=True)
        return [footage or self.videos.footage(test, clip) for clip, footage in found.items()]
