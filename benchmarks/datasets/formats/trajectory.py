"""What every reader of poses gives, and the steps that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from memops import MemopsError
from memops.interfaces import Size

from ..video import MAX_FRAMES

_TOLERANCE = 0.02
"""Of a rotation or a quaternion, so that three printed digits are enough."""
_FARTHEST = 1e9


def _change(rows: Sequence[Sequence[int]]) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = rows
    return matrix


_SAME = np.eye(4)
_FROM_OPENGL = _change([[1, 0, 0], [0, -1, 0], [0, 0, -1]])
_FROM_UNREAL = _change([[0, 1, 0], [0, 0, -1], [1, 0, 0]])
_FROM_NED = _change([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
AXES = {
    "opencv": (_SAME, _SAME),
    "opengl": (_SAME, _FROM_OPENGL),
    "unreal": (_FROM_UNREAL, _FROM_UNREAL),
    "ned": (_FROM_NED, _FROM_NED),
}
"""What takes the world's coordinates, and the camera's, to OpenCV's. A world changes only if it has a known up."""


def check_count(poses: int, where: object) -> None:
    if poses > MAX_FRAMES:
        raise MemopsError(f"{where}: {poses:,} poses is over the limit of {MAX_FRAMES:,}. Give a part of the path.")


class Lenses(NamedTuple):
    """One lens, or one for each pose. The fields are those of `Poses`."""

    intrinsics: np.ndarray
    lens_sizes: np.ndarray | None = None
    distortion: np.ndarray | None = None
    in_pixels: np.ndarray | None = None


@attrs.frozen(eq=False, kw_only=True)
class Poses:
    """Cameras in the order of their frames, with all else that their file says. What it does not say is None."""

    c2w: np.ndarray
    """[T, 4, 4], with OpenCV's axes."""
    unit: float | None = None
    """The metres in a unit of `c2w`."""
    intrinsics: np.ndarray | None = None
    """[T, 4], normalised."""
    lens_sizes: np.ndarray | None = None
    """[T, 2]: the height and width of the frame that each lens was found for."""
    distortion: np.ndarray | None = None
    """[T, 9]: the coefficients that `lenses.COEFFICIENTS` names."""
    in_pixels: np.ndarray | None = None
    """[T]: whether the file gave the lens in pixels, so that it was divided by a size."""
    lens_file: Path | None = None
    actions: np.ndarray | None = None
    """[T, 4]: the codes of the keys that were pressed."""
    names: Sequence[str] | None = None
    """The path of each pose's image."""
    numbers: np.ndarray | None = None
    """[T]: the number of each pose's frame."""
    times: np.ndarray | None = None
    """[T], in seconds as far as the file tells."""
    tracked: np.ndarray | None = None
    """[T]: false for a pose that only stands in for a lost one."""
    sparse: bool = False
    """Whether the frames between `numbers` were skipped on purpose, so that their poses lie between these."""
    of_body: bool = False
    """Whether the file says that these are the poses of a body that carries the camera."""

    def with_lenses(self, lenses: Lenses | None, path: Path) -> "Poses":
        """Replace the lenses with those read from `path`."""
        count, fields = len(self.c2w), dict.fromkeys(Lenses._fields)
        if lenses is not None:
            if len(lenses.intrinsics) != count and np.ptp(lenses.intrinsics, axis=0).any():
                raise MemopsError(f"{path}: has {len(lenses.intrinsics)} lenses, and there are {count} poses")
            index = np.arange(count) % len(lenses.intrinsics)
            fields |= {name: values[index] for name, values in lenses._asdict().items() if values is not None}
        return attrs.evolve(self, lens_file=path, **fields)  # type: ignore[arg-type]

    def take(self, index: Sequence[int] | np.ndarray) -> "Poses":
        fields = attrs.asdict(self, recurse=False)
        taken: dict[str, Any] = {key: value[index] for key, value in fields.items() if isinstance(value, np.ndarray)}
        names = None if self.names is None else [self.names[i] for i in index]
        return attrs.evolve(self, names=names, **taken)


def interpolated(poses: Poses, knots: np.ndarray, at: np.ndarray) -> Poses:
    """Interpolate poses that stand at the sorted `knots`. All but the pose itself comes from the nearest."""
    c2w = np.tile(np.eye(4), (len(at), 1, 1))
    c2w[:, :3, :3] = Slerp(knots, Rotation.from_matrix(poses.c2w[:, :3, :3]))(at).as_matrix()
    for axis in range(3):
        c2w[:, axis, 3] = np.interp(at, knots, poses.c2w[:, axis, 3])
    return attrs.evolve(poses.take(nearest(at, knots)), c2w=c2w)


def nearest(times: np.ndarray, log: np.ndarray) -> np.ndarray:
    """Find for each time the index of the closest one in a sorted log."""
    return np.searchsorted((log[:-1] + log[1:]) / 2, times)


@attrs.frozen(eq=False, kw_only=True)
class Reading:
    """How a file is to be understood."""

    size: Size = (1, 1)
    """Of the frames whose pixels a lens counts, unless its file states a size."""
    axes: str = "opencv"
    world_to_camera: bool = False
    camera: str | None = None
    """The name of the poses to take, in a file that has several."""
    angles: str | None = None
    is_path: bool = False
    """Whether each pose is to become a frame. A sensor's log may be longer than any video."""

    def to_c2w(self, matrices: np.ndarray, path: Path) -> np.ndarray:
        """Convert the file's matrices, [T, 4, 4] or [T, 3, 4], to OpenCV camera-to-world matrices [T, 4, 4]."""
        c2w = rigid(matrices, path)
        if self.world_to_camera:
            c2w = np.linalg.inv(c2w)
        world, camera = AXES[self.axes]
        return world @ c2w @ camera.T


def rigid(given: np.ndarray, path: Path) -> np.ndarray:
    """[T, 4, 4] with rounding taken out of the rotations, if that is all that is wrong with them."""
    matrices = np.tile(np.eye(4), (len(given), 1, 1))
    matrices[:, : given.shape[1]] = given
    rotations = matrices[:, :3, :3]
    with np.errstate(all="ignore"):
        skew = np.abs(rotations.swapaxes(1, 2) @ rotations - np.eye(3)).max((1, 2))
        faults = {
            "has a number that is not finite, or is absurdly large": ~(np.abs(matrices) < _FARTHEST).all((1, 2)),
            "does not end in 0 0 0 1: matrices are read row by row": np.abs(matrices[:, 3] - _SAME[3]).max(1) > 1e-4,
            "is not a rotation and a translation": skew > _TOLERANCE,
            "is a reflection: check its axes": np.linalg.det(rotations) < 0,
        }
    for fault, found in faults.items():
        if found.any():
            raise MemopsError(f"{path}: the pose of frame {found.argmax()} {fault}")
    matrices[:, :3, :3] = Rotation.from_matrix(rotations).as_matrix()
    return matrices


def from_quaternions(xyzw: np.ndarray, positions: np.ndarray, path: Path) -> np.ndarray:
    """[T, 3, 4] from quaternions [T, 4] and positions [T, 3]."""
    with np.errstate(all="ignore"):
        wrong = ~(np.abs(np.linalg.norm(xyzw, axis=1) - 1) <= _TOLERANCE)
    if wrong.any():
        raise MemopsError(f"{path}: the quaternion of frame {wrong.argmax()} is not of unit length")
    return np.concatenate([Rotation.from_quat(xyzw).as_matrix(), positions[..., None]], 2)
