"""Where a result came from. Caches, resuming, results and merging all go by `describe`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import attrs

from memops import sources
from memops.config import Choice, Sparse, defaults, differences, portable, unstructure
from memops.files import hub, migrations
from memops.registry import registry

from .digests import Code
from .fingerprints import fingerprint
from .weights import holds_weights, weights_digest

WeightsDigest = Callable[..., str]


@attrs.frozen
class Part(Sparse):
    """One thing that a result rests on: its resolved settings, and digests of its source and its weights.

    kind: of a registered component.
    files: the digest of each of the user's files behind it, so that it can be checked without being loaded.
    stores: the files, folders and hub ids that it said it loads, so that they can be checked likewise.
    revisions: the commit of each hub id that it names, or None for one that is not downloaded.
    seed: the one that a stage was given.
    """

    name: str
    config: dict[str, Any] = attrs.field(factory=dict)
    source: str | None = None
    weights: str | None = None
    kind: str | None = None
    files: dict[str, str] | None = attrs.field(default=None, eq=False)
    stores: list[str] | None = attrs.field(default=None, eq=False)
    revisions: dict[str, str | None] | None = attrs.field(default=None, eq=False)
    seed: int | None = None

    @property
    def key(self) -> str:
        commits = filter(None, (self.revisions or {}).values())
        return fingerprint(self.name, self.config, self.source, self.weights, *commits)


Provenance = dict[str, Part]
"""By role: "memory", "backbone", "teacher" and so on."""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | Path) and str(value):
        yield str(value)


def _is_path(annotation: Any) -> bool:
    """Tell whether a type is `Path`, or one such as `Path | None` and `tuple[Path, ...]`."""
    return annotation is Path or any(map(_is_path, get_args(annotation)))


def _annotations(settings_class: type) -> dict[str, Any]:
    declared = {field.name: field.type for field in attrs.fields(settings_class)}
    has_postponed = any(isinstance(annotation, str) for annotation in declared.values())
    return declared | get_type_hints(settings_class) if has_postponed else declared


def _named_weights(settings_class: type, settings: Mapping[str, Any], digest: WeightsDigest) -> list[str]:
    """Hash what the settings name: all that a `Path` does, and the file or the weights that text does."""
    found, annotations = [], _annotations(settings_class)
    for key, value in settings.items():
        if _is_path(annotations[key]):
            found += [digest(text, every_file=True) for text in _texts(value)]
        elif get_origin(annotations[key]) is not Literal:
            paths = [os.path.expanduser(text) for text in _texts(value)]  # noqa: PTH111
            found += [digest(path) for path in paths if os.path.exists(path) and holds_weights(Path(path))]  # noqa: PTH110
    return found


def _named_components(settings_class: type, settings: Mapping[str, Any]) -> list[type]:
    """Find the classes behind the fields whose metadata says that they name another "component"."""
    kinds = {field.name: field.metadata.get("component") for field in attrs.fields(settings_class)}
    return [registry().find(kind, settings[key]) for key, kind in kinds.items() if kind]


def describe(
    kind: str,
    choice: Choice,
    *weights: str | Path | None,
    run_by: Sequence[Any] = (),
    digest: WeightsDigest = weights_digest,
) -> Part:
    """Describe a registered component.

    `weights` are files, folders or hub ids that it loads, beside any that its settings name. `run_by` is code of ours
    that counts as part of its source.
    """
    cls = registry().find(kind, choice.name)
    instance = registry().entries[kind][choice.name].instance
    settings = portable(cls.Config, choice.config)
    is_data = kind == "dataset"  # its values and files are its clips, which have digests of their own
    held = [] if instance is None or is_data else [instance]
    code = Code(cls, *held, *_named_components(cls.Config, settings), *run_by)
    stores = list(_texts(weights))
    digests = [digest(store) for store in stores]
    digests += [] if is_data else _named_weights(cls.Config, settings, digest)
    hub_ids = [text for text in _texts([weights, settings]) if hub.is_id(text)]
    return Part(
        name=choice.name,
        config=_as_json(settings),
        source=code.digest,
        weights=fingerprint(digests) if digests else None,
        kind=kind,
        files=code.own_files or None,
        stores=stores or None,
        revisions={hub_id: hub.revision_of(hub_id) for hub_id in hub_ids} or None,
    )


def describe_code(name: str, *things: Any, config: Mapping[str, Any] | None = None) -> Part:
    """Describe a stage of the harness, or anything else that is not registered, by what carries it out."""
    return Part(name, _as_json(config or {}), Code(*things).digest)


def _as_json(settings: Any) -> Any:
    if isinstance(settings, Mapping):
        return {key: _as_json(value) for key, value in settings.items()}
    return [_as_json(value) for value in settings] if isinstance(settings, list | tuple) else unstructure(settings)


def with_downloads(part: Part) -> Part:
    """Add the revisions of the models that have been downloaded since it was described."""
    revisions = {hub_id: known or hub.revision_of(hub_id) for hub_id, known in (part.revisions or {}).items()}
    return attrs.evolve(part, revisions=revisions or None)


def _is_loaded(part: Part) -> bool:
    return part.kind is not None and part.name in registry().entries[part.kind]


def completed(part: Part) -> Part:
    """Give a recorded component the settings that its class has gained since."""
    if part.kind is None or not _is_loaded(part):
        return part
    settings_class = registry().find(part.kind, part.name).Config
    settings = defaults(settings_class) | migrations.completed(part.config, settings_class)
    return attrs.evolve(part, config=_as_json(portable(settings_class, settings)))


def as_it_is_now(part: Part, accept_changes: bool = False, **options: Any) -> Part:
    """Describe a recorded component again. One that is not loaded is judged by the files that it had."""
    if part.kind is not None and _is_loaded(part):
        known = attrs.fields_dict(registry().find(part.kind, part.name).Config)
        settings = {key: value for key, value in part.config.items() if key in known}
        now = describe(part.kind, Choice(part.name, settings), *(part.stores or ()), **options)
        return attrs.evolve(now, weights=now.weights or part.weights)
    files = {path: sources.digest_on_disk(Path(path)) for path in part.files or ()} or None
    if accept_changes:
        return attrs.evolve(part, files=files)
    return part if files == part.files else attrs.evolve(part, source=None)


@attrs.define
class Changes:
    """How two provenances differ: each setting as `key: old → new`, and the roles whose weights or code changed."""

    settings: list[str] = attrs.field(factory=list)
    weights: list[str] = attrs.field(factory=list)
    code: list[str] = attrs.field(factory=list)

    def __bool__(self) -> bool:
        return bool(self.settings or self.weights or self.code)

    @property
    def only_in_code(self) -> bool:
        return bool(self.code) and not self.settings and not self.weights

    def __str__(self) -> str:
        clauses = self.settings + [f"the weights of its {role} changed" for role in self.weights]
        return "; ".join(clauses + ([f"the code of its {', '.join(self.code)} changed"] if self.code else []))


def _has_new_revision(before: Part, after: Part) -> bool:
    old, new = before.revisions or {}, after.revisions or {}
    return any(commit and new.get(hub_id) not in (None, commit) for hub_id, commit in old.items())


def changes(old: Provenance, new: Provenance, ignore_source: bool = False) -> Changes:
    """Compare two provenances, whatever their seeds."""
    found = Changes()
    for role in sorted(old.keys() | new.keys()):
        before, after = old.get(role), new.get(role)
        if before is None or after is None or before.name != after.name:
            found.settings.append(f"{role}: {before and before.name} → {after and after.name}")
            continue
        found.settings += differences(before.config, after.config, role)
        if before.weights != after.weights or _has_new_revision(before, after):
            found.weights.append(role)
        if before.source != after.source and not ignore_source:
            found.code.append(role)
    return found
