"""What a run's folder says of its settings, completed to today's.

A folder that another version began goes on from these, and not from today's presets.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

import memops
from memops import MemopsError
from memops.errors import one_line
from memops.files import migrations
from memops.files.storage import read_json
from memops.model import ModelConfig
from memops.nn.flow import Sampler
from memops.registry import registry

from ..datasets.base import TRAIN
from ..report.results import MAX_BYTES
from ..support.damaged_files import read_or_discard
from .presets import Tree
from .spec import AUTOMATIC, KINDS, MODEL_KEYS, SECTIONS

FILE = "run.json"
_FIRST_VERSION = "0.1.0"
_SHARED_SECTIONS = ("train", "world", "data", "score")
_OF_ONE_ROW = {"operator": "memory", "objective": "objective", "teacher": "teacher"}
"""The section of each kind of component whose settings are stored with the rows, and not in `run.json`."""


def _completed(kind: str, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    is_loaded = name in registry().entries[kind]
    return migrations.completed(settings, registry().find(kind, name).Config) if is_loaded else settings


def _choices(identity: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return by section the components that all rows share, each as its name and config."""
    choices = {section: identity["model"][section] for section in ("backbone", "codec")}
    choices |= {section: identity[section] for section in ("teacher", "estimator", "depth_estimator")}
    return choices | ({"data": identity["dataset"]} if "dataset" in identity else {})


def _migrate(identity: dict[str, Any]) -> None:
    identity.setdefault("version", identity.pop("recipe", _FIRST_VERSION))
    if identity["version"] == _FIRST_VERSION:  # it knew only our mirror test, and ran it only when asked to
        tested = [test for test in identity["data_hashes"] if test != TRAIN]
        identity["data"] |= {"tests": identity["data"]["tests"] or tested, "own_mirror": True}
        identity["score"].pop("metrics", None)
    for section in _SHARED_SECTIONS:
        identity[section] = migrations.completed(identity[section], SECTIONS[section])
    identity["model"] = migrations.completed(identity["model"], ModelConfig)
    identity["model"]["sampler"] = migrations.completed(identity["model"]["sampler"], Sampler)
    for section, choice in _choices(identity).items():
        choice["config"] = _completed(KINDS[section], choice["name"], choice["config"])


def read_identity(out: Path) -> dict[str, Any] | None:
    """Return the settings that a folder keeps for life, or None if it has none yet."""
    if not (out / FILE).is_file():
        return None
    try:
        identity = read_json(out / FILE)
        if identity["command"] == "run":
            _migrate(identity)
    except (MemopsError, LookupError, TypeError, AttributeError) as error:
        cause = one_line(error).removeprefix(f"{out / FILE}: ")
        raise MemopsError(
            f"{out / FILE}: is damaged: {cause}. It records this folder's settings. Restore it from a copy, or "
            "delete it and run the command that began the folder, which keeps the finished rows."
        ) from None
    return identity


def _components_of_row(folder: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the kind, name and settings of each component that a row recorded."""
    if parts := read_or_discard(folder / "provenance.json", read_json):
        yield from ((part["kind"], part["name"], part["config"]) for part in parts.values() if "kind" in part)
        return
    for title, settings in (read_or_discard(folder / "spec.json", read_json) or {}).items():  # version 0.1.0's
        kind, _, name = title.partition(" ")
        yield kind, name, {key: value for key, value in settings.items() if key != "source"}


def _settings_of_rows(out: Path) -> Tree:
    """Find the settings that the folder's memories, objectives and teachers started from.

    A row's name, such as `gim [stride=4]`, lists those that its user changed.
    """
    tree: Tree = {}
    for folder in sorted(out.glob("rows/*/seed-*")):
        result = read_or_discard(folder / "row.json", lambda path: read_json(path, MAX_BYTES))
        if result is None and folder.parent.name not in memops.list_operators():
            continue
        notes = result["name"].partition(" [")[2].split(", ") if result else []
        changed = {note.partition("=")[0] for note in notes}
        for kind, name, settings in _components_of_row(folder):
            if kind in _OF_ONE_ROW:
                unchanged = {
                    key: value for key, value in _completed(kind, name, settings).items() if key not in changed
                }
                tree.setdefault(f"{_OF_ONE_ROW[kind]} {name}", {}).update(unchanged)
    return tree


@attrs.frozen
class EarlierRun:
    """A folder that another `version` began. Its `settings` go over the preset's."""

    version: str
    preset: str
    settings: Tree

    @classmethod
    def find(cls, folders: Sequence[Path]) -> "EarlierRun | None":
        """Read the first of the folders that is in use, if another version began it."""
        for out in folders:
            if identity := read_identity(out):
                is_earlier = identity["command"] == "run" and identity["version"] != memops.__version__
                return cls._read(out, identity) if is_earlier else None
        return None

    @classmethod
    def _read(cls, out: Path, identity: dict[str, Any]) -> "EarlierRun":
        model = identity["model"]
        tree = _settings_of_rows(out)
        tree |= {section: identity[section] for section in (*_SHARED_SECTIONS, "memory", "objective")}
        tree |= {"model": {key: model[key] for key in MODEL_KEYS}, "sampler": model["sampler"]}
        for section, choice in _choices(identity).items():
            if choice["name"] == AUTOMATIC:
                tree[section] = {"name": AUTOMATIC, **choice["config"]}
                continue
            tree[f"{section} {choice['name']}"] = choice["config"]
            if section != "data":  # the clips are named by --data, and checked by their hashes
                tree[section] = {"name": choice["name"]}
        return cls(identity["version"], identity["preset"], tree)
