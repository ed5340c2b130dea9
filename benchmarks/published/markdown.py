"""How the manual writes a figure, a row's name and a table."""

from collections.abc import Sequence

from ..report.grouping import DEPTH_MARK
from ..report.stats import Interval
from .store import StoredRow
from .studies import POLICY_PREFIX

NOTHING = "–"


def number(value: float, digits: int, sign: str = "") -> str:
    rounded = round(value, digits) + 0.0  # adding zero drops the sign of -0.0
    return f"{rounded:{sign},.{digits}f}".replace("-", "−")


def with_interval(value: Interval, digits: int, sign: str = "") -> str:
    mean = number(value.mean, digits, sign)
    if value.low is None or value.high is None:
        return mean
    return f"{mean} [{number(value.low, digits)}, {number(value.high, digits)}]"


def gap(value: Interval, digits: int) -> str:
    """Write a paired difference, in bold if its interval excludes zero."""
    text = with_interval(value, digits, sign="+")
    return f"**{text}**" if value.excludes_zero else text


def name(row: StoredRow) -> str:
    text = f"`{row.name.removeprefix(POLICY_PREFIX)}`"
    return f"{text} {DEPTH_MARK}" if row.uses_depth else text


def table(headings: Sequence[str], lines: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Lay out a table whose first `text_columns` hold words, and the others figures."""
    rule = "|" + ":--|" * text_columns + "--:|" * (len(headings) - text_columns)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([head, rule, *body])
