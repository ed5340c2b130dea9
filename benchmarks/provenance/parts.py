"""Where a result came from. Caches, resuming, results and merging all go by `describe`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_origin

import attrs

from memops import sources
from memops.config import Choice, Sparse, differences, portable, unstructure
from memops.registry import registry

from .digests import Code, weights_digest
from .fingerprints import fingerprint


@attrs.frozen
class Part(Sparse):
    """One thing that a result rests on: its resolved settings, and digests of its source and its weights.

    `kind` is there for a registered component. `files` has the digest of each of the user's files behind it, so that
    it can be checked without being loaded.
    """

    name: str
    config: dict[str, Any] = attrs.field(factory=dict)
    source: str | None = None
    weights: str | None = None
    kind: str | None = None
    files: dict[str, str] | None = attrs.field(default=None, eq=False)

    @property
    def key(self) -> str:
        return fingerprint(self.name, self.config, self.source, self.weights)


Provenance = dict[str, Part]
"""By role: "memory", "backbone", "teacher" and so on."""


def _named_files(settings_class: type, settings: Mapping[str, Any]) -> list[str]:
    """The settings that name a file or folder, which is taken to hold weights."""
    fields = attrs.fields_dict(settings_class)
    free_text = [value for key, value in settings.items() if get_origin(fields[key].type) is not Literal]
    return [text for text in free_text if isinstance(text, str) and text and os.path.exists(os.path.expanduser(text))]  # noqa: PTH110, PTH111


def describe(kind: str, choice: Choice, weights: str | Path | None = None) -> Part:
    """A registered component. `weights` is a folder or hub id that it loads from, beside any that its settings name."""
    cls = registry().find(kind, choice.name)
    instance = registry().entries[kind][choice.name].instance
    # A data set's own values are its clips, which have digests of their own.
    code = Code(cls) if instance is None or kind == "dataset" else Code(cls, instance)
    settings = portable(cls.Config, choice.config)
    stores = [*([weights] if weights else []), *([] if kind == "dataset" else _named_files(cls.Config, settings))]
    digest = fingerprint([weights_digest(store) for store in stores]) if stores else None
    return Part(choice.name, _as_json(settings), code.digest, digest, kind, code.own_files or None)


def describe_code(name: str, *things: Any, config: Mapping[str, Any] | None = None) -> Part:
    """A stage of the harness, or anything else that is not registered, by the functions that carry it out."""
    return Part(name, _as_json(config or {}), Code(*things).digest)


def _as_json(settings: Any) -> Any:
    if isinstance(settings, Mapping):
        return {key: _as_json(value) for key, value in settings.items()}
    return [_as_json(value) for value in settings] if isinstance(settings, list | tuple) else unstructure(settings)


def as_it_is_now(part: Part) -> Part:
    """A recorded component with today's source. One that is not loaded is judged by the files that it had."""
    if part.kind is not None and part.name in registry().entries[part.kind]:
        now = describe(part.kind, Choice(part.name, part.config))
        return attrs.evolve(part, source=now.source, files=now.files)
    edited = any(sources.digest_on_disk(Path(path)) != digest for path, digest in (part.files or {}).items())
    return attrs.evolve(part, source=None) if edited else part


def changes(old: Provenance, new: Provenance, ignore_source: bool = False) -> list[str]:
    """How two provenances differ, in words. The changes of source come together, as the last line."""
    lines, edited = [], []
    for role in sorted(old.keys() | new.keys()):
        before, after = old.get(role), new.get(role)
        if before is None or after is None or before.name != after.name:
            lines.append(f"{role}: {before and before.name} → {after and after.name}")
            continue
        lines += differences(before.config, after.config, role)
        if before.weights != after.weights:
            lines.append(f"the weights of its {role} changed")
        if before.source != after.source and not ignore_source:
            edited.append(role)
    return lines + ([f"the code of its {', '.join(edited)} changed"] if edited else [])
