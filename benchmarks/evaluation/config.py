"""The `score` settings."""

from typing import Literal

import attrs

from memops import MemopsError
from memops.config import Choice, between

Fit = Literal["cover", "stretch"]
MIND_DINO = "facebook/dinov3-vitb16-pretrain-lvd1689m"
DINO_NOTE = (
    "This DINO distance cannot be compared with MIND's published ones, whose evaluator darkens the frames 255-fold. "
    "For that form, use --metrics dino:form=mind."
)
DEFAULT_METRICS = ("mse", "psnr", "task_psnr", "correlation", "ssim", "lpips", "dino", "rpe", "reprojection")


class NotDownloaded(MemopsError):
    """A metric's weights are not on this machine, and `score.download` is off."""


@attrs.frozen
class ScoreConfig:
    size: tuple[int, int] | None = between((720, 1280), 11, 8192)
    """The (height, width) at which frames are compared; null is the model's own."""
    fit: Fit = "cover"
    """How frames reach that size: MIND's scale and crop, or a stretch."""
    horizon: int | None = between(None, 1)
    """The most frames generated and scored in a clip."""
    official_frames: bool = False
    """Drop the frames that MIND's evaluator drops."""
    metrics: tuple[str, ...] = DEFAULT_METRICS
    """Each as NAME or NAME:KEY=VALUE."""
    pose_frames: int = between(97, 2, 2000)
    """How many generated frames the estimators see."""
    dino_model: str = MIND_DINO
    """The folder or hub id of the `dino` metric's model."""
    download: bool = True
    """Whether `lpips` and `dino` may fetch their weights."""

    def frames(self, future: int) -> int:
        """How many of a clip's `future` frames are generated and scored."""
        return min(future, self.horizon or future)


@attrs.frozen
class Scoring:
    """All that a scorer is told: the `score` settings, and its metrics and estimators with their own."""

    config: ScoreConfig
    metrics: tuple[Choice, ...]
    estimator: Choice
    depth_estimator: Choice
