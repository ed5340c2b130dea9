"""Choose which frames of a history to keep, from their cameras alone."""

from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ..errors import MemopsError, suggest
from ..guards.checks import check_finite_poses
from ..values import Cameras
from .greedy import farthest_points, most_informative
from .kernel import POSE_ERROR, Kernel, KernelName

Rule = Literal["mi", "uniform", "fps"]


def evenly(count: int, budget: int) -> np.ndarray:
    """At most `budget` indices spread from the first frame to the last."""
    if count <= budget:
        return np.arange(count)
    return np.linspace(0, count - 1, budget).astype(np.int64)


def prune(
    cameras: Cameras,
    budget: int,
    rule: Rule = "mi",
    *,
    kernel: KernelName = "chord",
    max_candidates: int | None = None,
    pose_error: float = POSE_ERROR,
) -> Tensor:
    """Ascending indices [B, min(T, budget)] of the frames to keep, among them the first and the last.

    `mi` maximises the mutual information between kept and dropped frames (GIM-World, Eq. 15-18), `fps` takes
    farthest points in the same space of pose and time, and `uniform` spaces frames evenly. Times that do not
    strictly increase give way to the frames' order. A history over `max_candidates` is first thinned evenly.
    Poses within `pose_error`, in radians or as a share of the path's radius, count as one when bandwidths are chosen.
    """
    for value, options in ((rule, get_args(Rule)), (kernel, get_args(KernelName))):
        if value not in options:
            raise MemopsError(f"unknown pruning option '{value}'. {suggest(value, options)}")
    if budget < 1:
        raise MemopsError(f"the pruning budget must be at least 1, not {budget}")
    # torch.compile would try to turn the numpy and LAPACK calls into torch's.
    choose = torch.compiler.disable(_choose) if torch.compiler.is_compiling() else _choose
    return choose(cameras, budget, rule, kernel, max_candidates, pose_error)


def _choose(
    cameras: Cameras, budget: int, rule: Rule, kernel: KernelName, max_candidates: int | None, pose_error: float
) -> Tensor:
    check_finite_poses(cameras.c2w)
    count = len(cameras)
    if rule == "uniform" or count <= budget or budget <= 2:
        return torch.from_numpy(evenly(count, budget)).repeat(len(cameras.c2w), 1)

    candidates = evenly(count, max(max_candidates or count, budget))
    choose = most_informative if rule == "mi" else farthest_points
    kept = []
    for c2w, times in zip(cameras.c2w.detach().numpy(), cameras.times.detach().numpy()):
        clock = times if (np.diff(times) > 0).all() else np.arange(count, dtype=np.float64)
        picks = choose(Kernel(c2w[candidates], clock[candidates], budget, kernel, pose_error), budget)
        kept.append(np.sort(candidates[picks]))
    return torch.from_numpy(np.stack(kept))
