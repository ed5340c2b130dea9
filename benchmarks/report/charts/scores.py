"""Charts of scores. Each function gives None where a table says it better, as it does of one point."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...evaluation.scores import ClipScores
from ..comparison import Comparison
from ..grouping import DEPTH_MARK, Groups, is_baseline
from ..overview import MEAN, Overview
from ..results import View
from .drawing import COLUMN_INCHES, Chart, Styles, plain_log_ticks, value_dash, wrapped

_BINS, _LEAST_SHARE_OF_A_BIN = 24, 1 / 200
_LOG_AXIS_RATIO = 10
_WHOLE_FRAMES = "PSNR of whole frames (dB)"
_NAME_CHARACTERS = 22
_BEHIND = (213 / 255, 94 / 255, 0)
"""The heat map's colour."""

Curves = dict[str, tuple[Sequence[float], Sequence[float]]]
"""Each row's x and y."""


def _lines(groups: Groups, styles: Styles, curves: Curves, x: str, y: str, log: bool = False) -> Chart | None:
    def draw(axes: Axes) -> None:
        for name, (across, up) in curves.items():
            varied = groups[name][0].varied
            style = styles[name] | ({"linestyle": value_dash(varied.place)} if varied else {})
            axes.plot(across, up, label=name, gid="named", marker="." if len(across) < 3 else "", **style)
        if log and min(min(up) for _, up in curves.values()) > 0:
            axes.set_yscale("log")
            plain_log_ticks(axes.yaxis, (1, 2, 3, 5, 7))

    return Chart(draw, x, y) if len({at for across, _ in curves.values() for at in across}) > 1 else None


def _psnr_against(groups: Groups, when: Callable[[ClipScores], Sequence[float | None]]) -> Curves:
    """Average each row's PSNR in bins of a time that `when` gives for each frame of a clip."""
    curves: Curves = {}
    for name, rows in groups.items():
        clips = [clip for row in rows for clip in row.clips]
        pairs = [pair for clip in clips for pair in zip(when(clip), clip.per_frame.get("psnr", ()))]
        times, values = np.array([pair for pair in pairs if pair[0] is not None]).reshape(-1, 2).T
        if len(times):
            bins = np.digitize(times, np.linspace(times.min(), times.max(), _BINS + 1)[1:-1])
            full = [bins == number for number in np.unique(bins) if (bins == number).mean() >= _LEAST_SHARE_OF_A_BIN]
            curves[name] = [times[chosen].mean() for chosen in full], [values[chosen].mean() for chosen in full]
    return curves


def over_time(groups: Groups, styles: Styles, views: Mapping[str, View]) -> Chart | None:
    def when(clip: ClipScores) -> Sequence[float]:
        return [(i + 1) / views[clip.name].fps for i in range(clip.frames)] if clip.name in views else []

    return _lines(groups, styles, _psnr_against(groups, when), "seconds generated", _WHOLE_FRAMES)


def since_seen(groups: Groups, styles: Styles, views: Mapping[str, View]) -> Chart | None:
    def when(clip: ClipScores) -> Sequence[float | None]:
        view = views.get(clip.name)
        return [] if view is None else [age and age / view.fps for age in view.since_seen]

    return _lines(groups, styles, _psnr_against(groups, when), "seconds since this place was last seen", _WHOLE_FRAMES)


def against_cost(comparison: Comparison, styles: Styles) -> Chart | None:
    """Plot each rival's score against a chunk's time, with a line over the middle half of those times."""
    costs = {name: [row.cost for row in comparison.groups[name] if row.cost] for name in comparison.rivals}
    costs = {name: own for name, own in costs.items() if own and all(cost.chunk_seconds for cost in own)}

    def draw(axes: Axes) -> None:
        for name, own in costs.items():
            score, colour = comparison.mean(name), styles[name]["color"]
            milliseconds = 1e3 * np.mean([cost.chunk_seconds or 0 for cost in own])
            axes.plot(milliseconds, score, "o", label=name, gid="named", color=colour, markersize=4, clip_on=False)
            if quartiles := [cost.chunk_quartiles for cost in own if cost.chunk_quartiles]:
                axes.plot(1e3 * np.mean(quartiles, 0), [score, score], color=colour, linewidth=1)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])

    column = comparison.column
    return Chart(draw, "milliseconds a chunk", f"{column.title} {column.arrow}") if len(costs) > 1 else None


def _over_steps(points: Mapping[str, list[dict[str, Any]]], key: str) -> Curves:
    """Average `key` over each row's seeds, at each step."""
    curves: Curves = {}
    for name, own in points.items():
        by_step = defaultdict(list)
        for point in (point for point in own if key in point):
            by_step[point["step"]].append(point[key])
        if by_step:
            curves[name] = list(by_step), [np.mean(values) for values in by_step.values()]
    return curves


def training(groups: Groups, styles: Styles) -> dict[str, Chart | None]:
    """Chart the validation score and each loss, by title."""
    scores = {name: [point for row in rows for point in row.validation or ()] for name, rows in groups.items()}
    curves = {name: [point for row in rows for point in row.curve or ()] for name, rows in groups.items()}
    step = "training step"
    charts = {"Validation during training": _lines(groups, styles, _over_steps(scores, "psnr"), step, _WHOLE_FRAMES)}
    for key in dict.fromkeys(key for points in curves.values() for point in points for key in point if key != "step"):
        charts[f"Training loss: {key}"] = _lines(groups, styles, _over_steps(curves, key), step, key, log=True)
    return charts


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Give the axes a line for each row, from the top down."""
    axes.set_yticks(range(len(names)), [wrapped(name, _NAME_CHARACTERS) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def _height(names: Sequence[str], least: float) -> float:
    """Find the inches that these rows need, when each has at least `least`."""
    text_lines = max(len(wrapped(name, _NAME_CHARACTERS).splitlines()) for name in names)
    return 0.6 + len(names) * max(least, 0.04 + 0.12 * text_lines)


def ranking(comparison: Comparison, styles: Styles) -> Chart:
    """Plot each row's score with its interval, and a line at the best control."""
    cells, column = comparison.cells(), comparison.column

    def draw(axes: Axes) -> None:
        for place, (name, cell) in enumerate(cells.items()):
            assert cell.value is not None
            mean, colour = cell.value.mean, styles[name]["color"]
            if cell.value.low is not None and cell.value.high is not None:
                axes.plot([cell.value.low, cell.value.high], [place, place], color=colour, linewidth=1.4)
            face = "white" if comparison.groups[name][0].is_control else colour
            axes.plot(mean, place, "o", color=colour, markerfacecolor=face, markersize=4.5)
            weight = "bold" if cell.best else "normal"
            axes.text(1.02, place, cell.text, transform=axes.get_yaxis_transform(), va="center", weight=weight)
        if comparison.baselines:
            bar = comparison.mean(comparison.best(comparison.baselines))
            axes.axvline(bar, color="#999999", linewidth=0.7, linestyle=":", zorder=0)
        _name_rows(axes, list(cells))

    return Chart(draw, f"{column.title} {column.arrow}", size=(COLUMN_INCHES, _height(list(cells), 0.17)))


def heat_map(overview: Overview) -> Chart:
    """Draw the overview: each score over its gap to the best, with ≈ for a gap within the noise."""
    lines, tasks, column = overview.lines(), [*overview.tasks, MEAN], overview.mean.column

    def draw(axes: Axes) -> None:
        colours = np.zeros((len(lines), len(tasks), 4))
        for y, line in enumerate(lines):
            for task, spot in line.spots.items():
                x = tasks.index(task)
                colours[y, x] = (*_BEHIND, spot.shade)
                weight = "bold" if spot.best else "normal"
                axes.text(x, y, spot.score_text, ha="center", va="bottom", size=6, weight=weight, in_layout=False)
                axes.text(x, y + 0.06, spot.gap_text, ha="center", va="top", size=5, in_layout=False)
        axes.pcolormesh(np.arange(len(tasks) + 1) - 0.5, np.arange(len(lines) + 1) - 0.5, colours, edgecolor="white")
        _name_rows(axes, [line.name for line in lines])
        axes.set_xticks(range(len(tasks)), [wrapped(task, 14) for task in tasks], rotation=90)
        axes.tick_params(length=0, labelsize=7, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    width = max(COLUMN_INCHES, 1.05 + 0.25 * len(tasks))
    size = (width, 0.2 + _height([line.name for line in lines], 0.22))
    return Chart(draw, f"{column.title} {column.arrow}; gap to the best", size=size)


def along_axis(comparison: Comparison, styles: Styles, key: str) -> Chart | None:
    """Plot a score with its interval against the varied setting. A row that it does not reach is a level line.

    Of the controls, only those that a memory should beat are drawn: a ceiling far above would flatten the curves.
    """
    groups, cells, column = comparison.groups, comparison.cells(), comparison.column
    series: dict[str, list[str]] = defaultdict(list)
    for name in cells:
        row = groups[name][0]
        if not row.is_control or row.memory or is_baseline(row):
            base = row.varied.series if row.varied else row.name
            series[f"{base} {DEPTH_MARK}" if row.uses_depth else base].append(name)
    in_run_order = sorted((rows[0].varied for rows in groups.values() if rows[0].varied), key=lambda at: at.place)
    values = {varied.place: varied.value for varied in in_run_order}
    is_numeric = all(type(value) in (int, float) for value in values.values())
    places = {place: value if is_numeric else number for number, (place, value) in enumerate(values.items())}

    def draw(axes: Axes) -> None:
        for label, names in series.items():
            points = []
            for name in names:
                varied, score = groups[name][0].varied, cells[name].value
                points += [(x, score) for x in ([places[varied.place]] if varied else places.values()) if score]
            points.sort(key=lambda point: point[0])
            x, means = [x for x, _ in points], [score.mean for _, score in points]
            is_curve, style = groups[names[0]][0].varied is not None, styles[names[0]]
            axes.plot(x, means, label=label, gid="named", marker="o" if is_curve else "", markersize=3.5, **style)
            for at, score in points if is_curve else ():
                if score.low is not None and score.high is not None:
                    axes.vlines(at, score.low, score.high, color=style["color"], linewidth=0.9)
        if is_numeric and min(values.values()) > 0 and max(values.values()) / min(values.values()) > _LOG_AXIS_RATIO:
            axes.set_xscale("log")
            axes.minorticks_off()
        room = max(2 * _NAME_CHARACTERS // len(values), 6)
        axes.set_xticks(list(places.values()), [wrapped(str(value), room) for value in values.values()])

    return Chart(draw, key, f"{column.title} {column.arrow}") if len(values) > 1 else None
