"""What every reader of poses gives, and the steps that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from scipy.spatial.transform import Rotation

from memops import MemopsError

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
    names: Sequence[str] | None = None
    """The path of each pose's image."""
    numbers: np.ndarray | None = None
    """[T]: the number of each pose's frame."""
    times: np.ndarray | None = None
    """[T], in seconds as far as the file tells."""
    tracked: np.ndarray | None = None
    """[T]: false for a pose that only stands in for a lost one."""
    warnings: Sequence[str] = ()

    def take(self, index: Sequence[int] | np.ndarray) -> "Poses":
        fields = attrs.asdict(self, recurse=False)
        taken: dict[str, Any] = {key: value[index] for key, value in fields.items() if isinstance(value, np.ndarray)}
        names = None if self.names is None else [self.names[i] for i in index]
        return attrs.evolve(self, names=names, **taken)


@attrs.frozen(eq=False, kw_only=True)
class Convention:
    """How a file's matrices are to be understood."""

    axes: str = "opencv"
    world_to_camera: bool = False
    camera_to_body: np.ndarray | None = None
    """[4, 4], where the poses are those of a body that carries the camera."""

    def to_c2w(self, matrices: np.ndarray, path: Path) -> np.ndarray:
        """OpenCV camera-to-world matrices [T, 4, 4] from the file's, which are [T, 4, 4] or [T, 3, 4]."""
        c2w = rigid(matrices, path)
        if self.world_to_camera:
            c2w = np.linalg.inv(c2w)
        if self.camera_to_body is not None:
            c2w = c2w @ self.camera_to_body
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
