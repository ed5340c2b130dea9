"""The report: one HTML page that needs no other file and no network."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from . import charts, quoted, schema, tables
from .schema import Results, Row
from .tables import Table


def _embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _image(svg: str) -> str:
    return _embedded("image/svg+xml", svg.encode(errors="replace"))


def _video(folder: Path, name: str | None) -> str | None:
    path = schema.inside(folder, name)
    return _embedded("video/mp4", path.read_bytes()) if path else None


def _verdict(table: Table, column: str) -> str:
    memories = [line for line in table.lines if not line.control and line.cells[column].value]
    if not memories:
        return ""
    best, cell = memories[0], memories[0].cells[column]
    if len(memories) > 1:
        gap = memories[1].cells.get(tables.GAP)
        margin = f" by {-gap.value.mean:.2f} dB" if gap and gap.value else ""
        sure = "" if cell.best else " That is within the noise."
        return f"{best.name} is nearest the truth, ahead of {memories[1].name}{margin}.{sure}"
    frozen = [line.cells[column].text for line in table.lines if line.control and line.name == "frozen"]
    return f"{best.name} scores {cell.text} dB" + (f", where a frozen frame scores {frozen[0]}." if frozen else ".")


def _ranking(groups: dict[str, list[Row]]) -> dict[str, Any]:
    table = tables.scores("", groups)
    if (column := "PSNR ↑") not in table.columns:
        return {}
    styles = charts.styles(groups)
    values = {line.name: cell.value.mean for line in table.lines if (cell := line.cells.get(column)) and cell.value}
    bars = [
        {"name": name, "value": value, "share": value / (max(values.values()) or 1), "colour": styles[name]["color"]}
        | {"control": schema.is_control(groups[name][0]), "about": groups[name][0].get("about")}
        for name, value in values.items()
    ]
    return {"verdict": _verdict(table, column), "bars": bars}


def _clip(folder: Path, name: str, view: dict[str, Any], groups: dict[str, list[Row]]) -> dict[str, Any]:
    videos: list[Row] = [{"name": "truth", "source": _video(folder, view.get("preview")), "colour": "#111111"}]
    maps = []
    for (title, (row, *_)), colour in zip(groups.items(), (charts.styles(groups)[key]["color"] for key in groups)):
        entry: Row = next((clip for clip in row["clips"] if clip["name"] == name), {})
        shown = {"name": title, "source": _video(folder, entry.get("preview")), "colour": colour}
        videos.append(shown | {"psnr": entry.get("metrics", {}).get("psnr"), "still": entry.get("still")})
        if chunks := row.get("kept", {}).get(name):
            frames = [max((latent - 1) * row["stride"] + 1, 0) for latent in chunks[len(chunks) // 2]]
            maps.append(_image(charts.path_map(title, view["path"], view["mark"], frames, colour)))
    maps = maps or [_image(charts.path_map("", view["path"], view["mark"]))]
    return {"name": name, "caption": view.get("caption"), "videos": [v for v in videos if v["source"]], "maps": maps}


def _section(results: Results, folder: Path, perspective: str) -> dict[str, Any] | None:
    if not (groups := schema.by_name(results, perspective)):
        return None
    views = results.get("views", {}).get(perspective, {})
    drawings = {
        "Error against time": charts.over_time(groups, views),
        "Error against the time since a place was last seen": charts.since_seen(groups, views),
        "Quality against cost": charts.against_cost(groups),
        "Training": charts.training(groups),
    }
    return _ranking(groups) | {
        "side": schema.PERSPECTIVES[perspective],
        "clips": [_clip(folder, name, view, groups) for name, view in views.items() if "path" in view],
        "charts": {title: _image(svg) for title, svg in drawings.items() if svg},
    }


def render(results: Results, built: Sequence[Table], folder: Path) -> str:
    """`folder` holds the previews that the results name."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    sections = [found for side in schema.PERSPECTIVES if (found := _section(results, folder, side))]
    provenance = {key: results[key] for key in ("protocol", "versions", "hardware", "runs") if key in results}
    return template.render(
        protocol=results["protocol"],
        failures=results.get("failures", ()),
        sections=sections,
        tables=built,
        quoted=[quoted.table(section["side"]) for section in sections],
        provenance=json.dumps(provenance, indent=1, ensure_ascii=False),
    )
