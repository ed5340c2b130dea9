"""`--out`: one run at a time, and one set of settings for its life."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from memops import MemopsError
from memops.config import differences
from memops.storage import read_json, write_json

from .progress import say


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, however it dies."""
    if out.exists() and not out.is_dir():
        raise MemopsError(f"{out}: is a file. --out takes a folder.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise MemopsError(f"{out}: another run is using this folder. Wait for it, or use another --out.") from None
    with lock:
        for draft in out.glob("rows/**/.draft-*"):  # what a killed run was writing
            draft.unlink()
        yield


def _changes(path: Path, identity: dict[str, Any]) -> list[str]:
    old, new = read_json(path), json.loads(json.dumps(identity))
    if old.get("command") != new.get("command"):
        return [f"command: {old.get('command')} → {new.get('command')}"]
    return differences(old, new)


def check_unchanged(out: Path, identity: dict[str, Any]) -> None:
    if not (out / "run.json").exists():
        if taken := [name for name in ("results.json", "report.html") if (out / name).exists()]:
            raise MemopsError(f"{out}: has a {taken[0]} that would be overwritten. Use another --out.")
    elif changes := _changes(out / "run.json", identity):
        raise MemopsError(f"{out}: was used with other settings ({'; '.join(changes)}). Use another --out.")


def claim(out: Path, identity: dict[str, Any]) -> None:
    check_unchanged(out, identity)
    write_json(out / "run.json", identity)


def claim_row(folder: Path, identity: dict[str, Any]) -> None:
    """Work that an edited plugin left in a row's folder is set aside: never reused, and never deleted."""
    path = folder / "spec.json"
    if path.exists() and (changes := _changes(path, identity)):
        aside = next(p for n in count(1) if not (p := folder.with_name(f"old-{n}-{folder.name}")).exists())
        folder.rename(aside)
        say(f"{folder}: starting anew ({'; '.join(changes)}). The earlier work is in {aside.name}.")
    if not path.exists():
        write_json(path, identity)
