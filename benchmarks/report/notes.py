"""What a reader must know beside a table: what its intervals cover, what is unfair, and what is absent."""

from ..datasets.base import MEMORY_TEST
from ..evaluation.metrics.base import Column
from .comparison import Comparison
from .grouping import Groups
from .results import Results, Row
from .stats import FEWEST_CLIPS

PARTIAL = "* Over only some of the clips."


def listed(names: list[str]) -> str:
    """Join names as a sentence does: "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _with_several_seeds(groups: Groups) -> list[str]:
    """Name the rows that have several seeds, each with its count."""
    return [f"{name} ({len(rows)})" for name, rows in groups.items() if len(rows) > 1 and not rows[0].is_control]


def coverage(groups: Groups) -> str:
    """Say whether the intervals allow for the luck of training."""
    methods = [name for name, rows in groups.items() if not rows[0].is_control]
    several = _with_several_seeds(groups)
    if not several:
        return "Intervals cover the choice of clips, and not of the training seed: each row has one seed."
    others = ", and clips alone for the other rows" if len(several) < len(methods) else ""
    return f"Intervals cover clips and training seeds for {listed(several)}{others}."


def statistics(groups: Groups, clips: int, each: str = "", bold: bool = True) -> list[str]:
    """Explain the brackets, and any `bold` type. `each` says what has that many clips, such as " a task"."""
    if clips < FEWEST_CLIPS:
        several = _with_several_seeds(groups)
        seeds = [f"Scores are means over training seeds for {listed(several)}."] if several else []
        return [f"{clips} clips{each} are too few for intervals, so nothing is bold.", *seeds]
    notes = [f"{clips} clips{each}. Brackets are 95% intervals, and differences are paired by clip.", coverage(groups)]
    return notes + ["Bold beats every other row, and the controls, with paired intervals that exclude zero."] * bold


def _backbone(row: Row) -> str:
    if row.backbone:
        return row.backbone
    if row.kind in ("memory", "policy"):
        return "a backbone trained with each memory" if row.kind == "memory" else "one causal model"
    return f"the backbone of {row.varied.series if row.varied else row.name}"


def backbones(groups: Groups) -> list[str]:
    """Warn where the rows differ in more than what they remember."""
    users: dict[str, list[str]] = {}
    for name, (row, *_) in groups.items():
        if not row.is_control:
            users.setdefault(_backbone(row), []).append(name)
    if len(users) < 2:
        return []
    uses = "; ".join(f"{listed(names)} on {backbone}" for backbone, names in users.items())
    return [f"These rows are on different backbones, so a gap may come from the model and not its memory: {uses}."]


def led_by_controls(comparisons: dict[str, Comparison]) -> list[str]:
    """Name the columns that rank no row. `comparisons` are by what a sentence calls them."""
    columns: dict[str, list[str]] = {}
    for title, comparison in comparisons.items():
        if control := comparison.leading_control():
            columns.setdefault(control, []).append(title)
    leads = [f"{control} leads in {listed(titles)}" for control, titles in columns.items()]
    return [f"The control {', and '.join(leads)}, so no memory is ranked there."] if leads else []


def revisits(groups: Groups, test: str) -> list[str]:
    shares = [row.revisit for rows in groups.values() for row in rows if row.revisit is not None]
    if not shares or test != MEMORY_TEST:
        return []
    share = " to ".join(dict.fromkeys([f"{min(shares):.0%}", f"{max(shares):.0%}"]))
    return [f"{share} of the generated frames revisit a place that the context showed."]


def missing_scores(groups: Groups, test: str, columns: dict[str, Column]) -> list[str]:
    """Say why some scores are not there."""
    notes = []
    stills = {name: sum(clip.still for row in rows for clip in row.scores(test).clips) for name, rows in groups.items()}
    if flagged := [f"{name} ({count})" for name, count in stills.items() if count]:
        notes.append(f"Videos that never move, and so get no score that would pay for it: {', '.join(flagged)}.")
    for name, rows in groups.items():
        if short := [clip.shortfall for row in rows for clip in row.scores(test).clips if clip.shortfall]:
            notes.append(
                f"{name} ends early in {len(short)} clips, by at most {max(short)} frames, which are unscored."
            )
    firsts = [rows[0].scores(test) for rows in groups.values()]
    reasons = {key: reason for scores in firsts for key, reason in scores.missing.items()}
    for key, reason in reasons.items():
        if key in columns and all(scores.metrics.get(key) is None for scores in firsts):
            notes.append(f"No {columns[key].title}: {reason}")
    return notes


def absent_rows(results: Results) -> list[str]:
    notes = [f"{row.name} has no score: {row.error}" for row in results.failures]
    notes += [f"{row.name} has left the tables: {row.error}" for row in results.stale or ()]
    if results.baseline and all(row.name != results.baseline for row in results.rows):
        names = ", ".join(dict.fromkeys(row.name for row in results.rows))
        notes.append(f"There are no differences from {results.baseline}, which is not among the rows: {names}.")
    return notes
