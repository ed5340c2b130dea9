"""Make one row's videos. Its `generation` digest covers all the code that its `VideoMaker` imports."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence

import attrs
import torch

from ..datasets import video
from ..datasets.base import MEMORY_TEST, MIRROR_TEST
from ..datasets.clip import Clip, Footage
from .config import ScoreConfig
from .videos import Videos

Batch = tuple[str, list[Clip]]
"""Clips that are made together, with the name of their test."""


@attrs.frozen(eq=False, kw_only=True)
class Generation:
    """What every kind of row is asked for. For the `shown` clips, the report also wants what each chunk drew on."""

    seed: int
    tests: dict[str, list[Clip]]
    score: ScoreConfig
    videos: Videos
    device: torch.device
    shown: Collection[Clip] = ()

    def count(self, test: str, clip: Clip) -> int:
        """Return how many frames to make, from the clip's mark on."""
        future = len(clip) - clip.mark
        return future if test == MIRROR_TEST else self.score.frames(future)

    def donor(self, test: str, clip: Clip) -> Clip:
        """Name the clip whose context a swapped row is handed: the one before this one.

        In a mirror test, paths that start from the same image are passed over.
        """
        clips = self.tests[test]
        place = clips.index(clip)
        earlier = [clips[place - back] for back in range(1, len(clips) + 1)]
        if test != MIRROR_TEST:
            return earlier[0]
        return next((other for other in earlier if other.footage.digest != clip.footage.digest), earlier[0])


@attrs.frozen(eq=False, slots=False, kw_only=True)
class VideoMaker(ABC):
    """One kind of row. A subclass's fields are all else that its videos depend on."""

    job: Generation
    batch_size: int = 1

    @abstractmethod
    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        """Write the `missing` videos of a batch, and call `job.videos.finish` for each."""


def batches(maker: VideoMaker) -> list[Batch]:
    """Group the clips. The first goes alone, and is timed for the cost table."""
    found = []
    for test, clips in maker.job.tests.items():
        if test == MEMORY_TEST:
            found.append((test, clips[:1]))
            clips = clips[1:]
        found += [(test, batch) for batch in video.groups(clips, maker.batch_size)]
    return found


def generate(maker: VideoMaker, own_batches: Sequence[Batch]) -> Iterator[tuple[str, Clip, Footage]]:
    """Yield each video with its test and clip, after making it unless it is there."""
    videos = maker.job.videos
    for test, clips in own_batches:
        found = {clip: videos.finished(test, clip) for clip in clips}
        if missing := [clip for clip, footage in found.items() if footage is None]:
            maker.make(test, clips, missing)
        for clip, footage in found.items():
            videos.partial(test, clip).unlink(missing_ok=True)
            yield test, clip, footage or videos.footage(test, clip)
