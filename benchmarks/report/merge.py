"""Several runs as one set of results, if they followed one protocol."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memops import MemopsError
from memops.config import differences
from memops.storage import atomic

from . import schema, tables
from .schema import Results

_LABELS = ("data", "preset")


def _common(a: Any, b: Any) -> Any:
    """`a`, with only the keys that `b` has too: a run of `score` says nothing of training, for one."""
    if isinstance(a, dict) and isinstance(b, dict):
        return {key: _common(value, b[key]) for key, value in a.items() if key in b}
    return a


def _joined(a: Any, b: Any) -> Any:
    if isinstance(a, dict) and isinstance(b, dict):
        return {key: _joined(a[key], b[key]) if key in a and key in b else (b | a)[key] for key in a | b}
    return a


def _add_rows(merged: Results, results: Results, run: str) -> None:
    """A row that is there already is skipped. Another of the same name and seed is told apart by its run."""
    for row in results["rows"]:
        namesakes = [old for old in merged["rows"] if all(old[key] == row[key] for key in ("name", "perspective"))]
        twins = [old for old in namesakes if old["seed"] == row["seed"]]
        if any(old["clips"] == row["clips"] or (schema.is_control(old) and "memory" not in old) for old in twins):
            continue
        other = any(old.get(key) != row.get(key) for old in namesakes for key in ("memory", "objectives", "teacher"))
        merged["rows"].append(row | {"name": f"{row['name']} ({run})"} if twins or other else row)


def merge(files: Sequence[Path]) -> Results:
    merged: Results = {}
    for number, path in enumerate(files):
        results = schema.load(path)
        with schema.reading(path):
            list(tables.build(results))
            if not merged:
                merged = results
                continue
            old, new = ({k: v for k, v in r["protocol"].items() if k not in _LABELS} for r in (merged, results))
            if found := differences(_common(old, new), _common(new, old)):
                raise MemopsError(f"{path}: followed another protocol than the runs before it ({'; '.join(found)})")
            names = [file.resolve().parent.name for file in files]
            _add_rows(merged, results, names[number] if names.count(names[number]) == 1 else f"run {number + 1}")
            for key in ("protocol", "views", "ablations"):
                merged[key] = _joined(merged.get(key, {}), results.get(key, {}))
            merged["failures"] = merged.get("failures", []) + results.get("failures", [])
            merged.setdefault("runs", []).append({key: results.get(key) for key in ("config", "versions", "hardware")})
    return merged


def copy_previews(files: Sequence[Path], out: Path) -> None:
    """Their names come from their content, so those of different runs cannot clash."""
    for folder in (path.parent for path in files):
        for path in folder.glob("previews/[!.]*.mp4"):
            if schema.inside(folder, f"previews/{path.name}") and not (out / "previews" / path.name).exists():
                with atomic(out / "previews" / path.name) as draft:
                    shutil.copyfile(path, draft)
