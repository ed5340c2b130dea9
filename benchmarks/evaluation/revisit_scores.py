"""The metrics that compare a video with its own earlier frames."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from memops import MemopsError
from memops.guards.isolation import isolated

from ..datasets.clip import Clip, Footage
from ..provenance.parts import Part
from .config import ScoreConfig
from .metrics.base import Revisited, RevisitMetric
from .score_cache import Measurements
from .scores import ClipScores

_NO_REVISITS = "these clips mark no returns to an earlier pose. Use --data loops."
_TOO_EARLY = "the camera has not come back by the last frame that is scored. Raise --horizon."


def _cached(known: Measurements, part: Part, key: object, measure: Callable[[], Any]) -> Any:
    return known.get((part.key, key), measure)


class RevisitScorer:
    """`metrics` has each metric with its provenance and the keys of its columns."""

    def __init__(
        self, config: ScoreConfig, device: torch.device, metrics: list[tuple[RevisitMetric, Part, list[str]]]
    ) -> None:
        self.config, self.device, self._metrics = config, device, metrics

    @functools.cached_property
    def _ready(self) -> list[tuple[RevisitMetric, Part, list[str]]]:
        for metric, _, _ in self._metrics:
            with isolated():
                metric.setup(self.config, self.device)
        return self._metrics

    def lacks(self) -> dict[str, MemopsError]:
        """Set the metrics up, and say by key why any score will be null."""
        return {key: lack for metric, _, _ in self._ready for key, lack in metric.lacks().items()}

    def add(self, scores: ClipScores, known: Measurements, predicted: Footage, clip: Clip) -> None:
        """Add to `scores` those of a video that starts at the clip's mark."""
        count = self.config.frames(len(clip) - clip.mark)
        revisits = [revisit for revisit in clip.revisits if revisit.again < clip.mark + count]
        for metric, part, keys in self._ready:
            if not revisits:
                scores.leave_out(keys, _TOO_EARLY if clip.revisits else _NO_REVISITS)
                continue
            with isolated(), torch.no_grad():
                metric.add(scores, Revisited(predicted, clip, count, revisits, functools.partial(_cached, known, part)))
