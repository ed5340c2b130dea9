"""The videos in a row's folder, and the notes beside them."""

import functools
from collections.abc import Iterator
from pathlib import Path

import attrs
from torch import Tensor

from memops.config import Sparse, structure, unstructure
from memops.files.storage import read_json, write_json

from ..datasets import layout, video
from ..datasets.clip import Clip, Footage
from ..provenance.fingerprints import file_digest
from ..support.damaged_files import discard, read_or_discard


@attrs.frozen
class ChunkNote:
    """A chunk's number of memory tokens, the latents that it drew on, and its seconds in all and in the backbone.

    The seconds are its share of a `batch` of that many clips.
    """

    tokens: int
    kept: list[int]
    seconds: float
    backbone: float
    batch: int = 1


@attrs.frozen
class Notes(Sparse):
    """Kept beside each video: its digest and, for a model, what it cost."""

    video: str | None = None
    chunks: list[ChunkNote] | None = None
    repeats: list[ChunkNote] | None = None
    """For the first clip: one chunk, timed several times."""
    flops: int | None = None
    """For the first clip: those of one chunk."""
    state_bytes: int | None = None
    device_bytes: int | None = None
    host_bytes: int | None = None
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
