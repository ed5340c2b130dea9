"""Unreal's poses (x forward, y right, z up; centimetres; degrees) to and from OpenCV's."""

import warnings

import numpy as np
from scipy.spatial.transform import Rotation

from memops.geometry import UNREAL_TO_OPENCV

_A = UNREAL_TO_OPENCV.numpy()
_SIGNS = np.array([-1, -1, 1])  # positive roll and pitch turn against the right-hand rule, and yaw with it


def from_matrices(rotations: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Camera-to-world [T, 4, 4] from rotations whose columns are forward, right and up."""
    c2w = np.tile(np.eye(4), (len(positions), 1, 1))
    c2w[:, :3, :3], c2w[:, :3, 3] = _A @ rotations @ _A.T, positions @ _A.T / 100
    return c2w


def to_c2w(positions: np.ndarray, rpy: np.ndarray) -> np.ndarray:
    """Camera-to-world [T, 4, 4] from positions and (roll, pitch, yaw), both [T, 3]."""
    return from_matrices(Rotation.from_euler("xyz", rpy * _SIGNS, degrees=True).as_matrix(), positions)


def from_c2w(c2w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # looking straight up: any split of the angles serves
        angles = Rotation.from_matrix(_A.T @ c2w[:, :3, :3] @ _A).as_euler("xyz", degrees=True)
    return c2w[:, :3, 3] @ _A * 100, angles * _SIGNS + 0.0
