"""Put poses and depths of any unit into the metres that memories and camera embeddings expect.

Poses from COLMAP have no scale, and an engine's may be in centimetres. So a camera's usual step is taken to be
`pace` metres long, whatever its length in the poses.
"""

import math

import attrs
import numpy as np
import torch
from torch import Tensor

from .errors import MemopsError
from .guards.checks import check_finite_poses
from .values import Cameras, Frames

USUAL_DEPTH = 4.0
"""In metres: what the median depth is taken to be, where a camera that has not moved comes with depth."""
_ROUNDING = 1e-6
"""A step shorter than this share of the coordinates is float32's rounding."""
_FEWEST_TO_TELL = 12
"""Fewer steps than this cannot be told from jitter, and count as movement."""
_STANDARD_ERRORS = 2.0
_SAME_HEADING, _SAME_LENGTH = 0.5, 3.0
"""One step continues another if the cosine between them is above the first, and their ratio is below the second."""
_DIGITS = 9
"""The unit is rounded, so that poses which have the pace already are left exactly as they are."""


def _only_jitters(positions: np.ndarray, lengths: np.ndarray) -> bool:
    """Tell whether positions [T, 3] differ by rounding alone, or scatter about one spot by von Neumann's ratio.

    Independent errors have a variance of half their mean squared step. A camera that goes somewhere has more.
    """
    if lengths.max() <= _ROUNDING * np.abs(positions).max():
        return True
    count = np.count_nonzero(lengths)
    ratio = 2 * np.square(positions - positions.mean(0)).sum() / np.square(lengths).sum()
    return bool(count >= _FEWEST_TO_TELL and ratio < 1 + _STANDARD_ERRORS / math.sqrt(count))


def _sustained(steps: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Mark the steps [T, 3] that continue a neighbour, which cuts, stray poses and most jitter do not."""
    before, after = lengths[:-1], lengths[1:]
    same_heading = (steps[:-1] * steps[1:]).sum(1) > _SAME_HEADING * before * after
    continues = same_heading & (np.maximum(before, after) < _SAME_LENGTH * np.minimum(before, after))
    return np.append(continues, False) | np.append(False, continues)


def usual_step(positions: np.ndarray, start: int = 0) -> float | None:
    """Measure the step at which a path [T, 3] covers half of its distance from `start` on; None if it stands still.

    Pauses add no distance, so neither they nor the path's length change the result.
    """
    steps = np.diff(positions, axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    if not lengths[start:].any():
        return None
    sustained = _sustained(steps, lengths)
    is_steady = 2 * sustained.sum() > np.count_nonzero(lengths)
    if not is_steady and _only_jitters(positions, lengths):
        return None
    lengths, sustained = lengths[start:], sustained[start:]
    ordered = np.sort(lengths[sustained] if sustained.any() else lengths)
    distance = ordered.cumsum()
    # Just past the half, so that rounding never decides between two steps.
    return float(ordered[np.searchsorted(distance, (0.5 + _ROUNDING) * distance[-1])])


@attrs.frozen(eq=False)
class Ruler:
    """Converts the cameras and depths of one history to metres. With a `pace` of None it changes nothing.

        ruler = Ruler(pace=0.2).after(history.cameras, history.depth).after(targets)
        history, targets = ruler.frames(history), ruler.cameras(targets)

    Each batch item takes its unit from the first movement that `after` is shown, and holds it. Until then its
    cameras are put on one spot, which is right in any unit.

    The usual step is the one at which the camera covers half of its distance, so pauses, jitter on one spot, cuts and
    stray poses do not count. If the history has depth and has not moved, its median depth is taken to be 4 m.
    """

    pace: float | None
    """The metres in a usual step from one camera to the next."""
    reads_depth: bool = True
    """Whether depth may give the unit of a camera that has not moved. A memory that gets no depth must not gain."""
    unit: Tensor | None = None
    """[B]: a metre's length in the poses, and infinity while that is unknown."""
    origin: Tensor | None = None
    """[B, 3]: the spot on which the camera began, or zero if it moved from the start."""
    standing: Tensor | None = None
    """[B, T, 3]: the positions so far, while some unit is unknown."""

    def after(self, cameras: Cameras, depth: Tensor | None = None) -> "Ruler":
        """Return the ruler that has also seen these cameras, and any `depth` [B, T, h, w] that came with them."""
        if self.pace is None or (self.unit is not None and self.standing is None):
            return self
        check_finite_poses(cameras.c2w)
        depth = depth if self.reads_depth else None
        path, start = cameras.positions.detach(), 0
        if self.standing is not None:
            path, start = torch.cat([self.standing, path], 1), self.standing.shape[1] - 1

        units = [math.inf] * len(path) if self.unit is None else self.unit.tolist()
        for item, known in enumerate(units):
            if math.isinf(known):
                units[item] = _unit(path[item], start, None if depth is None else depth[item], self.pace)
        unit = path.new_tensor(units)
        origin = path[:, 0] * unit.isinf()[:, None] if self.origin is None else self.origin
        return attrs.evolve(self, unit=unit, origin=origin, standing=path.clone() if unit.isinf().any() else None)

    def fixed(self, unit: float) -> "Ruler":
        """Return a ruler for poses in which a metre is known to be `unit` long."""
        if not 0 < unit < math.inf:
            raise MemopsError(f"unit is a metre's length in the poses, so it must be positive and finite, not {unit}")
        origin = torch.zeros(1, 3, dtype=torch.float64, device="cpu")
        return attrs.evolve(self, unit=origin.new_tensor([unit]), origin=origin, standing=None)

    def agrees_with(self, other: "Ruler") -> bool:
        """Tell whether two rulers that have seen cameras convert alike."""
        pairs = ((self.unit, other.unit), (self.origin, other.origin))
        return all(mine is not None and theirs is not None and mine.equal(theirs) for mine, theirs in pairs)

    def cameras(self, cameras: Cameras) -> Cameras:
        """Convert cameras to metres."""
        if self.unit is None or self.origin is None:
            return cameras
        c2w = cameras.c2w.clone()
        c2w[..., :3, 3] = (cameras.positions - self.origin[:, None]) / self.unit[:, None, None]
        return Cameras(c2w, cameras.intrinsics, cameras.times)

    def frames(self, frames: Frames) -> Frames:
        """Convert the cameras and the depth of frames to metres."""
        if self.unit is None:
            return frames
        depth = None if frames.depth is None else frames.depth / self.unit.to(frames.depth)[:, None, None, None]
        return attrs.evolve(frames, cameras=self.cameras(frames.cameras), depth=depth)


def _unit(path: Tensor, start: int, depth: Tensor | None, pace: float) -> float:
    """Find a metre's length from a path [T, 3], or else from its depth. It is infinite if neither can tell."""
    if (step := usual_step(path.numpy(), start)) is not None:
        return float(f"{step / pace:.{_DIGITS}g}")
    if depth is not None and (depth > 0).any():
        return float(depth[depth > 0].median()) / USUAL_DEPTH
    return math.inf
