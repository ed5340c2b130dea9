"""Write results, their tables and their page into a folder."""

from pathlib import Path

from memops.storage import write_text

from . import formats, page, tables
from .results import Results


def publish(out: Path, results: Results) -> None:
    """`results.json` goes first, so that a fault in drawing loses no score."""
    results.save(out / "results.json")
    results.folder = out
    built = list(tables.build(results))
    write_text(out / "tables.md", formats.markdown(built))
    write_text(out / "tables.tex", formats.latex(built))
    write_text(out / "tables.csv", formats.table_csv(built))
    write_text(out / "clips.csv", formats.clips_csv(results))
    write_text(out / "report.html", page.render(results, built, out))
