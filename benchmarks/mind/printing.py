"""What a command prints of its results."""

from ..report import formats, tables
from ..report.results import Results
from ..support.progress import is_speaker, say


def show(results: Results) -> None:
    if is_speaker():
        formats.show(list(tables.build(results)))
        if results.folder:
            print(f"\nOpen {results.folder / 'report.html'}")
    for row in results.stale or ():
        say(f"warning: '{row.name}' has left the tables: {row.error}")


def show_failures(results: Results) -> None:
    for row in results.failures:
        say(f"error: no score for '{row.name}': {row.error}")
