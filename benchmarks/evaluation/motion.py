"""The scores that need cameras estimated from video: relative pose error and reprojection."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from memops import Estimate, Estimator, MemopsError
from memops.config import Choice, unstructure
from memops.errors import one_line
from memops.registry import create

from ..datasets import video
from ..datasets.clip import Clip, file_digest
from ..datasets.importers.poses import read_colmap
from ..experiment.settings import Settings
from .metrics.poses import by_action, relative_pose_errors
from .metrics.reprojection import cycle_error

STILL = "the video never moves, which would score perfectly and show nothing"
_POSES = ("rpe_trans", "rpe_rot")
_DEPTH = ("reprojection", "reprojection_error", "reprojection_overlap")
Reader = Callable[[int], Iterable[Tensor]]


class Motion:
    def __init__(self, settings: Settings, cached: Callable[[object, Callable[[], Any]], dict[str, Any]]) -> None:
        self.config, self.cached = settings.score, cached
        self.choices: dict[str, Choice] = {}
        if {"rpe", *_POSES} & set(self.config.metrics):
            self.choices["poses"] = settings.estimator
        if "reprojection" in self.config.metrics:
            self.choices["depth"] = settings.depth_estimator
        self._estimators: dict[str, Estimator] = {}

    def estimator(self, choice: Choice) -> Estimator:
        if repr(choice) not in self._estimators:
            self._estimators[repr(choice)] = create("estimator", choice.name, choice.config)
        return self._estimators[repr(choice)]

    def _estimate(self, choice: Choice, frames: Iterable[Tensor], clip: Clip, count: int) -> Estimate:
        if self.config.fit == "stretch" and self.config.size:  # or the true video would have more pixels to go by
            frames = (video.resize(frame, self.config.size) for frame in frames)
        estimate = self.estimator(choice)(frames, clip.cameras.intrinsics[0, clip.mark])
        if len(estimate.cameras) != count:
            raise MemopsError(f"it returned {len(estimate.cameras)} cameras for {count} frames")
        return estimate

    def _reference(self, clip: Clip, count: int) -> tuple[np.ndarray, str]:
        """MIND compares ViPE with ViPE. Any other estimator is compared with the recorded cameras."""
        if self.choices["poses"].name == "vipe" and clip.folder and (path := clip.folder / "images.txt").exists():
            if len(c2w := read_colmap(path, lenses=False).c2w) < count:
                raise MemopsError(f"{path}: has {len(c2w)} poses, and {count} are scored")
            return c2w[:count], f"images.txt {file_digest(path)}"
        return clip.cameras.c2w[0, clip.mark : clip.mark + count].numpy(), "action.json"

    def _poses(self, c2w: np.ndarray, clip: Clip, reference: np.ndarray) -> dict[str, Any]:
        errors = relative_pose_errors(c2w, reference)
        actions = by_action(errors, clip.actions[clip.mark : clip.mark + len(c2w) - 1].tolist())
        metrics = {name: actions["overall"][f"{name}_mean"] for name in _POSES}
        return {"metrics": metrics, "scale": errors.scale, "actions": actions}

    def _depth(self, estimate: Estimate) -> dict[str, Any]:
        if estimate.depth is None:
            raise MemopsError("it gives no depth. Set depth_estimator.name to depth-anything-3 or direct")
        if (found := cycle_error(estimate.cameras, estimate.depth)) is None:
            raise MemopsError("no point stays in view between frames")
        return {"metrics": dict(zip(_DEPTH, (found.score, found.error, found.overlap)))}

    def score(self, digest: str, read: Reader, clip: Clip, still: bool) -> dict[str, Any]:
        """Of the video that `read` gives the first frames of. Only what succeeds is cached."""
        count = min(self.config.frames(len(clip) - clip.mark), self.config.pose_frames)
        estimates: dict[str, Estimate] = {}

        def estimate(choice: Choice) -> Estimate:
            if repr(choice) not in estimates:
                estimates[repr(choice)] = self._estimate(choice, read(count), clip, count)
            return estimates[repr(choice)]

        def compute(part: str, choice: Choice, reference: np.ndarray) -> dict[str, Any]:
            if part == "depth":
                return self._depth(estimate(choice))
            c2w = np.tile(np.eye(4), (count, 1, 1)) if still else estimate(choice).cameras.c2w[0].numpy()
            return self._poses(c2w, clip, reference)

        result: dict[str, Any] = {"metrics": {}, "missing": {}}
        for part, choice in self.choices.items():
            names, reason = _POSES if part == "poses" else _DEPTH, None
            if count < 2 or (still and part == "depth"):
                reason = STILL if still else "one frame has no motion. Raise --horizon."
            else:
                try:
                    self.estimator(choice)
                    reference, origin = self._reference(clip, count) if part == "poses" else (np.empty(0), "")
                    key = (part, digest, clip.digest, count, unstructure(choice), origin, self.config.size)
                    found = self.cached((key, self.config.fit), functools.partial(compute, part, choice, reference))
                    result |= found | {"metrics": result["metrics"] | found["metrics"]}
                except OSError:
                    raise
                except Exception as error:  # an estimator's failure must not cost the pixel metrics
                    reason = f"estimator {choice.name}: {one_line(error)}"
            if reason:
                result["metrics"] |= dict.fromkeys(names)
                result["missing"] |= dict.fromkeys(names, reason)
        return result

    def floor(self, clip: Clip) -> dict[str, Any]:
        """The same scores for the true video: what the estimator's own error amounts to."""
        scores = self.score("truth", lambda n: clip.pixels(None, clip.mark, clip.mark + n), clip, still=False)
        return {"name": clip.name} | scores
