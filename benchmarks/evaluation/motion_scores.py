"""The metrics that rest on an estimator, which runs at most once on a video."""

from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
from torch import Tensor

from memops import Estimate, Estimator, MemopsError
from memops.config import Choice
from memops.errors import one_line
from memops.guards.isolation import isolated
from memops.registry import create

from ..datasets import video
from ..datasets.clip import Clip
from ..provenance.parts import Part, describe
from .config import ScoreConfig
from .metrics.base import STILL, Motion, MotionMetric, MotionScores
from .score_cache import Measurements
from .scores import ClipScores

Reader = Callable[[int], Iterable[Tensor]]
"""Gives that many of a video's first frames."""


class MotionScorer:
    """`choices` has the estimator that each setting, such as `depth_estimator`, names."""

    def __init__(
        self, config: ScoreConfig, metrics: list[tuple[MotionMetric, Part]], choices: dict[str, Choice]
    ) -> None:
        self.config, self.metrics = config, metrics
        self.choices = {metric.estimator: choices[metric.estimator] for metric, _ in metrics}
        self.parts = {setting: describe("estimator", choice) for setting, choice in self.choices.items()}
        self._estimators: dict[str, Estimator] = {}
        self._failures: dict[tuple[Path, str], MemopsError] = {}
        """By video and estimator. They are not tried again until the next run, since a try may take minutes."""

    def estimator(self, setting: str) -> Estimator:
        if setting not in self._estimators:
            choice = self.choices[setting]
            self._estimators[setting] = create("estimator", choice.name, choice.config)
        return self._estimators[setting]

    def _estimate(self, setting: str, frames: Iterable[Tensor], clip: Clip, count: int) -> Estimate:
        if self.config.fit == "stretch" and self.config.size:  # or the true video would have more pixels to go by
            frames = (video.resize(frame, self.config.size) for frame in frames)
        with isolated():
            estimate = self.estimator(setting)(frames, clip.cameras.intrinsics[0, clip.mark].clone())
        if len(estimate.cameras) != count:
            raise MemopsError(f"it returned {len(estimate.cameras)} cameras for {count} frames")
        return estimate

    def add(self, scores: ClipScores, known: Measurements, read: Reader, clip: Clip) -> None:
        """Add to `scores` those of the video that `read` gives. Only what succeeds is kept in `known`."""
        count = min(self.config.frames(len(clip) - clip.mark), self.config.pose_frames)
        estimates: dict[str, Estimate] = {}

        def estimate(setting: str) -> Estimate:
            key = self.parts[setting].key
            if (known.path, key) in self._failures:
                raise self._failures[known.path, key]
            if key not in estimates:
                try:
                    estimates[key] = self._estimate(setting, read(count), clip, count)
                except Exception as error:
                    self._failures[known.path, key] = MemopsError(one_line(error))
                    raise
            return estimates[key]

        def score(metric: MotionMetric, part: Part) -> MotionScores:
            if count < 2:
                raise MemopsError("one frame has no motion. Raise --horizon.")
            if scores.still and not metric.scores_stills:
                raise MemopsError(STILL)
            setting = metric.estimator
            try:
                motion = Motion(clip, count, scores.still, self.estimator(setting), lambda: estimate(setting))
                key = (part.key, self.parts[setting].key, count, metric.inputs(motion))
                return MotionScores(**known.get(key, lambda: attrs.asdict(metric.score(motion))))
            except Exception as error:  # an estimator's failure must not cost the pixel metrics
                raise MemopsError(f"estimator {self.choices[setting].name}: {one_line(error)}") from error

        for metric, part in self.metrics:
            try:
                found = score(metric, part)
            except MemopsError as error:
                scores.metrics |= dict.fromkeys(metric.keys)
                scores.missing |= dict.fromkeys(metric.keys, one_line(error))
                continue
            scores.metrics |= found.metrics
            if found.actions is not None:
                scores.scale, scores.actions = found.scale, found.actions
