"""Several runs as one set of results, if they followed one protocol."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError
from memops.config import differences
from memops.files.storage import atomic

from ..provenance.parts import changes
from . import axis, tables
from .results import Results, Row, preview_file, reading

_LABELS = ("data", "preset")
_SHARED_CODE = "sources"
_OTHER_CLIPS = "The rows were tested on different clips, so each value's own report has the videos."


def _common(a: Any, b: Any) -> Any:
    """`a`, with only the keys that `b` has too: a run of `score` says nothing of training, for one."""
    if isinstance(a, dict) and isinstance(b, dict):
        return {key: _common(value, b[key]) for key, value in a.items() if key in b}
    return a


def _joined(a: Any, b: Any) -> Any:
    """Every key of both. Where they differ, `a` wins."""
    if isinstance(a, dict) and isinstance(b, dict):
        return b | a | {key: _joined(a[key], b[key]) for key in a.keys() & b.keys()}
    return a


def _disagreements(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    a, b = ({key: value for key, value in protocol.items() if key not in _LABELS} for protocol in (a, b))
    found = differences(_common(a, b), _common(b, a))
    if "train" in a and "train" in b and ("sources" in a) != ("sources" in b):
        # Shared keys say too little here: version 0.1.0 lacks the later settings, and recorded no code.
        found.append(f"{_SHARED_CODE}.training: not recorded")
    return found


def _check(protocol: dict[str, Any], run: Results, vary: str | None, accept_changes: bool) -> None:
    allowed = [f"{path}{end}" for path in (axis.reaches(vary) if vary else ()) for end in ".:"]
    found = [line for line in _disagreements(protocol, run.protocol) if not line.startswith(tuple(allowed))]
    settings = [line for line in found if not line.startswith(f"{_SHARED_CODE}.")]
    if settings:
        raise MemopsError(
            f"{run.folder}: followed another protocol than the runs before it ({'; '.join(settings)}). "
            "To compare them along one setting, name it with --vary."
        )
    if found and not accept_changes:
        edited = ", ".join(line.removeprefix(f"{_SHARED_CODE}.").partition(":")[0] for line in found)
        raise MemopsError(
            f"{run.folder}: was made by other code than the runs before it (its {edited}). "
            "If that is harmless, add --accept-changes."
        )


def _is_same_method(old: Row, new: Row, old_run: Results, new_run: Results, accept_changes: bool) -> bool:
    """Whether two rows of one name may stand as seeds of each other."""
    if old.provenance is not None and new.provenance is not None:
        return not changes(old.provenance, new.provenance, ignore_source=accept_changes)
    # Version 0.1.0 recorded no provenance, and not which checkpoint a run began from.
    settings = [(row.memory, row.objectives, row.teacher) for row in (old, new)]
    teachers = [run.config.get("teacher") if row.teacher else None for row, run in ((old, old_run), (new, new_run))]
    trained = all(run.protocol.get("train", {}).get("steps") for run in (old_run, new_run))
    return old_run is new_run or (trained and settings[0] == settings[1] and teachers[0] == teachers[1])


def _labels(runs: Sequence[Results]) -> list[str]:
    names = [run.folder.resolve().name if run.folder else "" for run in runs]
    return [name if name and names.count(name) == 1 else f"run {number}" for number, name in enumerate(names, 1)]


@attrs.frozen
class _Entry:
    """A row as its `run` has it, and the `name` that it takes in the merged results."""

    row: Row
    run: Results
    name: str

    def renamed(self) -> Row:
        suffix, varied = self.name.removeprefix(self.row.name), self.row.varied
        if varied:
            varied = attrs.evolve(varied, series=varied.series + suffix)
        return attrs.evolve(self.row, name=self.name, varied=varied)


def _repeats(old: Row, new: Row) -> bool:
    """Tell whether a row of the same name and seed adds nothing: its scores are equal, or it is a plain control."""
    return old.clips == new.clips or (old.is_control and old.memory is None)


def _rows(runs: Sequence[Results], rows_by_run: list[list[Row]], accept_changes: bool) -> list[Row]:
    """Join the runs' rows, with the controls last.

    If `gim` with seed 0 is there, another `gim` is dropped where it repeats it, keeps the name where it is another
    seed of the same method, and otherwise becomes `gim (its run's label)`.
    """
    entries: list[_Entry] = []
    for run, label, rows in zip(runs, _labels(runs), rows_by_run):
        for row in rows:
            place = (row.name, row.perspective, row.task)
            same_name = [old for old in entries if (old.row.name, old.row.perspective, old.row.task) == place]
            same_seed = [old for old in same_name if old.row.seed == row.seed]
            if any(_repeats(old.row, row) for old in same_seed):
                continue
            taken = {old.name for old in same_seed}
            same_method = [old for old in same_name if _is_same_method(old.row, row, old.run, run, accept_changes)]
            if free := [old.name for old in same_method if old.name not in taken]:
                name = free[0]
            elif same_name:
                name = f"{row.name} ({label})"
            else:
                name = row.name
            entries.append(_Entry(row, run, name))
    return sorted((entry.renamed() for entry in entries), key=lambda row: row.is_control)


def _test_hashes(run: Results) -> dict[str, Any]:
    hashes = run.protocol.get("data_hashes", {})
    return {side: splits.get("mem_test") for side, splits in hashes.items()}


def merge(
    runs: Sequence[Results], vary: str | None = None, accept_changes: bool = False, checked: bool = True
) -> Results:
    """The runs may differ in the setting `vary`. Unless `checked` is off, any other difference is an error."""
    first, *later = runs
    for run in runs:
        with reading(run.folder):
            list(tables.build(run))
    if not later and vary in (None, first.vary):
        return first
    if len(axes := {run.vary for run in runs if run.vary} | {vary} - {None}) > 1:
        raise MemopsError(f"these runs vary different settings ({', '.join(sorted(map(str, axes)))})")

    merged = attrs.evolve(first, vary=axes.pop() if axes else None)
    for run in later:
        if checked:
            _check(merged.protocol, run, merged.vary, accept_changes)
        merged.protocol = _joined(merged.protocol, run.protocol)
        merged.views = _joined(merged.views, run.views)
        merged.ablations = _joined(merged.ablations, run.ablations)
        merged.columns = merged.described_columns() | run.described_columns()
        merged.failures = merged.failures + run.failures
        merged.stale = [*(merged.stale or ()), *(run.stale or ())] or None
        merged.notes = list(dict.fromkeys([*(merged.notes or ()), *(run.notes or ())])) or None
        origin = {"config": run.config, "versions": run.versions, "hardware": run.hardware}
        merged.runs = [*(merged.runs or ()), origin]
    rows_by_run = axis.placed(runs, merged.vary) if merged.vary else [run.rows for run in runs]
    merged.rows = _rows(runs, rows_by_run, accept_changes)
    if merged.vary:
        merged.ablations = {}
        hashes = [_test_hashes(run) for run in runs]
        if any(_common(hashes[0], other) != _common(other, hashes[0]) for other in hashes):
            merged.views, merged.notes = {}, [*(merged.notes or ()), _OTHER_CLIPS]
            merged.protocol = merged.protocol | {"data": ", ".join(dict.fromkeys(run.protocol["data"] for run in runs))}
    return merged


def copy_previews(runs: Sequence[Results], out: Path) -> None:
    """Their names come from their content, so those of different runs cannot clash."""
    for folder in (run.folder for run in runs if run.folder):
        for path in folder.glob("previews/[!.]*"):
            if preview_file(folder, f"previews/{path.name}") and not (out / "previews" / path.name).exists():
                with atomic(out / "previews" / path.name) as draft:
                    shutil.copyfile(path, draft)
