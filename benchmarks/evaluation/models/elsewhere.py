"""Videos that were made elsewhere, from the inputs that `export` wrote, as a model that has only to read them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
from torch import Tensor

from memops import MemopsError

from ...datasets import layout
from ...datasets.predictions import open_prediction
from ...support.faults import Faults
from .base import Shot, VideoModel
from .forms import FormConfig, Inputs


@attrs.frozen
class ElsewhereConfig(FormConfig):
    videos: str = attrs.field(default="", metadata={"local": True})
    """The folder that holds, for each clip, a video of its name, or a folder of its name with a video or images."""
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

    def weights(self) -> list[Path]:
        return layout.visible(Path(self.config.videos))

    def _path(self, clip: str) -> Path:
        folder = Path(self.config.videos)
        return folder / f"{clip}.mp4" if (folder / f"{clip}.mp4").exists() else folder / clip

    def check(self, lengths: Mapping[str, int]) -> None:
        """Raise all faults together, unless each of these clips has a video of its length."""
        faults = Faults()
        if absent := [clip for clip in lengths if not self._path(clip).exists()]:
            faults.append(
                f"{self.config.videos}: has no video for {len(absent)} of the {len(lengths)} clips. "
                f"Expected {absent[0]}.mp4 there, or a folder {absent[0]} with a video or images."
            )
        for clip in (clip for clip in lengths if clip not in absent):
            with faults.caught():
                if (found := open_prediction(self._path(clip)).info.frames) != lengths[clip]:
                    raise MemopsError(
                        f"{self._path(clip)}: has {found} frames, and its path has {lengths[clip]}, the context's too."
                    )
        faults.check()

    def generate(self, shot: Shot) -> Iterator[Tensor]:
        return open_prediction(self._path(shot.name)).frames(0, len(shot))
