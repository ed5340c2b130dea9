"""Relative pose error, after aligning an estimated path to its reference."""

from collections import defaultdict
from collections.abc import Sequence

import attrs
import numpy as np
from scipy.spatial.transform import Rotation

_NAMES = (("forward", "backward"), ("left", "right"), ("look_up", "look_down"), ("look_left", "look_right"))


@attrs.frozen(eq=False)
class PoseErrors:
    """One entry a step. `scale` is None where either path stays on one spot, and then 1 was used."""

    translation: np.ndarray
    rotation: np.ndarray
    scale: float | None


def umeyama_scale(estimate: np.ndarray, reference: np.ndarray) -> float | None:
    """The scale of the similarity that best takes positions [T, 3] to others. A straight line has one too."""
    x, y = estimate - estimate.mean(0), reference - reference.mean(0)
    spread = np.square(x).sum(1).mean()
    if spread < 1e-6**2 or np.square(y).sum(1).mean() < 1e-4**2:
        return None
    u, singular, vt = np.linalg.svd(y.T @ x / len(x))
    singular[-1] *= np.sign(np.linalg.det(u @ vt))
    return float(singular.sum() / spread)


def steps(c2w: np.ndarray) -> tuple[Rotation, np.ndarray]:
    """Each camera's rotation and translation [T - 1, 3] in the frame of the one before."""
    before = Rotation.from_matrix(c2w[:-1, :3, :3]).inv()
    return before * Rotation.from_matrix(c2w[1:, :3, :3]), before.apply(np.diff(c2w[:, :3, 3], axis=0))


def relative_pose_errors(estimate: np.ndarray, reference: np.ndarray) -> PoseErrors:
    """At step 1, in the reference's units and in degrees. Of a Sim(3) alignment, only the scale affects them."""
    scale = umeyama_scale(estimate[:, :3, 3], reference[:, :3, 3])
    (turn, move), (true_turn, true_move) = steps(estimate), steps(reference)
    translation = np.linalg.norm((1 if scale is None else scale) * move - true_move, axis=1)
    return PoseErrors(translation, np.degrees((true_turn.inv() * turn).magnitude()), scale)


def step_error(estimate: np.ndarray, reference: np.ndarray) -> float | None:
    """Measure the error of the steps' translations, as a share of the true steps' size. None if there are none.

    The estimate is given the non-negative scale that suits its steps best. A scale of zero, which is standing still,
    is always on offer and gives 1, so no video does worse than a still one. The poses' units do not matter.
    """
    move, true_move = (steps(c2w)[1].ravel() for c2w in (estimate, reference))
    if not true_move.any():
        return None
    scale = max(move @ true_move, 0) / (move @ move) if move.any() else 0
    return float(np.linalg.norm(scale * move - true_move) / np.linalg.norm(true_move))


def action_name(codes: Sequence[int]) -> str:
    return "+".join(names[code - 1] for names, code in zip(_NAMES, codes) if code) or "no_op"


def by_action(errors: PoseErrors, actions: Sequence[Sequence[int]]) -> dict[str, dict[str, float]]:
    """Means and medians: overall, for MIND's three groups of actions, and for each action."""
    groups = defaultdict(list)
    for step, codes in enumerate(actions):
        kind = "other" if np.count_nonzero(codes) != 1 else "translation" if any(codes[:2]) else "rotation"
        for group in ("overall", kind, f"act:{action_name(codes)}"):
            groups[group].append(step)
    return {
        group: {"count": len(index)}
        | {
            f"{name}_{statistic.__name__}": float(statistic(values[index]))
            for name, values in (("rpe_trans", errors.translation), ("rpe_rot", errors.rotation))
            for statistic in (np.mean, np.median)
        }
        for group, index in groups.items()
    }
