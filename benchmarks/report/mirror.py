"""The mirror tests, which share a key in results and must never share a table."""

from collections.abc import Iterator

from ..datasets.base import MIRROR_TEST
from .grouping import Groups

_TITLES = {
    "mind": "MIND's mirror test",
    "dataset": "The data set's mirror test",
    "ours": "Our mirror test (not MIND's)",
    "unknown": "Mirror test on unknown paths",
}
_NOTES = {
    "mind": "Each video starts from one image, and its first half is compared with its second, reversed.",
    "dataset": "Each video's first half is compared with its second, reversed.",
    "ours": "Our own test: after a clip's whole context, the start of its path and then the reverse. "
    "It cannot be compared with MIND's, which starts from one image.",
    "unknown": "These videos are not one for each image and path of MIND's mirror test, so they may be of any paths.",
}


def comparable(groups: Groups) -> Iterator[tuple[str, str, Groups]]:
    """A title, a note and the rows, for each set of rows that took one mirror test on the same clips."""
    parts: dict[tuple[str, frozenset[str]], Groups] = {}
    for name, rows in groups.items():
        for row in rows:
            clips = frozenset(clip.name for clip in row.scores(MIRROR_TEST).clips)
            parts.setdefault((row.mirror_kind, clips), {}).setdefault(name, []).append(row)
    kinds = [kind for kind, _ in parts]
    for (kind, _), part in parts.items():
        whose = f", of {', '.join(part)}" if kinds.count(kind) > 1 else ""
        yield _TITLES[kind] + whose, _NOTES[kind], part
