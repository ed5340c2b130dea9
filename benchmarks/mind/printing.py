"""What a command prints of its results."""

from ..report import formats, tables
from ..report.results import Results
from ..support.messages import is_speaker, log


def show(results: Results) -> None:
    if is_speaker():
        formats.show(list(tables.build(results)))
        if results.folder:
            print(f"\nOpen {results.folder / 'report.html'}")
    for row in results.stale or ():
        log.warning(f"'{row.name}' has left the tables: {row.error}")


def show_failures(results: Results) -> None:
    for row in results.failures:
        log.error(f"no score for '{row.name}': {row.error}")
