"""Make the videos of a user's function, which is shown a clip's context and never its future."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
from torch import Tensor

from memops import MemopsError

from ...datasets import video
from ...datasets.clip import Clip
from ..models.fitting import checked
from ..stage import VideoMaker
from ..videos import Notes

Predictor = Callable[[Clip], Iterable[Any]]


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


@attrs.frozen(eq=False, slots=False, kw_only=True)
class FunctionVideos(VideoMaker):
    predictor: Predictor

    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        for clip in missing:
            count = self.job.count(test, clip)
            frames = checked(self.predictor(_without_future(clip, count)), count, "from the mark on")
            video.write(self.job.videos.path(test, clip), frames, clip.fps, lossless=True)
            self.job.videos.finish(test, clip, Notes())
