"""Make the videos of someone's whole world model, a clip at a time."""

import functools

import attrs

from memops.config import Choice
from memops.registry import create

from ...datasets import video
from ...datasets.clip import Clip
from ..models.base import VideoModel
from ..models.fitting import predict
from ..stage import VideoMaker
from ..videos import Notes


@attrs.frozen(eq=False, slots=False, kw_only=True)
class ModelVideos(VideoMaker):
    choice: Choice

    @functools.cached_property
    def model(self) -> VideoModel:
        model = create("model", self.choice.name, self.choice.config)
        model.setup(self.job.device)
        return model

    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        job, videos = self.job, self.job.videos
        for clip in missing:
            scratch = videos.folder / "work" / test / clip.name
            frames = predict(self.model, clip, job.count(test, clip), seed=job.seed, folder=scratch)
            video.write(videos.path(test, clip), frames, clip.fps)
            videos.finish(test, clip, Notes())
