"""`--out`: one run at a time, and one set of settings for its life."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from memops import MemopsError
from memops.config import defaults, differences
from memops.files.storage import DRAFTS, remove_abandoned, write_json, write_text, writing_to
from memops.registry import registry

from ..datasets.base import TRAIN
from ..provenance.weights import CACHE_TAG
from . import stored_run

_NOT_COMPARED = ("version", "dataset")
"""Their effects are: the settings, and the clips' hashes."""
_CACHE_SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55\n"
"""Of the Cache Directory Tagging Specification."""
_FREE_FORM = ("data_hashes", "memory", "objective")
"""Sections in which a key that only one side has is a difference."""


@contextmanager
def holding(lock: Path, out: Path) -> Iterator[None]:
    """Keep other runs from `out`. The system releases the lock when its process dies, however it dies."""
    try:
        with writing_to(out):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise MemopsError(f"{out}: another run is using it. Wait for that run, or use another --out.") from None
    with held:
        yield


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold a folder, and clear away what a killed run was writing in it."""
    if out.exists() and not out.is_dir():
        raise MemopsError(f"{out}: is a file. --out takes a folder.")
    with holding(out / ".lock", out):
        remove_abandoned(out.rglob(DRAFTS))
        yield


def _comparable(old: Any, new: Any, key: str = "") -> Any:
    """Drop from `old` the keys that `new` does not compare, and add those that a plugin has gained since."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or key in _FREE_FORM or old.get("name") != new.get("name"):
        return old
    if key in ("backbone", "codec"):
        old = old | {"config": defaults(registry().find(key, new["name"]).Config) | old["config"]}
    return {inner: _comparable(old.get(inner), new[inner], inner) for inner in new}


def _with_training_clips(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Let a folder that has trained nothing yet take on the training clips of its first memory."""
    if TRAIN not in new.get("data_hashes", {}):
        return old
    return old | {"data_hashes": {TRAIN: new["data_hashes"][TRAIN]} | old["data_hashes"]}


def check_unchanged(out: Path, identity: dict[str, Any]) -> None:
    old = stored_run.read_identity(out)
    if old is None:
        has_own_rows = identity["command"] == "run" and any(out.glob("rows/*/seed-*/provenance.json"))
        taken = [name for name in ("results.json", "report.html") if (out / name).exists()]
        if taken and not has_own_rows:
            raise MemopsError(f"{out}: has a {taken[0]} that would be overwritten. Move it, or use another --out.")
        return
    new = json.loads(json.dumps({key: value for key, value in identity.items() if key not in _NOT_COMPARED}))
    if old["command"] != new["command"]:
        changes = [f"command: {old['command']} → {new['command']}"]
    else:
        changes = differences(_comparable(_with_training_clips(old, new), new), new)
    if changes:
        raise MemopsError(f"{out}: was used with other settings ({'; '.join(changes)}). Use another --out.")


def claim(out: Path, identity: dict[str, Any]) -> None:
    check_unchanged(out, identity)
    old = stored_run.read_identity(out)
    if old is None or old != _with_training_clips(old, identity):
        write_json(out / stored_run.FILE, identity)


def open_cache(cache: Path) -> None:
    """Mark a folder as a cache, for backup programs and for our digests, and clear away what killed runs left."""
    if not (cache / CACHE_TAG).exists():
        write_text(cache / CACHE_TAG, _CACHE_SIGNATURE)
    remove_abandoned(cache.glob(f"*/{DRAFTS}"))
