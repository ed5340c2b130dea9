"""The report: one HTML page that needs no other file and no network."""

import base64
import functools
import json
import mimetypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..datasets.base import MEMORY_TEST
from ..datasets.clip import first_frames
from . import charts, overview, quoted, tables
from .cells import Table
from .consistency import figures
from .grouping import Groups, Section, depth_notes, sections
from .results import PERSPECTIVES, Results, View, preview_file
from .verdict import verdict

_TRUTH_COLOUR = "#111111"
_MEDIA_BYTES = 9 * 2**20
"""Past this much of videos and pictures, later clips are left out, though never a section's first."""
_INTRODUCTION = (
    "Each model watches the start of a clip, and then draws the rest from the camera's path alone. "
    "One that remembers stays close to the truth."
)


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _embedded(kind: str | None, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _image(svg: str) -> str:
    return _embedded("image/svg+xml", svg.encode(errors="replace"))


def _preview(folder: Path, name: str | None) -> str | None:
    path = preview_file(folder, name)
    return _embedded(mimetypes.guess_type(path)[0], path.read_bytes()) if path else None


def _ranking(section: Section) -> dict[str, Any]:
    key, groups = section.headline, section.groups()
    if key is None:
        return {}
    column, styles = section.columns[key], charts.styles(groups)
    cells = tables.Comparison(groups, MEMORY_TEST, key, column).cells()
    means = {name: cell.value.mean for name, cell in cells.items() if cell.value}
    longest = max(map(abs, means.values())) or 1
    bars = [
        {
            "name": name,
            "text": cells[name].text,
            "share": max(mean, 0) / longest,
            "colour": styles[name]["color"],
            "control": groups[name][0].is_control,
            "about": groups[name][0].about,
        }
        for name, mean in means.items()
    ]
    curve = charts.along_axis(groups, cells, section.results.vary, column) if section.results.vary else None
    return {
        "verdict": verdict(section),
        "measure": column.title,
        "higher": column.higher,
        "introduction": column.note or _INTRODUCTION,
        "bars": bars,
        "curve": curve and _image(curve),
        "depth_note": " ".join(depth_notes(groups)),
    }


def _clip(folder: Path, name: str, view: View, groups: Groups) -> dict[str, Any]:
    assert view.path is not None
    videos: list[dict[str, Any]] = [
        {"name": "truth", "source": _preview(folder, view.preview), "colour": _TRUTH_COLOUR}
    ]
    maps, glimpses, styles = [], [], charts.styles(groups)
    for title, (row, *_) in groups.items():
        colour = styles[title]["color"]
        for clip in (clip for clip in row.clips if clip.name == name):
            shown: dict[str, Any] = {"name": title, "source": _preview(folder, clip.preview), "colour": colour}
            videos.append(shown | {"psnr": clip.metrics.get("psnr"), "still": clip.still})
        if picture := _preview(folder, (row.glimpses or {}).get(name)):
            glimpses.append({"name": title, "source": picture})
        chunks = (row.kept or {}).get(name)
        if chunks and (latents := chunks[len(chunks) // 2]):
            frames = first_frames(max(latents) + 1, row.stride or 1)[latents].tolist()
            maps.append(_image(charts.path_map(title, view.path, view.mark, frames, colour)))
    return {
        "name": name,
        "caption": view.caption,
        "videos": [video for video in videos if video["source"]],
        "glimpses": glimpses,
        "maps": maps or [_image(charts.path_map("", view.path, view.mark))],
    }


def _clips(folder: Path, views: dict[str, View], groups: Groups, most_bytes: float) -> list[dict[str, Any]]:
    clips: list[dict[str, Any]] = []
    size = 0
    for name, view in views.items():
        if view.path is None:
            continue
        if clips and size + size / len(clips) > most_bytes:
            break
        clips.append(_clip(folder, name, view, groups))
        size += len(json.dumps(clips[-1]))
    return clips


def _section(section: Section, folder: Path, most_bytes: float, with_training: bool) -> dict[str, Any]:
    groups = section.groups()
    views = section.results.views.get(section.perspective, {})
    views = {name: view for name, view in views.items() if view.task == section.task}
    drawings = {
        "Quality against time": charts.over_time(groups, views),
        "Quality against the time since a place was last seen": charts.since_seen(groups, views),
    }
    if with_training:
        drawings |= {"Quality against cost": charts.against_cost(groups)} | charts.training(groups)
    return _ranking(section) | {
        "title": section.title,
        "anchor": _anchor(section),
        "revisits": figures.part(groups, _image, functools.partial(_preview, folder)),
        "clips": _clips(folder, views, groups, most_bytes),
        "charts": {title: _image(svg) for title, svg in drawings.items() if svg},
    }


def _anchor(section: Section) -> str:
    places = [(other.perspective, other.task) for other in sections(section.results)]
    return f"section-{places.index((section.perspective, section.task))}"


def _overview(results: Results, perspective: str) -> dict[str, Any] | None:
    tasks = tables.task_sections(results, perspective)
    anchors = {str(section.task): _anchor(section) for section in tasks}
    if not tasks or not (lines := overview.lines(tasks, anchors)):
        return None
    return {
        "title": f"{results.protocol.get('data')}, {PERSPECTIVES[perspective]}",
        "tasks": list(anchors),
        "lines": lines,
        "note": " ".join(depth_notes(tasks[0].groups())),
    }


def fragment(built: Sequence[Table]) -> str:
    """The tables alone, for a notebook."""
    grid = _environment().get_template("table.html").module.grid  # type: ignore[attr-defined]
    return "".join(str(grid(table)).replace("<small>", " <small>") for table in built)


def render(results: Results, built: Sequence[Table], folder: Path) -> str:
    """`folder` holds the previews that the results name."""
    scored = [section for section in sections(results) if section.groups()]
    sides = list(dict.fromkeys(section.perspective for section in scored))
    last_of_side = {section.perspective: section.task for section in scored}  # all tasks share one training
    shown = [
        _section(section, folder, _MEDIA_BYTES / len(scored), last_of_side[section.perspective] == section.task)
        for section in scored
    ]
    provenance: dict[str, Any] = {
        "protocol": results.protocol,
        "versions": results.versions,
        "hardware": results.hardware,
    }
    if results.runs:
        provenance["runs"] = results.runs
    has_videos = "size" in results.protocol
    return (
        _environment()
        .get_template("page.html")
        .render(
            protocol=results.protocol,
            failures=results.failures,
            stale=results.stale or (),
            vary=results.vary,
            overviews=[found for side in sides if (found := _overview(results, side))],
            sections=shown,
            tables=built,
            quoted=[quoted.table(PERSPECTIVES[side]) for side in sides if has_videos],
            provenance=json.dumps(provenance, indent=1, ensure_ascii=False),
        )
    )
