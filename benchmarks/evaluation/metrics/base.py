"""The classes that metrics derive from."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import Estimate, Estimator, MemopsError
from memops.component import Component
from memops.config import Sparse

from ...datasets.clip import Clip, Footage, Revisit
from ..config import ScoreConfig
from ..scores import ClipScores

STILL = "the video never moves, which would score perfectly and show nothing"


@attrs.frozen
class Column(Sparse):
    """How tables show a score. `estimator` is the setting that names the estimator which it rests on."""

    title: str
    digits: int
    higher: bool
    estimator: str | None = None
    note: str | None = None
    pays_stillness: bool | None = None
    """Whether a video that never moves scores well. Tables then leave such videos out, and mark no winner."""

    @property
    def arrow(self) -> str:
        """Points to the better scores."""
        return "↑" if self.higher else "↓"


@attrs.frozen(eq=False)
class Compared:
    """Consecutive frames of a prediction and of the truth, both [N, 3, H, W] in [0, 1].

    context_mean: [3, H, W], the average of the clip's context, for a metric that `needs_context`.
    focus: [N, H, W], the pixels that the clip's task is about, for a metric that `needs_focus`.
    """

    predicted: Tensor
    truth: Tensor
    context_mean: Tensor | None = None
    focus: Tensor | None = None


class Metric(Component):
    """Compares a prediction with the truth, frame by frame. Define `measure`."""

    title: str = ""
    """The column's heading. By default, the name that it is registered under."""
    digits: int = 3
    """After the decimal point."""
    higher: bool = True
    """Whether a higher score is better."""
    note: str | None = None
    """A sentence to stand under every table that has this column."""
    needs_context: bool = False
    """Whether it reads `frames.context_mean`."""
    needs_focus: bool = False
    """Whether it reads `frames.focus`. A clip that marks no pixels is then left out."""

    def __init__(self, config: Any = None) -> None:
        self.config = self.Config() if config is None else config

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        """Load any weights, once. A MemopsError makes the score null, with its message as the reason."""

    def weights(self, score: ScoreConfig) -> str | None:
        """The folder or hub id that `setup` loads from, if the `score` settings choose one."""
        return None

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        """Its columns, by their keys in results. `name` is what it is registered under."""
        return {name: Column(self.title or name, self.digits, self.higher, note=self.note)}

    def measure(self, frames: Compared) -> Tensor:
        """A score [N] for each frame; or partial sums [N, k], which `total` then combines."""
        raise MemopsError(f"{type(self).__name__} must define measure(self, frames)")

    def total(self, values: Tensor) -> float | None:
        """A clip's score, from what `measure` gave for all of its frames. None says that it has none."""
        return float(values.mean())


@attrs.frozen(eq=False)
class Motion:
    """The first `count` frames of a video from `clip`'s mark on. `estimate` runs the `estimator` on them."""

    clip: Clip
    count: int
    still: bool
    estimator: Estimator
    estimate: Callable[[], Estimate]


@attrs.frozen
class MotionScores:
    """`scale` and `actions` are the details of a pose error."""

    metrics: dict[str, float]
    scale: float | None = None
    actions: dict[str, Any] | None = None


class MotionMetric(Metric):
    """Scores what an estimator makes of a video. The true video is scored too, as the estimator's floor."""

    estimator: str = "estimator"
    """The setting that names its estimator."""
    keys: tuple[str, ...] = ()
    """All the scores that it gives, those without a column too."""
    scores_stills: bool = True

    def inputs(self, motion: Motion) -> object:
        """As JSON, anything that the score rests on beside the video and the clip."""
        return None

    def score(self, motion: Motion) -> MotionScores:
        raise MemopsError(f"{type(self).__name__} must define score(self, motion)")


@attrs.frozen(eq=False)
class Revisited:
    """The first `count` frames of a video from `clip`'s mark on, and the clip's `revisits` that lie in them.

    `cached(key, measure)` gives the JSON that `measure()` gave for this video under that key, and calls it only once.
    """

    footage: Footage
    clip: Clip
    count: int
    revisits: list[Revisit]
    cached: Callable[[object, Callable[[], Any]], Any]


class RevisitMetric(Metric):
    """Compares a video with its own earlier frames, and so needs no truth."""

    def lacks(self) -> dict[str, MemopsError]:
        """Say, after `setup`, which of its columns will be null, and why."""
        return {}

    def add(self, scores: ClipScores, video: Revisited) -> None:
        """Add its columns and their details to `scores`."""
        raise MemopsError(f"{type(self).__name__} must define add(self, scores, video)")
