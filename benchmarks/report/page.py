"""The report: one HTML page that needs no other file and no network."""

import base64
import json
import mimetypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from memops.files.storage import read_json

from ..datasets.base import MEMORY_TEST
from ..datasets.clip import first_frames
from ..evaluation import generation
from . import notes, quoted
from .cells import Table
from .charts import path_map, scores
from .charts.drawing import Chart, Gallery, Styles, styles
from .comparison import Comparison
from .consistency import figures
from .formats import template
from .grouping import Section, depth_notes, sections
from .overview import MEAN, Overview
from .results import PERSPECTIVES, Results, Row, View, preview_file
from .stats import FEWEST_CLIPS
from .verdict import over_tasks, verdict

_TRUTH_COLOUR = "#111111"
_MEDIA_BYTES = 9 * 2**20
"""Past this much of videos and pictures, later clips are left out, though never a section's first."""
_INTRODUCTION = (
    "Each model watches the start of a clip, and then draws the rest from the camera's path alone. "
    "One that remembers stays close to the truth, and beats the controls, which are shortcuts with no model."
)
_MEANINGS = {
    "psnr": "PSNR is how near frames are to the true ones, in decibels: 3 dB more is half the squared error.",
    "task_psnr": "Task PSNR is how near they are on the pixels that a task is about, in decibels: 3 dB more is half "
    "the squared error.",
}

Part = dict[str, Any]
"""What the template needs for one part of the page."""


def _embedded(kind: str | None, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _introduction(section: Section) -> str:
    key = section.headline or ""
    return section.columns[key].note or f"{_INTRODUCTION} {_MEANINGS.get(key, '')}"


def _caveats(comparison: Comparison) -> list[str]:
    groups = comparison.groups
    has_intervals = bool(comparison.rivals) and comparison.scored.sum() >= FEWEST_CLIPS
    return [*notes.backbones(groups), *[notes.coverage(groups)] * int(has_intervals), *depth_notes(groups)]


def _about_controls(comparison: Comparison) -> dict[str, str]:
    return {name: rows[0].about for name, rows in comparison.groups.items() if rows[0].about}


@attrs.frozen
class _Page:
    """Gathers the page's parts. `folder` holds the previews that the results name, and `gallery` gets the charts."""

    results: Results
    folder: Path
    gallery: Gallery
    styles: Styles

    def _preview(self, name: str | None) -> str | None:
        path = preview_file(self.folder, name)
        return _embedded(mimetypes.guess_type(path)[0], path.read_bytes()) if path else None

    def _charts(self, section: Section, charts: Mapping[str, Chart | None]) -> list[Part]:
        """Render the charts that exist, by title, into files that are named for the section."""
        has_sides = len({row.perspective for row in self.results.rows}) > 1
        place = f"{section.perspective if has_sides else ''} {section.task or ''}"
        shown = []
        for title, chart in charts.items():
            if chart is not None:
                files = self.gallery.add(f"{place} {title}", chart)
                source = _embedded("image/svg+xml", self.gallery.files[files["svg"]])
                shown.append({"title": title, "source": source, "files": files})
        return shown

    def _views(self, section: Section) -> dict[str, View]:
        views = self.results.views.get(section.perspective, {})
        return {name: view for name, view in views.items() if view.task == section.task}

    def _anchor(self, section: Section) -> str:
        places = [(other.perspective, other.task) for other in sections(self.results)]
        return f"section-{places.index((section.perspective, section.task))}"

    def _task(self, section: Section) -> Part:
        view = next((view for view in self._views(section).values() if view.path is not None), None)
        return {
            "name": section.task,
            "anchor": self._anchor(section),
            "question": view and view.question,
            "picture": view and self._preview(view.picture),
        }

    def _target(self, row: Row, view: View, chunks: int) -> int | None:
        """Find the frame that a row's glimpse shows: the first of its middle chunk."""
        length, stride = self.results.config.get("model", {}).get("chunk"), row.stride or 1
        spans = generation.chunks(view.mark, len(view.path or ()) - view.mark, stride, length) if length else []
        if len(spans) != chunks:  # the row comes from a run with other chunks
            return None
        return max(int(first_frames(spans[chunks // 2][0] + 1, stride)[-1]), view.mark)

    def _clip(self, section: Section, name: str, view: View) -> Part:
        assert view.path is not None
        key, walls_file = section.headline, preview_file(self.folder, view.walls)
        walls = read_json(walls_file)["points"] if walls_file else ()
        videos: list[Part] = [{"name": "truth", "source": self._preview(view.preview), "colour": _TRUTH_COLOUR}]
        insides = []
        for title, (row, *others) in section.groups().items():
            colour = self.styles[title]["color"]
            for clip in (clip for clip in row.clips if clip.name == name):
                score = clip.metrics.get(key or "")
                videos.append(
                    {
                        "name": title,
                        "source": self._preview(clip.preview),
                        "colour": colour,
                        "score": None if key is None or score is None else f"{score:.{section.columns[key].digits}f}",
                        "seed": f"seed {row.seed}" if others or row.seed else None,
                        "still": clip.still,
                    }
                )
            chunks = (row.kept or {}).get(name)
            if chunks and (latents := chunks[len(chunks) // 2]):
                frames = first_frames(max(latents) + 1, row.stride or 1)[latents].tolist()
                target = self._target(row, view, len(chunks))
                drawn = path_map("", view.path, view.mark, frames, colour, target=target, walls=walls)
                glimpse = self._preview((row.glimpses or {}).get(name))
                insides.append({"name": title, "glimpse": glimpse, "map": _embedded("image/svg+xml", drawn.encode())})
        if not insides:
            drawn = path_map("", view.path, view.mark, walls=walls)
            insides.append({"map": _embedded("image/svg+xml", drawn.encode())})
        videos = [video for video in videos if video["source"]]
        return {"name": name, "view": view, "videos": videos, "insides": insides}

    def _clips(self, section: Section, most_bytes: float) -> list[Part]:
        clips: list[Part] = []
        size = 0
        for name, view in self._views(section).items():
            if view.path is None:
                continue
            if clips and size + size / len(clips) > most_bytes:
                break
            clips.append(self._clip(section, name, view))
            size += len(json.dumps([clips[-1]["videos"], clips[-1]["insides"]]))
        return clips

    def _ranking(self, section: Section) -> Part:
        if (key := section.headline) is None:
            return {}
        column, vary = section.columns[key], self.results.vary
        comparison = Comparison.of(section.groups(), MEMORY_TEST, key, column)
        if not comparison.scores:
            return {}
        curve = {f"{column.title} against {vary}": scores.along_axis(comparison, self.styles, vary)} if vary else {}
        return {
            "verdict": verdict(comparison),
            "column": column,
            "introduction": _introduction(section),
            "caveats": _caveats(comparison),
            "controls": _about_controls(comparison),
            "rankings": self._charts(section, curve | {column.title: scores.ranking(comparison, self.styles)}),
        }

    def section(self, section: Section, most_bytes: float) -> Part:
        groups, views = section.groups(), self._views(section)
        charts = {
            "Quality against time": scores.over_time(groups, self.styles, views),
            "Quality against absence": scores.since_seen(groups, self.styles, views),
        }
        if revisits := figures.part(groups, self.styles, self._preview):
            revisits["charts"] = self._charts(section, revisits["charts"])
        return self._ranking(section) | {
            "title": section.title,
            "task": self._task(section),
            "revisits": revisits,
            "clips": self._clips(section, most_bytes),
            "charts": self._charts(section, charts),
        }

    def costs(self, own: list[Section]) -> list[Part]:
        """Chart what the sections of one perspective share: their rows' cost and training."""
        first, charts = own[0], {}
        if (key := first.headline) is not None:
            overview = Overview.of(own, key)
            scored = overview.mean if overview else Comparison.of(first.groups(), MEMORY_TEST, key, first.columns[key])
            charts[f"{scored.column.title} against cost"] = scores.against_cost(scored, self.styles)
        return self._charts(attrs.evolve(first, task=None), charts | scores.training(first.groups(), self.styles))

    def overview(self, own: list[Section]) -> Part | None:
        if (overview := Overview.of(own, own[0].headline)) is None:
            return None
        column = overview.mean.column
        whole = attrs.evolve(own[0], task=None)
        (heat_map,) = self._charts(whole, {f"{column.title} by task": scores.heat_map(overview)})
        tasks = [self._task(section) for section in own]
        return {
            "title": overview.title,
            "verdicts": over_tasks(overview),
            "column": column,
            "introduction": _introduction(own[0]),
            "caveats": _caveats(overview.mean),
            "controls": _about_controls(overview.mean),
            "headings": [*overview.tasks, MEAN],
            "anchors": {task["name"]: task["anchor"] for task in tasks},
            "lines": overview.lines(),
            "tasks": tasks,
            "files": heat_map["files"],
        }


def fragment(built: Sequence[Table]) -> str:
    """Write the tables alone, for a notebook."""
    grid = template("table.html").module.grid  # type: ignore[attr-defined]
    return "".join(str(grid(table)) for table in built)


def render(results: Results, built: Sequence[Table], folder: Path, gallery: Gallery) -> str:
    """Write the page, and add its charts to `gallery`. `folder` holds the previews that the results name."""
    page = _Page(results, folder, gallery, styles(results.rows))
    scored = [section for section in sections(results) if section.groups()]
    sides: dict[str, list[Section]] = {}
    for section in scored:
        sides.setdefault(section.perspective, []).append(section)
    provenance: Part = {"protocol": results.protocol, "versions": results.versions, "hardware": results.hardware}
    if results.runs:
        provenance["runs"] = results.runs
    has_truth = any(row.metrics.get("psnr") is not None for row in results.rows)
    return template("page.html").render(
        protocol=results.protocol,
        notes=results.notes or (),
        failures=results.failures,
        stale=results.stale or (),
        overviews=[found for own in sides.values() if (found := page.overview(own))],
        sections=[page.section(section, _MEDIA_BYTES / len(scored)) for section in scored],
        costs=[chart for own in sides.values() for chart in page.costs(own)],
        tables=built,
        quoted=[quoted.table(PERSPECTIVES[side]) for side in sides if has_truth],
        provenance=json.dumps(provenance, indent=1, ensure_ascii=False),
    )
