"""The scores that need cameras estimated from video: relative pose error and reprojection."""

from pathlib import Path

import numpy as np

from memops import MemopsError

from ...datasets.formats.colmap import read_colmap
from ...provenance.fingerprints import file_digest
from ..config import ScoreConfig
from .base import Column, Motion, MotionMetric, MotionScores
from .poses import by_action, relative_pose_errors, step_error
from .reprojection import cycle_error

_STEP_NOTE = (
    "Step error is the share of the true steps that the video's own leave unexplained, at the scale that fits them "
    "best: 1, the worst, for a video that does not move."
)
_MINDS_NOTE = (
    "RPE trans. is MIND's, for comparing with the paper, and ranks nothing: it scales a video's jitter up with its "
    "path, so standing still would often win."
)


def _reference_file(motion: Motion) -> Path | None:
    """MIND compares ViPE with ViPE. An estimator without such a file is compared with the recorded cameras."""
    name, folder = motion.estimator.reference_poses, motion.clip.folder
    return folder / name if name and folder and (folder / name).exists() else None


def _reference(motion: Motion) -> np.ndarray:
    clip, count = motion.clip, motion.count
    if (path := _reference_file(motion)) is None:
        cameras = clip.cameras if clip.true_cameras is None else clip.true_cameras
        return cameras.c2w[0, clip.mark : clip.mark + count].numpy()
    c2w = read_colmap(path, lenses=False).c2w
    if len(c2w) < count:
        raise MemopsError(f"{path}: has {len(c2w)} poses, and {count} are scored")
    return c2w[:count]


class RelativePoseError(MotionMetric):
    """How far each estimated step of the camera is from the one that was asked for.

    This is the relative pose error at step 1 over `score.pose_frames` frames, after Sim(3) alignment, in the
    reference's units and in degrees. ViPE is compared with the clip's `images.txt`, as in MIND, and any other estimator
    with the recorded cameras. `step_error` is ours: the same steps at the scale that fits them best, as a share of the
    true steps.
    """

    keys = ("step_error", "rpe_trans", "rpe_rot")

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        return {
            "step_error": Column("Step error", digits=3, higher=False, estimator=self.estimator, note=_STEP_NOTE),
            "rpe_trans": Column(
                "RPE trans.", digits=3, higher=False, estimator=self.estimator, note=_MINDS_NOTE, pays_stillness=True
            ),
            "rpe_rot": Column("RPE rot.", digits=2, higher=False, estimator=self.estimator),
        }

    def inputs(self, motion: Motion) -> object:
        path = _reference_file(motion)
        return path and file_digest(path)

    def score(self, motion: Motion) -> MotionScores:
        clip, count = motion.clip, motion.count
        c2w = np.tile(np.eye(4), (count, 1, 1)) if motion.still else motion.estimate().cameras.c2w[0].numpy()
        reference = _reference(motion)
        errors = relative_pose_errors(c2w, reference)
        actions = by_action(errors, clip.actions[clip.mark : clip.mark + count - 1].tolist())
        metrics = {key: actions["overall"][f"{key}_mean"] for key in ("rpe_trans", "rpe_rot")}
        if (share := step_error(c2w, reference)) is not None:
            metrics["step_error"] = share
        return MotionScores(metrics, errors.scale, actions)


class ReprojectionScore(MotionMetric):
    """Whether a video's estimated depth and poses describe one scene.

    Each pixel is sent 4 frames on by its estimated depth, and back by that frame's. With e the mean miss as a share of
    the diagonal, the score is 100·exp(-e / 0.01).
    """

    estimator = "depth_estimator"
    keys = ("reprojection", "reprojection_error", "reprojection_overlap")
    scores_stills = False

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        return {"reprojection": Column("Reproj.", digits=1, higher=True, estimator=self.estimator)}

    def score(self, motion: Motion) -> MotionScores:
        estimate = motion.estimate()
        if estimate.depth is None:
            raise MemopsError("it gives no depth. Set depth_estimator.name to depth-anything-3 or direct")
        found = cycle_error(estimate.cameras, estimate.depth)
        if found is None:
            raise MemopsError("no point stays in view between frames")
        return MotionScores(dict(zip(self.keys, (found.score, found.error, found.overlap))))
