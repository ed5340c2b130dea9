"""Compares the motion that a clip's pictures show with that of its poses, and looks for the cause of a mismatch."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops.geometry import cell_centres

from ..datasets import video
from ..datasets.clip import Clip
from ..datasets.formats.trajectory import AXES
from ..evaluation.estimators.direct import Direct, DirectConfig
from ..evaluation.metrics.poses import steps
from .jumps import leaps

TURN, MOVE = "turn", "move"
_WINDOW_STEPS, _MOST_WINDOWS = 24, 3
_LEAST = {TURN: np.radians(0.3), MOVE: 0.005}
"""A frame, on average. Less than this cannot be told from the estimator's noise."""
_FASTEST_TURN = np.radians(20)
_TURN_HIDES_MOVE = 50
"""A move beside a turn of 1/50 radian counts half."""
# Cosines between the steps that are seen and those that are recorded. Moves are estimated less surely than turns.
_AGREES = {TURN: 0.7, MOVE: 0.3}
_EXPLAINS = {TURN: 0.85, MOVE: 0.5}
_AS_LIKELY, _OPPOSED = 0.1, -0.5
_ALIGNS_BETTER = 0.7
_PARALLAX = (0.0, 0.5, 1.0, 1.5)
"""Of the scene, as a multiple of the turn. At 1 the camera circles an object, which stays in its place."""
_FROZEN = 0.25
"""Grey levels of mean change a frame."""
_ROUNDING = 1e-4
"""Motion below this has no direction."""
_LONGEST_LAG = 15
_SMALL = (48, 64)


@attrs.frozen(eq=False)
class _Window:
    """Steps of the clip, and the turns and moves [N, 3] that the pictures show there."""

    steps: np.ndarray
    seen: dict[str, np.ndarray]
    trusted: bool
    """Whether these align the frames clearly better than the poses do. On a bare or dark wall they do not."""
    frozen: bool


def _motion(c2w: np.ndarray) -> dict[str, np.ndarray]:
    turns, moves = steps(c2w)
    return {TURN: turns.as_rotvec(), MOVE: moves}


def _cosine(windows: Sequence[_Window], recorded: dict[str, np.ndarray], kind: str) -> float:
    seen = np.concatenate([window.seen[kind] for window in windows])
    stated = np.concatenate([recorded[kind][window.steps] for window in windows])
    lengths = np.linalg.norm(seen).clip(_ROUNDING) * np.linalg.norm(stated).clip(_ROUNDING)
    return float((seen * stated).sum() / lengths)


def _misalignment(images: Tensor, lens: Tensor, turns: np.ndarray, moves: np.ndarray) -> float:
    """The mean difference between each of the images [N + 1, 3, h, w] and the one before, warped by a step.

    The scene is taken to be a wall at distance 1.
    """
    rays = F.pad((cell_centres(*images.shape[2:]) - lens[2:]) / lens[:2], (0, 1), value=1.0)
    before = rays @ torch.from_numpy(Rotation.from_rotvec(turns).as_matrix()).mT + torch.from_numpy(moves)[:, None]
    grid = 2 * (before[..., :2] / before[..., 2:].clamp_min(1e-3) * lens[:2] + lens[2:]) - 1
    warped = F.grid_sample(images[:-1], grid[:, None].float(), padding_mode="border", align_corners=False)
    differences = (warped[:, :, 0] - images[1:].flatten(2)).abs().mean(1)
    return float(differences[grid.abs().amax(-1) < 1].mean())


def _look(clip: Clip, recorded: dict[str, np.ndarray], span: slice, usable: np.ndarray) -> _Window:
    """`usable` [N] says which steps of the span count."""
    frames = [video.resize(frame, _SMALL) for frame in clip.pixels(None, span.start, span.stop + 1)]
    lens = clip.cameras.intrinsics[0, span.start]
    seen = _motion(Direct(DirectConfig())(frames, lens).cameras.c2w[0].numpy())

    images = torch.stack(frames).permute(0, 3, 1, 2).float()
    turns, moves = recorded[TURN][span], recorded[MOVE][span]
    nearness = np.linalg.norm(turns[usable]) / (np.linalg.norm(moves[usable]) + 1e-12)
    by_poses = min(_misalignment(images, lens, turns, share * nearness * moves) for share in _PARALLAX)
    return _Window(
        steps=np.arange(span.start, span.stop)[usable],
        seen={kind: vectors[usable] for kind, vectors in seen.items()},
        trusted=_misalignment(images, lens, seen[TURN], seen[MOVE]) < _ALIGNS_BETTER * by_poses,
        frozen=float(images.diff(dim=0).abs().mean()) < _FROZEN,
    )


def _windows(clip: Clip, recorded: dict[str, np.ndarray], kind: str) -> Iterator[_Window]:
    """Where the poses turn or move most, and then next most. Nothing can be followed across a leap."""
    turned = np.linalg.norm(recorded[TURN], axis=1)
    usable = (turned < _FASTEST_TURN) & ~leaps(clip.cameras.c2w[0].numpy())
    amount = np.linalg.norm(recorded[kind], axis=1) * usable
    merit = amount if kind == TURN else amount / (1 + _TURN_HIDES_MOVE * turned)
    length = min(_WINDOW_STEPS, len(amount))
    totals = np.convolve(merit, np.ones(length), "valid")
    for _ in range(_MOST_WINDOWS):
        start = int(totals.argmax())
        span = slice(start, start + length)
        if totals[start] <= 0 or amount[span].mean() < _LEAST[kind]:
            return
        totals[max(start - length + 1, 0) : start + length] = 0
        yield _look(clip, recorded, span, usable[span])


def _other_readings(c2w: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """The usual mistakes: the kind of each, what to check, and the cameras with that mistake undone."""
    changes = [one @ other.T for _, one in AXES.values() for _, other in AXES.values() if one is not other]
    mirrors = [np.diag(signs) for signs in ([-1.0, 1, 1, 1], [1.0, -1, 1, 1], [1.0, 1, -1, 1])]
    for change in changes + mirrors:
        yield "axes", "the axes", change @ c2w @ change.T
    for world, camera in AXES.values():  # it is the file's matrix that is inverted, under whichever axes it had
        inverted = world @ np.linalg.inv(world.T @ c2w @ camera) @ camera.T
        yield "inverse", "whether the poses are camera-to-world or world-to-camera", inverted
    yield "order", "whether the frames are in reverse order", c2w[::-1].copy()
    longest = min(_LONGEST_LAG, len(c2w) // 4)
    for lag in range(-longest, longest + 1):
        check = f"whether the poses are about {abs(lag)} frames {'late' if lag > 0 else 'early'}"
        yield "lag", check, c2w[(np.arange(len(c2w)) + lag).clip(0, len(c2w) - 1)]


def _likely_causes(clip: Clip, windows: Sequence[_Window], kind: str) -> list[str]:
    """What to check, the likeliest first. The other kind of motion decides between causes, where there is any."""
    c2w = clip.cameras.c2w[0].numpy()
    recorded = _motion(c2w)
    other = MOVE if kind == TURN else TURN
    looked_at = np.concatenate([window.steps for window in windows])
    has_other = np.linalg.norm(recorded[other][looked_at], axis=1).mean() >= _LEAST[other]
    best: dict[str, tuple[float, str]] = {}
    for mistake, check, mended in _other_readings(c2w):
        motion = _motion(mended)
        fit = _cosine(windows, motion, kind)
        if fit >= _EXPLAINS[kind]:
            if has_other:
                other_fit = _cosine(windows, motion, other)
                if other_fit < min(_AGREES[other], _cosine(windows, recorded, other)):
                    continue
                fit = (fit + other_fit) / 2
            best[mistake] = max((fit, check), best.get(mistake, (-1.0, "")))
    ranked = sorted(best.values(), reverse=True)
    return [check for fit, check in ranked if fit >= ranked[0][0] - _AS_LIKELY]


def _mismatch(clip: Clip, recorded: dict[str, np.ndarray], kind: str) -> str | None:
    windows = []
    for window in _windows(clip, recorded, kind):
        if kind == MOVE or window.trusted or _cosine([window], recorded, kind) >= _AGREES[kind]:
            windows.append(window)
            if _cosine(windows, recorded, kind) >= _AGREES[kind]:
                return None
    if not windows:
        return None
    where = f"at frames {windows[0].steps[0]}-{windows[0].steps[-1] + 1}"
    if kind == TURN and windows[0].frozen:
        return f"the poses turn {where}, and the video stands still. Check that they belong to this video."
    seen = np.concatenate([np.linalg.norm(window.seen[kind], axis=1) for window in windows])
    if seen.mean() < _LEAST[kind] / 3:  # something fixed in the frame, such as a mask or a dashboard, held the estimate
        return None
    found = f"the poses {kind} one way and the video another {where}."
    if causes := _likely_causes(clip, windows, kind):
        return f"{found} Check {', and '.join(causes)}."
    if kind == TURN or _cosine(windows, recorded, kind) < _OPPOSED:
        return f"{found} Check that they belong to this video, frame for frame, and have the stated convention."
    return None


def doubt(clip: Clip) -> str | None:
    if len(clip) < 3:
        return None
    recorded = _motion(clip.cameras.c2w[0].numpy())
    return _mismatch(clip, recorded, TURN) or _mismatch(clip, recorded, MOVE)
