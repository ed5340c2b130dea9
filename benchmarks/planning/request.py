"""What a user asks for, by flags or by keywords, before any of it is resolved."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError
from memops.errors import suggest
from memops.files.storage import read_json

from .presets import Tree

SHORTHANDS = {
    "steps": "train.steps",
    "teacher": "teacher.name",
    "backbone": "backbone.name",
    "estimator": "estimator.name",
    "base": "model.base",
    "horizon": "score.horizon",
    "metrics": "score.metrics",
    "official_frames": "score.official_frames",
    "log": "monitor.log",
    "device": "run.device",
}
"""The options that stand for one setting."""
ITEM = re.compile(r'(?:"[^"]*"|\[[^\]]*\]|[^,])+')
"""An item of a list reaches to the next comma that is not in quotes or brackets."""
_ASSIGNMENT = re.compile(r'(?:"[^"]*"|:(?!\s*[\w.-]+\s*=)|[^:])+')
"""KEY=VALUE reaches to the next colon that is not in quotes, and that another KEY= follows."""
_LISTS = ("score.metrics", "data.tests", "data.tasks", "monitor.log")


def setting_key(key: str) -> str:
    """An option that stands for a setting may name it, as in `backbone`."""
    return SHORTHANDS.get(key.strip().replace("-", "_"), key.strip())


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def _names(value: Any) -> tuple[Any, ...]:
    """Text is split at commas. Classes and instances stay as they are."""
    names: list[Any] = []
    for item in _several(value):
        names += filter(None, map(str.strip, ITEM.findall(item))) if isinstance(item, str) else [item]
    return tuple(names)


def _seeds(value: Any) -> tuple[int, ...]:
    if not (seeds := _names(value)) or not all(str(seed).removeprefix("-").isdecimal() for seed in seeds):
        raise MemopsError(f"seed must be whole numbers such as 0,1,2, not {value!r}")
    return tuple(dict.fromkeys(map(int, seeds)))


def _path(value: str | Path | None) -> Path | None:
    return None if value is None else Path(value).expanduser()


@attrs.frozen(kw_only=True, eq=False)
class Request:
    """A field for each flag of the command. Where a flag takes a name, its field also takes a class or an instance."""

    memory: tuple[Any, ...] = attrs.field(default=(), converter=_names)
    policy: tuple[Any, ...] = attrs.field(default=(), converter=_names)
    model: tuple[Any, ...] = attrs.field(default=(), converter=_several)
    ablation: tuple[str, ...] = attrs.field(default=(), converter=_names)
    data: Any = None
    perspective: str | None = None
    preset: str | None = None
    teacher: Any = None
    backbone: Any = None
    estimator: Any = None
    steps: int | None = None
    seed: tuple[int, ...] = attrs.field(default=0, converter=_seeds)
    swapped: bool = False
    checkpoint: str | Path | None = None
    subfolder: str | None = None
    revision: str | None = None
    base: str | Path | None = None
    metrics: Any = None
    horizon: int | None = None
    official_frames: bool | None = None
    vary: Any = None
    baseline: str | None = None
    log: Any = None
    device: Any = None
    jobs: int | None = None
    accept_changes: bool = False
    out: Path | None = attrs.field(default=None, converter=_path)
    cache: Path | None = attrs.field(default=None, converter=_path)
    plugin: tuple[Any, ...] = attrs.field(default=(), converter=_several)
    config: Path | None = attrs.field(default=None, converter=_path)
    set: Any = ()
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    """By "section.key", or as a dict a section."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Request":
        known = attrs.fields_dict(cls)
        if unknown := options.keys() - known.keys():
            raise MemopsError(f"unknown option '{min(unknown)}'. {suggest(min(unknown), known)}")
        return cls(**{name: value for name, value in options.items() if value is not None})

    @property
    def names_memories(self) -> bool:
        return bool(self.memory or self.ablation)

    def changes(self) -> Tree:
        """By section and key. An option of its own wins over `settings` and `set`, and those over `config`."""
        pairs = _flattened(read_json(self.config)) if self.config else []
        pairs += _flattened(self.set) if isinstance(self.set, Mapping) else map(assignment, _several(self.set))
        pairs += _flattened(self.settings)
        pairs += [(key, getattr(self, name)) for name, key in SHORTHANDS.items() if getattr(self, name) is not None]
        return as_tree(pairs)


def _flattened(settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    pairs = []
    for key, value in settings.items():
        is_section = isinstance(value, Mapping) and "." not in key
        pairs += [(f"{key}.{name}", inner) for name, inner in value.items()] if is_section else [(key, value)]
    return pairs


def as_tree(pairs: Iterable[tuple[str, Any]]) -> Tree:
    tree: Tree = {}
    for key, value in pairs:
        section, _, name = key.partition(".")
        if key in _LISTS and value is not None:
            value = [item.lower() if isinstance(item, str) and ":" not in item else item for item in _names(value)]
        elif isinstance(value, Path) or (key == "run.device" and value is not None):
            value = str(value)
        tree.setdefault(section, {})[name] = value
    return tree


def parse_value(text: str) -> Any:
    """JSON, or JSON values with commas between them, or else text."""
    text = text.lower() if text.lower() in ("true", "false") else text
    for candidate in (text, f"[{text}]") if text else ():
        with suppress(ValueError, RecursionError):
            return json.loads(candidate)
    return text


def assignment(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise MemopsError(f"'{text}' is not KEY=VALUE")
    return key, parse_value(value)


def name_and_settings(text: str) -> tuple[str, dict[str, Any]]:
    """NAME[:KEY=VALUE…]"""
    name, _, assignments = text.partition(":")
    return name.strip().lower(), dict(map(assignment, _ASSIGNMENT.findall(assignments)))
