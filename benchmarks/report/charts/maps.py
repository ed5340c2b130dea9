"""A camera's path from above. A report has a hundred of these, so they are written as SVG, without matplotlib."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from ..formats import one_line, template

_SIDE, _MARGIN, _TITLE_LINE = 300, 38, 15
_TITLE_CHARACTERS = 40
_MOST_PATH_POINTS, _MOST_LABELS = 400, 24
_ARROW, _LABEL_REACH = 20, 31
"""An arrow's length, and how far from the camera its number stands."""
_LABEL_SIZE = np.array([24, 12])
_USUAL_EXTENT = 4.0
"""The width that is shown around a camera which stays on one spot."""

Points = Sequence[Sequence[float]]


def _pairs(points: np.ndarray) -> list[str]:
    return [f"{x:.0f} {y:.0f}" for x, y in points]


def path_map(
    title: str,
    path: Points,
    mark: int,
    kept: Sequence[int] = (),
    colour: str = "#0072b2",
    *,
    target: int | None = None,
    walls: Points = (),
) -> str:
    """Draw a `Clip.ground_path`: the context in grey, and the frames from `mark` on in black.

    The frames in `kept` get numbered arrows in `colour`, and the `target` a red one. `walls` are points [N, 2].
    """
    cameras, surfaces = np.array(path), np.array(walls).reshape(-1, 2)
    everything = np.concatenate([cameras[:, :2], surfaces])
    low, high = everything.min(0), everything.max(0)
    extent = float((high - low).max()) or _USUAL_EXTENT
    zoom = (_SIDE - 2 * _MARGIN) / extent

    def placed(points: np.ndarray) -> np.ndarray:
        return _SIDE / 2 + zoom * (points - (low + high) / 2) * [1, -1]

    places, views = placed(cameras[:, :2]), cameras[:, 2:] * [1, -1]
    frames = [frame for frame in dict.fromkeys([target, *kept]) if frame is not None and frame < len(cameras)]
    arrows, labelled = [], np.empty((0, 2))
    for frame in frames:
        label = places[frame] + _LABEL_REACH * views[frame]
        has_room = len(labelled) < _MOST_LABELS and (np.abs(labelled - label) >= _LABEL_SIZE).any(1).all()
        labelled = np.vstack([labelled, label]) if has_room else labelled
        start, tip = _pairs(np.stack([places[frame], places[frame] + _ARROW * views[frame]]))
        arrows.append(
            {"frame": frame, "start": start, "tip": tip, "label": label.round().tolist() if has_room else None}
        )

    step = max(len(cameras) // _MOST_PATH_POINTS, 1)
    bar = 10 ** math.floor(math.log10(extent / 2))
    heading = textwrap.wrap(one_line(title), _TITLE_CHARACTERS)
    return template("charts/map.svg").render(
        side=_SIDE,
        heading=heading,
        top=_TITLE_LINE * len(heading),
        line=_TITLE_LINE,
        walls=list(dict.fromkeys(_pairs(placed(surfaces)))),
        observed=_pairs(np.vstack([places[mark - 1 :: -step], places[0]])),
        generated=_pairs(np.vstack([places[mark - 1 :: step], places[-1]])),
        start=places[0].round(),
        arrows=arrows[::-1],  # the target is drawn last
        target=target,
        colour=colour,
        bar={"length": round(bar * zoom), "text": f"{bar:g}"},
    )
