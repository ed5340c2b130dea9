"""The page's part on revisits: a chart for each kind of return, and the worst pairs."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...evaluation.scores import PairScores
from ..charts.drawing import Chart, Styles, plain_log_ticks
from ..grouping import Groups
from . import findings
from .findings import BLURRED

_MOST_POINTS = 12
_MOST_PICTURES = 24
"""For one row."""


def _curve(clips: list[list[PairScores]]) -> np.ndarray:
    """Give seconds out of view and consistency [2, N]: a point for each clip, or for a few with like times."""
    points = np.array(sorted((fmean(p.seconds for p in own), fmean(p.consistency for p in own)) for own in clips))
    times, which = np.unique(points[:, 0], return_inverse=True)  # a row's seeds share their times
    bins = which * min(len(times), _MOST_POINTS) // len(times)
    return np.array([points[bins == number].mean(0) for number in np.unique(bins)]).T


def _draw(groups: Groups, styles: Styles, kind: str, axes: Axes) -> None:
    for name, rows in groups.items():
        own = [[pair for pair in clip.pairs or () if pair.kind == kind] for clip in findings.clips(rows)]
        if any(own):
            marker = "." if rows[0].is_control else "o"
            look: dict[str, Any] = styles[name] | {"marker": marker, "markersize": 4, "clip_on": False}
            axes.plot(*_curve([pairs for pairs in own if pairs]), label=name, gid="named", **look)
    times = [pair.seconds for rows in groups.values() for pair in findings.pairs(rows)]
    axes.set(xscale="log", xlim=(0.9 * min(times), 1.1 * max(times)), ylim=(-0.03, 1.03))
    plain_log_ticks(axes.xaxis, (1, 2, 3, 5))


def part(groups: Groups, styles: Styles, preview: Callable[[str | None], str | None]) -> dict[str, Any]:
    """Gather what `section.html` shows, if there are revisits. `preview` embeds a named file."""
    if not (kinds := findings.kinds(groups)):
        return {}
    charts = {
        title: Chart(functools.partial(_draw, groups, styles, kind), "seconds out of view", "consistency")
        for kind, title in kinds.items()
    }
    galleries = {}
    for name, rows in findings.models(groups).items():
        pictured = [(pair, clip) for clip in findings.clips(rows) for pair in clip.pairs or () if pair.picture]
        worst = sorted(pictured, key=lambda one: (one[0].consistency, one[0].away))[:_MOST_PICTURES]
        galleries[name] = [
            {
                "pair": pair,
                "clip": clip,
                "kind": kinds[pair.kind],
                "source": source,
                "blurred": pair.sharpness < BLURRED,
            }
            for pair, clip in worst
            if (source := preview(pair.picture))
        ]
    return {"flags": findings.flags(groups), "spans": findings.spans(groups), "charts": charts, "galleries": galleries}
