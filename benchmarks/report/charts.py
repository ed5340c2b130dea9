"""Charts, as SVG text."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..evaluation.metrics.base import Column
from ..evaluation.scores import ClipScores
from .cells import Cell
from .grouping import DEPTH_MARK, Groups
from .results import View

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7b3294",
    "#8c510a",
    "#b2182b",
    "#5a7d00",
    "#1b2a6b",
    "#00a5a5",
    "#f26d9b",
    "#3d2b1f",
)
_DASHES = ("--", ":", "-.", (0, (7, 2, 1, 2, 1, 2)), "-")
_LEGEND_CHARACTERS, _LEGEND_HANDLE, _LEGEND_COLUMNS = 76, 8, 4
_LEGEND_LINE = 0.2
_MARGINS = (0.6, 0.55, 0.1, 0.25)
"""Inches to the left, below, to the right and above."""
_BINS, _LEAST_SHARE_OF_A_BIN = 24, 1 / 200
_MOST_PATH_POINTS = 400
_LOG_AXIS_RATIO = 10
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "memops",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def styles(groups: Groups) -> dict[str, dict[str, Any]]:
    """A colour for each memory, and a grey dash for each control."""
    memories = [name for name, rows in groups.items() if not rows[0].is_control]
    controls = [name for name in groups if name not in memories]
    return {name: {"color": colour, "linewidth": 1.8} for name, colour in zip(memories, cycle(_COLOURS))} | {
        name: {"color": "#777777", "linewidth": 1, "linestyle": dash} for name, dash in zip(controls, cycle(_DASHES))
    }


def _lay_out(figure: Figure, axes: Axes) -> None:
    """Fixed margins, and a legend of the named lines below. A layout engine would draw each chart twice."""
    named = [line for line in axes.lines if line.get_gid() == "named"]
    labels = [str(line.get_label()) for line in named]
    longest = max(map(len, labels), default=0)
    columns = max(min(_LEGEND_CHARACTERS // (longest + _LEGEND_HANDLE), _LEGEND_COLUMNS), 1)
    legend_height = _LEGEND_LINE * math.ceil(len(named) / columns)
    width, height = figure.get_figwidth(), figure.get_figheight() + legend_height
    figure.set_figheight(height)
    left, bottom, right, top = _MARGINS
    figure.subplots_adjust(left / width, (bottom + legend_height) / height, 1 - right / width, 1 - top / height)
    if named:
        figure.legend(named, labels, loc="lower center", ncols=columns, frameon=False, borderaxespad=0)
    for line in named:
        line.set_gid(None)


def _svg(
    draw: Callable[[Axes], None], x: str, y: str, size: tuple[float, float] = (5, 3.4), even_one_point: bool = False
) -> str | None:
    """None if all that was drawn stands at one value of x, which a table says better."""
    # The browser draws the text, so a glyph that matplotlib's own font lacks does no harm.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure = Figure(size)
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        draw(axes)
        if len({x for line in axes.lines for x in np.ravel(line.get_xdata())}) < 2 and not even_one_point:
            return None
        _lay_out(figure, axes)
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _psnr_against(groups: Groups, when: Callable[[ClipScores], Sequence[float | None]], label: str) -> str | None:
    """Each row's mean PSNR in bins of a time that `when` gives for each frame of a clip."""

    def draw(axes: Axes) -> None:
        for name, rows in groups.items():
            clips = [clip for row in rows for clip in row.clips]
            pairs = [pair for clip in clips for pair in zip(when(clip), clip.per_frame.get("psnr", ()))]
            times, values = np.array([pair for pair in pairs if pair[0] is not None]).reshape(-1, 2).T
            if not len(times):
                continue
            bins = np.digitize(times, np.linspace(times.min(), times.max(), _BINS + 1)[1:-1])
            full = [bins == number for number in np.unique(bins) if (bins == number).mean() >= _LEAST_SHARE_OF_A_BIN]
            x = [times[chosen].mean() for chosen in full]
            y = [values[chosen].mean() for chosen in full]
            axes.plot(x, y, label=name, gid="named", marker="." if len(x) < 3 else "", **styles(groups)[name])

    return _svg(draw, label, "PSNR (dB)")


def over_time(groups: Groups, views: Mapping[str, View]) -> str | None:
    def when(clip: ClipScores) -> Sequence[float]:
        return [(i + 1) / views[clip.name].fps for i in range(clip.frames)] if clip.name in views else []

    return _psnr_against(groups, when, "seconds generated")


def since_seen(groups: Groups, views: Mapping[str, View]) -> str | None:
    def when(clip: ClipScores) -> Sequence[float | None]:
        view = views.get(clip.name)
        return [] if view is None else [age and age / view.fps for age in view.since_seen]

    return _psnr_against(groups, when, "seconds since this place was last seen")


def against_cost(groups: Groups) -> str | None:
    def draw(axes: Axes) -> None:
        for name, rows in groups.items():
            points = [(1e3 * row.cost.chunk_seconds, row.metrics.get("psnr")) for row in rows if row.cost]
            if points and points[0][1] is not None:
                axes.plot(
                    *zip(*points), "o", label=name, gid="named", color=styles(groups)[name]["color"], clip_on=False
                )
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])

    return _svg(draw, "milliseconds a chunk", "PSNR (dB)")


def _over_steps(
    groups: Groups, points: Mapping[str, list[dict[str, Any]]], key: str, label: str, log: bool
) -> str | None:
    """For each group, the mean over its seeds of `key` at each step."""

    def draw(axes: Axes) -> None:
        least = np.inf
        for name, own in points.items():
            by_step = defaultdict(list)
            for point in (point for point in own if key in point):
                by_step[point["step"]].append(point[key])
            if by_step:
                means = [np.mean(values) for values in by_step.values()]
                least = min(least, *means)
                axes.plot(list(by_step), means, label=name, gid="named", **styles(groups)[name])
        if log and least > 0:
            axes.set_yscale("log")
            # The default labels of a log axis are mathematics, which is off so that names stay text.
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")

    return _svg(draw, "training step", label)


def training(groups: Groups) -> dict[str, str | None]:
    """By title, a chart of the validation score and one of each loss."""
    scores = {name: [point for row in rows for point in row.validation or ()] for name, rows in groups.items()}
    curves = {name: [point for row in rows for point in row.curve or ()] for name, rows in groups.items()}
    losses = dict.fromkeys(key for points in curves.values() for point in points for key in point if key != "step")
    drawn = {"Validation during training": _over_steps(groups, scores, "psnr", "PSNR (dB)", log=False)}
    return drawn | {f"Training loss: {key}": _over_steps(groups, curves, key, key, log=True) for key in losses}


def along_axis(groups: Groups, cells: Mapping[str, Cell], key: str, column: Column) -> str | None:
    """A score with its interval against the varied setting. A row that the setting does not reach is a level line."""
    series: dict[str, list[str]] = defaultdict(list)
    for name, (row, *_) in groups.items():
        if cells.get(name, Cell()).value:
            base = row.varied.series if row.varied else row.name
            series[f"{base} {DEPTH_MARK}" if row.uses_depth else base].append(name)
    in_run_order = sorted((rows[0].varied for rows in groups.values() if rows[0].varied), key=lambda at: at.place)
    values = {varied.place: varied.value for varied in in_run_order}
    is_numeric = all(type(value) in (int, float) for value in values.values())
    places = {place: value if is_numeric else number for number, (place, value) in enumerate(values.items())}
    looks = styles({label: groups[names[0]] for label, names in series.items()})

    def draw(axes: Axes) -> None:
        for label, names in series.items():
            points = []
            for name in names:
                varied, score = groups[name][0].varied, cells[name].value
                points += [(x, score) for x in ([places[varied.place]] if varied else places.values()) if score]
            points.sort(key=lambda point: point[0])
            x, means = [x for x, _ in points], [score.mean for _, score in points]
            is_curve = groups[names[0]][0].varied is not None
            axes.plot(x, means, label=label, gid="named", marker="o" if is_curve else "", **looks[label])
            for at, score in points if is_curve else ():
                if score.low is not None and score.high is not None:
                    axes.vlines(at, score.low, score.high, color=looks[label]["color"])
        if is_numeric and min(values.values()) > 0 and max(values.values()) / min(values.values()) > _LOG_AXIS_RATIO:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(list(places.values()), [str(value) for value in values.values()])

    return _svg(draw, key, column.title) if values else None


def path_map(
    title: str, path: Sequence[Sequence[float]], mark: int, kept: Sequence[int] = (), colour: str = "#0072b2"
) -> str:
    """From above: the context in grey, the frames to generate in black, and arrows along the view."""
    points = np.array(path)

    def draw(axes: Axes) -> None:
        step = max(len(points) // _MOST_PATH_POINTS, 1)
        axes.plot(*points[mark - 1 :: -step, :2].T, color="#aaaaaa")
        axes.plot(*points[mark - 1 :: step, :2].T, color="#222222")
        axes.plot(*points[0, :2], "o", color="#aaaaaa")
        every = points[:: max(len(points) // 32, 1)]
        for arrows, shade, scale in ((every, "#cccccc", 14), (points[[i for i in kept if i < len(points)]], colour, 7)):
            if len(arrows):
                axes.quiver(*arrows.T, color=shade, scale=scale, width=0.01, zorder=3 if scale < 10 else 1)
        axes.set_title(title[:40], fontsize=9)
        axes.set_aspect("equal", "datalim")
        axes.margins(0.25)

    return _svg(draw, "metres", "", (2.8, 2.8), even_one_point=True) or ""
