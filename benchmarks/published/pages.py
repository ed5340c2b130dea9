"""Put the tables into the manual. A page marks a table's place with `<!-- table NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from memops import MemopsError
from memops.errors import suggest
from memops.files.storage import write_text

from . import figures, findings, running, tables
from .store import Store
from .studies import STUDIES

_PLACE = re.compile(r"(?P<opening><!-- table (?P<name>\S+) -->\n).*?(?P<closing><!-- end -->)", re.DOTALL)
_FIGURE = "docs/budgets.svg"


def _draw(store: Store) -> str:
    """Say where the rows come from, and which studies still lack some."""
    draw = store.draw
    text = f"The code is that of commit `{draw.short_hash}`, which gives `world.seed={draw.world_seed}`."
    text += f" The rows ran on an {draw.machine}."
    if unfinished := [f"`{name}`" for name, study in STUDIES.items() if running.missing(study, store)]:
        text += f" **Rows are still missing from {', '.join(unfinished)}.**"
    return text


TABLES: dict[str, Callable[[Store], str]] = {
    "draw": _draw,
    "headline": tables.headline,
    "memories": partial(tables.memories, study="suite"),
    "memories-by-task": tables.memories_by_task,
    "memory-costs": tables.memory_costs,
    "policies": tables.policies,
    "policies-by-task": tables.policies_by_task,
    "memories-on-loops": partial(tables.on_loops, kind="memory"),
    "policies-on-loops": partial(tables.on_loops, kind="policy"),
    "ablations": tables.ablations,
    "freedoom": partial(tables.memories, study="freedoom"),
    "learned-codec": partial(tables.memories, study="learned-codec"),
    "which-memory": partial(findings.choices, kind="memory"),
    "which-policy": partial(findings.choices, kind="policy"),
    "what-matters": findings.what_matters,
    "papers-claims": findings.papers_claims,
}


def of(clone: Path) -> list[Path]:
    return [clone / "README.md", *sorted((clone / "docs").glob("*.md"))]


def filled(page: Path, store: Store) -> str:
    """Return a page's text with each of its tables made from the store."""

    def table(place: re.Match[str]) -> str:
        name = place["name"]
        if name not in TABLES:
            raise MemopsError(f"{page}: there is no table '{name}'. {suggest(name, TABLES)}")
        return f"{place['opening']}{TABLES[name](store)}\n{place['closing']}"

    return _PLACE.sub(table, page.read_text(encoding="utf-8"))


def write(clone: Path, store: Store) -> None:
    """Rewrite the pages whose tables differ from the store's, and draw the figure."""
    for page in of(clone):
        text = filled(page, store)
        if text != page.read_text(encoding="utf-8"):
            write_text(page, text)
    write_text(clone / _FIGURE, figures.budgets(store).files()["svg"].decode())
