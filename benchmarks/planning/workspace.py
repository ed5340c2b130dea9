"""`--out`: one run at a time, and one set of settings for its life."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from memops import MemopsError
from memops.config import differences
from memops.storage import read_json, write_json

from .resolver import FIRST_RECIPE, RECIPE

_NOT_COMPARED = ("recipe", "dataset")
"""Their effects are: the settings, and the clips' hashes."""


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


def recipe(out: Path | None) -> str:
    """A folder goes on under the presets of the version that began it."""
    if out is None or not (out / "run.json").is_file():
        return RECIPE
    identity = read_json(out / "run.json")
    return identity.get("recipe", FIRST_RECIPE) if identity.get("command") == "run" else RECIPE


def _completed(old: Any, new: Any, defaults: Any) -> Any:
    """`old` with the keys of `new`. A setting that did not exist yet behaved as its class's default does."""
    if not (isinstance(old, dict) and isinstance(new, dict) and isinstance(defaults, dict) and defaults):
        return old
    if old.get("name") != new.get("name"):
        return old
    return {key: _completed(old[key], new[key], defaults.get(key)) if key in old else defaults.get(key) for key in new}


def check_unchanged(out: Path, identity: dict[str, Any], defaults: dict[str, Any] | None = None) -> None:
    if not (out / "run.json").exists():
        if taken := [name for name in ("results.json", "report.html") if (out / name).exists()]:
            raise MemopsError(f"{out}: has a {taken[0]} that would be overwritten. Use another --out.")
        return
    old = read_json(out / "run.json")
    new, defaults = json.loads(json.dumps([identity, defaults]))
    if old.get("command") != new["command"]:
        changes = [f"command: {old.get('command')} → {new['command']}"]
    else:
        old, new = ({key: tree[key] for key in tree if key not in _NOT_COMPARED} for tree in (old, new))
        changes = differences(_completed(old, new, defaults), new)
    if changes:
        raise MemopsError(f"{out}: was used with other settings ({'; '.join(changes)}). Use another --out.")


def claim(out: Path, identity: dict[str, Any], defaults: dict[str, Any] | None = None) -> None:
    check_unchanged(out, identity, defaults)
    write_json(out / "run.json", identity)
