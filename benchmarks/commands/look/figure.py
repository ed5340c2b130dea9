"""The figure of a look inside: a row for each of a few generated frames."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from memops.files.storage import atomic

from ...datasets.clip import Clip
from .attention import Attended
from .heads import Prediction

FORMATS = (".png", ".pdf", ".svg")
_PANELS = 4
"""How many of the memory's frames a row shows."""
_INCHES, _FONT, _DPI = 1.45, 7, 160
_DIMMEST = 0.15
"""The brightness of a part of a source frame that got no attention."""
_LARGEST_DOT = 260
_MAP_REACH = 0.75
"""From the middle of a map to its edge, as a share of the path's extent."""
_USED, _NOW = "#d55e00", "#0072b2"


@attrs.frozen(eq=False)
class Scene:
    """`history` has the frames as the model holds them, the context's and then its own. `grid` is of their tokens."""

    name: str
    clip: Clip
    history: list[Tensor]
    grid: tuple[int, int]
    check: float


@attrs.frozen(eq=False)
class _Panel:
    """The attention [h, w] to the tokens of one `frame` of the history, or of one `slot` of tokens without a source."""

    heat: Tensor
    frame: int | None
    slot: int


def _panels(chunk: Attended, grid: tuple[int, int]) -> list[_Panel]:
    """Group the tokens that the chunk's first frame attended to, the most attended group first."""
    times, rows, columns = chunk.positions.round().long().T
    cells = rows.clamp(0, grid[0] - 1) * grid[1] + columns.clamp(0, grid[1] - 1)
    groups = torch.stack([chunk.sources, times * (chunk.sources < 0)], 1)
    panels = []
    for group in groups.unique(dim=0):
        own, (source, slot) = (groups == group).all(1), group.tolist()
        heat = torch.zeros(grid[0] * grid[1]).index_add_(0, cells[own], chunk.weights[0, own])
        panels.append(_Panel(heat.view(grid), source if source >= 0 else None, slot))
    return sorted(panels, key=lambda panel: -float(panel.heat.sum()))


def _show(axes: Axes, picture: Tensor, title: str, **options: object) -> None:
    axes.imshow(picture.numpy(), interpolation="nearest", **options)  # type: ignore[arg-type]
    axes.set_title(title, fontsize=_FONT, pad=2)


def _draw_map(axes: Axes, clip: Clip, chunk: Attended, panels: Sequence[_Panel]) -> None:
    """Draw the path from above. A dot's area is a frame's share; a frame that no token names gets an arrow alone."""
    path = clip.ground_path()[: chunk.start + 1].numpy()
    shares = {panel.frame: float(panel.heat.sum()) for panel in panels if panel.frame is not None}
    used = sorted({*chunk.in_use, *shares})
    axes.plot(path[:, 0], path[:, 1], color="0.7", linewidth=0.8)
    dots, areas = path[list(shares)], [_LARGEST_DOT * share for share in shares.values()]
    axes.scatter(dots[:, 0], dots[:, 1], s=areas, color=_USED)
    for frames, colour in ((used, _USED), ([chunk.start], _NOW)):
        if frames:
            axes.quiver(*path[frames].T, color=colour, scale=7, width=0.012)
    low, high = path[:, :2].min(0), path[:, :2].max(0)
    (right, ahead), reach = (low + high) / 2, _MAP_REACH * ((high - low).max() or 1)
    axes.set(xlim=(right - reach, right + reach), ylim=(ahead - reach, ahead + reach), aspect="equal")
    axes.set_title("in use (orange), now (blue)", fontsize=_FONT, pad=2)


def _draw_row(row: Sequence[Axes], scene: Scene, chunk: Attended, prediction: Prediction | None) -> None:
    generated, panels = scene.history[chunk.start], _panels(chunk, scene.grid)
    (truth,) = scene.clip.pixels((len(generated), len(generated[0])), chunk.start, chunk.start + 1)
    _show(row[0], truth, f"true frame {chunk.start}")
    _show(row[1], generated, f"generated: {float(chunk.weights[0].sum()):.0%} on memory")
    _draw_map(row[2], scene.clip, chunk, panels)
    hottest = max(float(panel.heat.max()) for panel in panels)
    for axes, panel in zip(row[3:], panels[:_PANELS]):
        share = f"{float(panel.heat.sum()):.0%}"
        if panel.frame is None:
            _show(axes, panel.heat, f"tokens of slot {panel.slot}: {share}", cmap="gray", vmin=0, vmax=hottest)
            continue
        source = scene.history[panel.frame]
        light = torch.nn.functional.interpolate(panel.heat[None, None] / hottest, source.shape[:2])[0, 0, ..., None]
        _show(axes, source / 255 * (_DIMMEST + (1 - _DIMMEST) * light), f"frame {panel.frame}: {share}")
    if prediction is not None:
        cosines = f"cos {prediction.cosine:.2f} (mean {prediction.cosine_of_mean:.2f})"
        _show(row[-2], prediction.predicted, f"head: {cosines}")
        _show(row[-1], prediction.taught, f"teacher, frame {prediction.frame}")


def draw(path: Path, scene: Scene, rows: Sequence[tuple[Attended, Prediction | None]]) -> None:
    columns = 3 + _PANELS + 2 * (rows[0][1] is not None)
    figure = Figure(figsize=(_INCHES * columns, 0.9 * _INCHES * len(rows) + 0.6), layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, (chunk, prediction) in zip(grid, rows):
        _draw_row(row, scene, chunk, prediction)
    title = (
        f"{scene.name} on {scene.clip.name}: brighter tokens got more attention.\nHiding the most attended quarter "
        f"changes the output {scene.check:.3g} times as much as hiding the least attended."
    )
    figure.suptitle(title, fontsize=_FONT + 1, parse_math=False)
    with atomic(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=_DPI)
