"""Make a control's videos."""

import attrs

from memops import Codec

from ...datasets.clip import Clip
from .. import generation
from ..controls import CONTROLS
from ..stage import VideoMaker
from ..videos import Notes


@attrs.frozen(eq=False, slots=False, kw_only=True)
class ControlVideos(VideoMaker):
    name: str
    codec: Codec
    pace: float | None

    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        for clip in missing:
            frames = CONTROLS[self.name].frames(clip, self.job.count(test, clip), self.codec, self.pace)
            generation.write_video(self.job.videos.path(test, clip), frames, clip, self.codec)
            self.job.videos.finish(test, clip, Notes())
