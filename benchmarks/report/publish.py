"""Write results, their tables, their charts and their page into a folder."""

import re
from pathlib import Path

from memops.files.storage import atomic, write_text

from . import formats, page, tables
from .charts.drawing import Gallery
from .results import Results


def _linked_charts(report: Path) -> set[str]:
    """List the files that an earlier page links to. Any other file in `charts` is the user's."""
    text = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    return set(re.findall(r'<a href="(charts/[a-z0-9-]+\.(?:svg|pdf))">', text))


def publish(out: Path, results: Results) -> None:
    """`results.json` goes first, so that a fault in drawing loses no score."""
    results.save(out / "results.json")
    results.folder = out
    built = list(tables.build(results))
    write_text(out / "tables.md", formats.markdown(built))
    write_text(out / "tables.tex", formats.latex(built))
    write_text(out / "tables.csv", formats.table_csv(built))
    write_text(out / "clips.csv", formats.clips_csv(results))
    gallery = Gallery()
    text = page.render(results, built, out, gallery)
    for name in _linked_charts(out / "report.html") - gallery.files.keys():
        (out / name).unlink(missing_ok=True)
    for name, content in gallery.files.items():
        with atomic(out / name) as draft:
            draft.write_bytes(content)
    write_text(out / "report.html", text)
