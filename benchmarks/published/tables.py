"""The tables of scores. Each ends in a sentence that says what its intervals cover."""

from collections.abc import Sequence

from . import markdown
from .sheet import SCORES, Sheet
from .store import Store
from .studies import BUDGETS, PAPERS_MEMORIES, POLICY_PREFIX, memory_row

Columns = dict[str, dict[str, str]]
"""By heading, the text of each row that has a figure there."""
WARP, WHOLE_CACHE = "warp", "policy:full"
_COSTS = {
    "Tokens": ("tokens", 1),
    "Parameters": ("parameters", 1),
    "State (kB)": ("state_bytes", 1e-3),
    "MFLOPs": ("chunk_flops", 1e-6),
    "Device (kB)": ("device_bytes", 1e-3),
    "Host (kB)": ("host_bytes", 1e-3),
}
"""Each heading's field of `Cost`, and its factor."""


def _by_task(sheet: Sheet) -> Columns:
    return {
        task: {name: markdown.number(value.mean, 1) for name, value in sheet.means(task=task).items()}
        for task in sheet.tasks
    }


def _ranking(sheet: Sheet, heading: str | None = None) -> Columns:
    """Give the study's own score, with its interval."""
    column = SCORES[sheet.study.score]
    cells = {name: markdown.with_interval(value, column.digits) for name, value in sheet.means().items()}
    return {heading or column.title: cells}


def _gaps(sheet: Sheet, reference: str) -> Columns:
    digits = SCORES[sheet.study.score].digits
    heading = f"− `{reference.removeprefix(POLICY_PREFIX)}`"
    return {heading: {name: markdown.gap(value, digits) for name, value in sheet.gaps(reference).items()}}


def _means(sheet: Sheet, *scores: str) -> Columns:
    columns = {}
    for score in scores:
        title, digits = SCORES[score].title, SCORES[score].digits
        columns[title] = {name: markdown.number(value.mean, digits) for name, value in sheet.means(score).items()}
    return columns


def _costs(sheet: Sheet, *headings: str) -> Columns:
    costs = {name: seeds[0].cost for name, seeds in sheet.rows.items()}
    columns = {}
    for heading in headings:
        field, factor = _COSTS[heading]
        values = {name: getattr(cost, field) for name, cost in costs.items() if cost}
        columns[heading] = {
            name: markdown.number(factor * value, 0) for name, value in values.items() if value is not None
        }
    return columns


def coverage(sheet: Sheet, names: Sequence[str]) -> str:
    """Say what the intervals of these rows cover."""
    clips = f"{sheet.clips_a_task} clips" + (" a task" if len(sheet.tasks) > 1 else "")
    seeds = sheet.training_seeds(names)
    if set(seeds.values()) <= {1}:
        return f"{clips}. Intervals cover the choice of clips, and not of the training seed."
    if len(set(seeds.values())) == 1:
        return f"{clips}. Intervals cover the choice of clips, and each memory's {max(seeds.values())} training seeds."
    return f"{clips}. Intervals cover the choice of clips, and of the training seed where a row has several."


def _table(sheet: Sheet, names: Sequence[str], columns: Columns, has_intervals: bool = True) -> str:
    """Lay out the named rows. Where they differ in their number of seeds, a column gives it."""
    names = [name for name in names if name in sheet.rows]
    if not names:
        return "This table's rows have not been run."
    seeds = sheet.training_seeds(names)
    if has_intervals and len(set(seeds.values())) > 1:
        columns = columns | {"Seeds": {name: str(count) for name, count in seeds.items()}}
    lines = [
        [markdown.name(sheet.rows[name][0]), *(cells.get(name, markdown.NOTHING) for cells in columns.values())]
        for name in names
    ]
    text = markdown.table(["", *columns], lines)
    return f"{text}\n\n{coverage(sheet, names)}" if has_intervals else text


def _with_controls(sheet: Sheet, kind: str) -> list[str]:
    return [*sheet.ranked(kind), *sheet.ranked("control")]


def headline(store: Store) -> str:
    sheet = Sheet.of(store, "suite")
    shown = {*PAPERS_MEMORIES, "survey"}
    names = [name for name in sheet.ranked("memory") if name in shown]
    return _table(sheet, [*names, WARP], _ranking(sheet) | _gaps(sheet, WARP))


def memories(store: Store, study: str) -> str:
    sheet = Sheet.of(store, study)
    others = [score for score in ("psnr", "correlation", "ssim") if score != sheet.study.score]
    return _table(sheet, _with_controls(sheet, "memory"), _ranking(sheet) | _gaps(sheet, WARP) | _means(sheet, *others))


def memories_by_task(store: Store) -> str:
    sheet = Sheet.of(store, "suite")
    return _table(sheet, _with_controls(sheet, "memory"), _by_task(sheet), has_intervals=False)


def memory_costs(store: Store) -> str:
    sheet = Sheet.of(store, "suite")
    columns = _costs(sheet, "Tokens", "Parameters", "State (kB)", "MFLOPs")
    return _table(sheet, sheet.ranked("memory"), columns, has_intervals=False)


def policies(store: Store) -> str:
    sheet = Sheet.of(store, "suite")
    columns: Columns = {}
    for budget, study in BUDGETS.items():
        columns |= _ranking(Sheet.of(store, study), f"Budget {budget}")
    columns |= _gaps(sheet, WHOLE_CACHE) | _costs(sheet, "Device (kB)", "Host (kB)")
    return _table(sheet, _with_controls(sheet, "policy"), columns)


def policies_by_task(store: Store) -> str:
    sheet = Sheet.of(store, "suite")
    return _table(sheet, [*sheet.ranked("policy"), WARP], _by_task(sheet), has_intervals=False)


def on_loops(store: Store, kind: str) -> str:
    sheet = Sheet.of(store, "loops")
    columns = _ranking(sheet) | _gaps(sheet, WARP) | _means(sheet, "likeness", "sharpness", "path_following")
    return _table(sheet, _with_controls(sheet, kind), columns)


def ablations(store: Store) -> str:
    sheet = Sheet.of(store, "ablations")
    columns = _ranking(sheet) | _gaps(sheet, "gim") | _means(sheet, "correlation", "reprojection")
    return _table(sheet, [*map(memory_row, sheet.study.memories), *sheet.ranked("control")], columns)
