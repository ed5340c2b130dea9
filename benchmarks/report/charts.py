"""Charts, as SVG text."""

import io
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

from .schema import Row, is_control

Groups = Mapping[str, Sequence[Row]]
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
)
_DASHES = ("--", ":", "-.", (0, (7, 2, 1, 2, 1, 2)), "-")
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
    memories = [name for name, rows in groups.items() if not is_control(rows[0])]
    controls = [name for name in groups if name not in memories]
    return {name: {"color": colour, "linewidth": 1.8} for name, colour in zip(memories, cycle(_COLOURS))} | {
        name: {"color": "#777777", "linewidth": 1, "linestyle": dash} for name, dash in zip(controls, cycle(_DASHES))
    }


def _svg(draw: Callable[[Axes], None], x: str, y: str, size: tuple[float, float] = (5, 3.8)) -> str | None:
    """None if nothing was drawn."""
    # The browser draws the text, so a glyph that matplotlib's own font lacks does no harm.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        draw(axes)
        if not axes.has_data():
            return None
        if named := [line for line in axes.lines if line.get_gid() == "named"]:
            labels = [str(line.get_label()) for line in named]
            figure.legend(
                named, labels, loc="outside lower center", ncols=3 - (max(map(len, labels)) > 20), frameon=False
            )
            for line in named:
                line.set_gid(None)
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _psnr_against(groups: Groups, when: Callable[[dict[str, Any]], Sequence[float | None]], label: str) -> str | None:
    """Each row's mean PSNR in bins of a time that `when` gives for each frame of a clip."""

    def draw(axes: Axes) -> None:
        for name, rows in groups.items():
            clips = [clip for row in rows for clip in row["clips"]]
            pairs = [p for clip in clips for p in zip(when(clip), clip.get("per_frame", {}).get("psnr", ()))]
            times, values = np.array([pair for pair in pairs if pair[0] is not None]).reshape(-1, 2).T
            if len(times):
                bins = np.digitize(times, np.linspace(times.min(), times.max(), 25)[1:-1])
                full = [b for b in np.unique(bins) if (bins == b).sum() >= len(times) / 200]
                x, y = ([series[bins == b].mean() for b in full] for series in (times, values))
                axes.plot(x, y, label=name, gid="named", marker="." * (len(x) < 3), **styles(groups)[name])

    return _svg(draw, label, "PSNR (dB)")


def over_time(groups: Groups, views: Mapping[str, Any]) -> str | None:
    def when(clip: dict[str, Any]) -> Sequence[float]:
        return [(i + 1) / views[clip["name"]]["fps"] for i in range(clip["frames"])] if clip["name"] in views else []

    return _psnr_against(groups, when, "seconds generated")


def since_seen(groups: Groups, views: Mapping[str, Any]) -> str | None:
    def when(clip: dict[str, Any]) -> Sequence[float | None]:
        view = views.get(clip["name"], {})
        return [age and age / view["fps"] for age in view.get("since_seen", ())]

    return _psnr_against(groups, when, "seconds since this view was last observed")


def against_cost(groups: Groups) -> str | None:
    def draw(axes: Axes) -> None:
        for name, rows in groups.items():
            if "cost" in rows[0] and rows[0]["metrics"].get("psnr") is not None:
                x, y = ([1e3 * row["cost"]["chunk_seconds"] for row in rows], [row["metrics"]["psnr"] for row in rows])
                axes.plot(x, y, "o", label=name, gid="named", color=styles(groups)[name]["color"], clip_on=False)
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])

    return _svg(draw, "milliseconds a chunk", "PSNR (dB)")


def training(groups: Groups) -> str | None:
    def draw(axes: Axes) -> None:
        for name, rows in groups.items():
            losses = defaultdict(list)
            for point in (point for row in rows for point in row.get("curve", ())):
                losses[point["step"]].append(point["flow"])
            if losses:
                means = [np.mean(values) for values in losses.values()]
                axes.semilogy(list(losses), means, label=name, gid="named", **styles(groups)[name])
        # The default labels of a log axis are mathematics, which is off so that names stay text.
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")

    return _svg(draw, "training step", "flow-matching loss")


def path_map(
    title: str, path: Sequence[Sequence[float]], mark: int, kept: Sequence[int] = (), colour: str = "#0072b2"
) -> str:
    """From above: the context in grey, the frames to generate in black, and arrows along the view."""
    points = np.array(path)

    def draw(axes: Axes) -> None:
        axes.plot(*points[:mark, :2].T, color="#aaaaaa")
        axes.plot(*points[mark - 1 :, :2].T, color="#222222")
        axes.plot(*points[0, :2], "o", color="#aaaaaa")
        every = points[:: max(len(points) // 32, 1)]
        for arrows, shade, scale in ((every, "#cccccc", 14), (points[[i for i in kept if i < len(points)]], colour, 7)):
            if len(arrows):
                axes.quiver(*arrows.T, color=shade, scale=scale, width=0.01, zorder=3 if scale < 10 else 1)
        axes.set_title(title[:40], fontsize=9)
        axes.set_aspect("equal", "datalim")
        axes.margins(0.25)

    return _svg(draw, "metres", "", (2.8, 2.8)) or ""
