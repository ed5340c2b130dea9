"""The scores of one video, streamed, and cached on its content and the metrics' provenance."""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.guards.isolation import isolated
from memops.registry import create

from ..datasets import video, visibility
from ..datasets.clip import Clip, Footage
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import Part, describe, describe_code
from ..support.messages import log
from .config import NotDownloaded, Scoring
from .frame_scores import FrameScorer, Loaded, measured
from .metrics.base import STILL, Column, Compared, Metric, MotionMetric, RevisitMetric
from .motion_scores import MotionScorer
from .revisit_scores import RevisitScorer
from .score_cache import Measurements
from .scores import ClipScores

_STILL_BELOW = 1.5
"""Grey levels of mean difference from the first frame, which compression alone stays under."""
_STILL_SIZE = (48, 64)
_OFFICIAL_BATCH = 100
_ALL_DROPPED = "MIND's evaluator drops every frame of it. Leave out --official-frames."
_NO_TRUTH = "these clips have no true video to compare with. Use --metrics consistency."


def is_still(frames: Iterable[Tensor]) -> bool:
    small = (video.resize(frame, _STILL_SIZE).float() for frame in frames)
    first = next(small)
    differences = (float((frame - first).abs().mean()) for frame in small)
    second = next(differences, None)
    return second is not None and second < _STILL_BELOW and all(gap < _STILL_BELOW for gap in differences)


class Scorer:
    """`data_source` is the digest of the code that makes the true pixels."""

    def __init__(self, settings: Scoring, cache: Path, device: torch.device, data_source: str | None) -> None:
        self.config, self.folder = settings.config, cache / "scores"
        self.device, self.data_source = device, data_source
        self.columns: dict[str, Column] = {}
        self.parts: dict[str, Part] = {"scoring": describe_code("scoring", Scorer)}
        self._of_frames: list[Loaded] = []
        self._not_downloaded: set[str] = set()
        of_motion, of_revisits = [], []
        for choice in settings.metrics:
            metric: Metric = create("metric", choice.name, choice.config)
            part = self.parts[f"metric {choice.name}"] = describe("metric", choice, metric.weights(self.config))
            columns = metric.columns(choice.name, self.config)
            self.columns |= columns
            if isinstance(metric, MotionMetric):
                of_motion.append((metric, part))
            elif isinstance(metric, RevisitMetric):
                of_revisits.append((metric, part, list(columns)))
            else:
                self._of_frames.append(Loaded(next(iter(columns)), metric, part))
        estimators = {"estimator": settings.estimator, "depth_estimator": settings.depth_estimator}
        self.frames = FrameScorer(self.config, device, cache / "means", data_source)
        self.motion = MotionScorer(self.config, of_motion, estimators)
        self.revisits = RevisitScorer(self.config, device, of_revisits)
        self.parts |= self.motion.parts

    @functools.cached_property
    def unavailable(self) -> dict[str, str]:
        """Sets each frame metric up, and gives by key the reason why any cannot be computed."""
        reasons = {}
        blank = torch.zeros(1, 3, *self.frames.size, device=self.device)
        for loaded in self._of_frames:
            try:
                with isolated():
                    loaded.metric.setup(self.config, self.device)
                if loaded.metric.setup.__func__ is not Metric.setup:  # type: ignore[attr-defined]
                    measured(loaded.metric, Compared(blank, blank, blank[0], blank[:, 0] == 0))
            except Exception as error:
                reasons[loaded.key] = one_line(error)
                if isinstance(error, NotDownloaded):
                    self._not_downloaded.add(loaded.key)
        return reasons

    def warn(self, downloads_later: bool = False) -> None:
        """Say now which metrics will be null, before hours are spent."""
        reasons = dict(self.unavailable)
        for key, lack in self.revisits.lacks().items():
            reasons[key] = one_line(lack)
            if isinstance(lack, NotDownloaded):
                self._not_downloaded.add(key)
        for metric, part in self.motion.metrics:
            try:
                self.motion.estimator(metric.estimator)
            except MemopsError as error:
                reasons[part.name] = one_line(error)
        for name, reason in reasons.items():
            if downloads_later and name in self._not_downloaded:
                log.info(f"note: {name} is not checked: its weights are not on this machine. A run downloads them.")
            else:
                log.info(f"note: {name} will be null. {reason}")

    def _known(self, *subject: object) -> Measurements:
        way = (self.parts["scoring"].key, self.data_source, self.config.size, self.config.fit)
        return Measurements(self.folder, subject, way)

    def _applicable(self, clip: Clip | None) -> list[Loaded]:
        def applies(metric: Metric) -> bool:
            lacks_context = metric.needs_context and clip is None
            lacks_focus = metric.needs_focus and (clip is None or clip.focus is None)
            return not lacks_context and not lacks_focus

        return [loaded for loaded in self._of_frames if applies(loaded.metric)]

    def _compare(
        self,
        scores: ClipScores,
        known: Measurements,
        pairs: Iterable[tuple[Tensor, Tensor]],
        clip: Clip | None,
        kept: int,
        why_none: str,
    ) -> None:
        """Add the frame metrics of the first `kept` pairs to `scores`."""
        wanted = self._applicable(clip)
        ready = [loaded for loaded in wanted if loaded.key not in self.unavailable]
        reasons = self.unavailable | self.frames.fill(known, ready, pairs, clip)
        for loaded in wanted:
            key, total, reason = loaded.key, None, reasons.get(loaded.key)
            if reason is None:
                values = torch.tensor(known[loaded.part.key], dtype=torch.float64)[:kept]
                if values.ndim == 1:
                    scores.per_frame[key] = values.tolist()
                total, reason = _total(loaded, values) if len(values) else (None, why_none)
            scores.metrics[key] = total
            if total is None:
                scores.missing[key] = reason or "this clip has nothing to score"

    def against_truth(self, predicted: Footage, clip: Clip) -> ClipScores:
        """Score a video that starts at the clip's mark, and has enough frames.

        Where the clip has no true frames, the metrics that need them are null.
        """
        count = self.config.frames(len(clip) - clip.mark)
        known = self._known(predicted.digest, clip.digest, count)

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            yield from zip(predicted.frames(0, count), clip.pixels(None, clip.mark, clip.mark + count))

        kept = (count - 1) // _OFFICIAL_BATCH * _OFFICIAL_BATCH if self.config.official_frames else count
        still = known.get("still", lambda: is_still(predicted.frames(0, count)))
        scores = ClipScores(name=clip.name, frames=kept, still=still, task=clip.task)
        if clip.has_truth:
            self._compare(scores, known, pairs(), clip, kept, _ALL_DROPPED)
        else:
            scores.leave_out([loaded.key for loaded in self._applicable(clip)], _NO_TRUTH)
        self.revisits.add(scores, known, predicted, clip)
        self.motion.add(scores, known, lambda first: predicted.frames(0, first), clip)
        known.save()
        return scores

    def against_itself(self, predicted: Footage, name: str, task: str | None = None) -> ClipScores:
        """The mirror test: the first half of a video against its second half reversed."""
        count = predicted.info.frames
        half = count // 2
        if not half:
            raise MemopsError(f"'{name}' has 1 frame, and the mirror test needs a path and its reverse")

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            with video.spilled(predicted.frames(count - half, count)) as later:
                yield from zip(predicted.frames(0, half), map(later, reversed(range(half))))

        known = self._known(predicted.digest, "mirror")
        still = known.get("still", lambda: is_still(predicted.frames(0, count)))
        scores = ClipScores(name=name, frames=count, still=still, task=task)
        self._compare(scores, known, pairs(), None, 0 if still else half, STILL)
        known.save()
        return scores

    def floor(self, clip: Clip) -> ClipScores:
        """The true video's scores under the estimators: what their own error amounts to."""
        known = self._known("truth", clip.digest)
        scores = ClipScores(name=clip.name, frames=0, task=clip.task)
        if clip.has_truth:
            self.motion.add(scores, known, lambda first: clip.pixels(None, clip.mark, clip.mark + first), clip)
        known.save()
        return scores

    def since_seen(self, clip: Clip) -> list[int | None]:
        """For each scored frame, how many frames ago the context last showed its place. None is never.

        Without a true scene, nothing says what a frame should show, and the list is empty.
        """
        if not clip.has_truth:
            return []
        count = self.config.frames(len(clip) - clip.mark)
        known = self._known("truth", clip.digest)
        ages = known.get(("since seen", count), lambda: visibility.since_seen(clip, count))
        known.save()
        return ages

    def sources(self) -> dict[str, str]:
        """A digest of each thing that the scores rest on."""
        return {role: fingerprint(part.key) for role, part in self.parts.items()}


def _total(loaded: Loaded, values: Tensor) -> tuple[float | None, str | None]:
    """A clip's score, or the reason that it has none."""
    try:
        total = loaded.metric.total(values)
        if total is not None and not math.isfinite(total):
            raise MemopsError(f"total returned {total}")
    except Exception as error:
        return None, f"metric {loaded.part.name}: {one_line(error)}"
    return None if total is None else float(total), None
