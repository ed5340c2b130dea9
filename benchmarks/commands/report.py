"""A report made from results that are already there."""

from collections.abc import Sequence
from pathlib import Path

from memops import MemopsError

from ..planning import workspace
from ..planning.request import setting_key
from ..report import merge, publish
from ..report.results import Results, check_baseline, reading


def report(
    paths: Sequence[Path], out: Path | None, vary: str | None, accept_changes: bool, baseline: str | None = None
) -> Results:
    """One run may be drawn again in its own folder. Several, or a new axis, need a folder of their own."""
    runs = [Results.load(path) for path in paths]
    key = vary and setting_key(vary.partition("=")[0])
    is_redrawing = len(runs) == 1 and key in (None, runs[0].vary)
    out = out or (runs[0].folder if is_redrawing else None)
    if out is None:
        raise MemopsError("merging runs, or setting them along an axis, needs --out")
    merged = merge.merge(runs, vary=key, accept_changes=accept_changes)
    if baseline is not None:
        check_baseline(baseline, [row.name for row in merged.rows])
        merged.baseline = baseline
    source = paths[0] / "results.json" if paths[0].is_dir() else paths[0]
    with workspace.locked(out):
        if not is_redrawing or source.resolve() != (out / "results.json").resolve():
            workspace.claim(out, {"command": "report"})
            merge.copy_previews(runs, out)
        with reading(", ".join(map(str, paths))):
            publish.publish(out, merged)
    return merged
