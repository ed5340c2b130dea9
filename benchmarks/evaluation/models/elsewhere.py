"""Videos that were made elsewhere, from the inputs that `export` wrote, as a model that has only to read them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
from torch import Tensor

from memops import MemopsError
from memops.config import local

from ...datasets.predictions import open_prediction
from ...provenance.fingerprints import fingerprint
from ...support.faults import Faults
from .base import Shot, VideoModel
from .forms import FormConfig, Inputs


def _path(folder: Path, clip: str) -> Path:
    return folder / f"{clip}.mp4" if (folder / f"{clip}.mp4").exists() else folder / clip


def checked_digest(folder: Path, lengths: Mapping[str, int]) -> str:
    """Hash the videos of these clips. All faults are raised together, unless each is there and has its length."""
    faults, digests = Faults(), []
    if absent := [clip for clip in lengths if not _path(folder, clip).exists()]:
        faults.append(
            f"{folder}: has no video for {len(absent)} of the {len(lengths)} clips. "
            f"Expected {absent[0]}.mp4 there, or a folder {absent[0]} with a video or images."
        )
    for clip in (clip for clip in lengths if clip not in absent):
        with faults.caught():
            made = open_prediction(path := _path(folder, clip))
            if made.info.frames != lengths[clip]:
                raise MemopsError(f"{path}: has {made.info.frames} frames, and its path has {lengths[clip]}")
            digests.append(made.digest)
    faults.check()
    return fingerprint(digests)


@attrs.frozen
class ElsewhereConfig(FormConfig):
    videos: str = local("")
    """The folder that holds, for each clip, a video of its name, or a folder of its name with a video or images."""
    digest: str = ""
    """Of those videos. The row rests on this, so it outlives their folder."""
    label: str = "elsewhere"
    """What tables call it."""


class MadeElsewhere(VideoModel):
    """Reads each video from a folder."""

    Config = ElsewhereConfig

    def __init__(self, config: ElsewhereConfig) -> None:
        super().__init__(config)
        inputs = Inputs(config)
        self.size, self.fps, self.lengths = inputs.size, inputs.fps, inputs.lengths
        self.context_frames, self.label = inputs.context_frames, config.label

    def generate(self, shot: Shot) -> Iterator[Tensor]:
        return open_prediction(_path(Path(self.config.videos), shot.name)).frames(0, len(shot))
