"""Write results, their tables and their page into a folder, and print the tables."""

from pathlib import Path

from memops.storage import write_json, write_text

from . import formats, page, schema, tables


def publish(out: Path, results: schema.Results) -> None:
    write_json(out / "results.json", results, indent=None)
    built = list(tables.build(results))
    write_text(out / "tables.md", formats.markdown(built))
    write_text(out / "tables.tex", formats.latex(built))
    write_text(out / "tables.csv", formats.table_csv(built))
    write_text(out / "clips.csv", formats.clips_csv(results))
    write_text(out / "report.html", page.render(results, built, out))
    formats.show(built)
    print(f"\nOpen {out / 'report.html'}")
