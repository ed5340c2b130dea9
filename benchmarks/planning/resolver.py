"""The one place where settings are decided.

Later layers win: each class's defaults, the preset, the data set's defaults, what an earlier version stored in the
run's folder, a checkpoint's model, and the user's changes.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError, list_operators
from memops.config import Choice, structure, unstructure
from memops.errors import suggest
from memops.model import ModelConfig
from memops.registry import configure, create, registry

from ..datasets import layout
from ..datasets.base import Dataset
from ..datasets.folder import Folder
from ..support.faults import Faults
from ..support.messages import log
from . import stored_run
from .presets import PRESETS, RECALL, Tree, overlaid
from .request import as_tree, name_and_settings
from .spec import AUTOMATIC, KINDS, MODEL_KEYS, SECTIONS, DataConfig, Spec

DEFAULT_DATA = "room"
FOLDER = "folder"
ONLY_BY_FLAG = {"metric": "--metrics NAME:KEY=VALUE", "video_model": "--model NAME:KEY=VALUE"}
"""The sections that `--set` does not take, and how to change them."""
_METRIC_ALIASES = {"rpe_trans": "rpe", "rpe_rot": "rpe"}
_ONE_MEMORY = "memory "
"""How a section for one memory begins, as in "memory gim.keep"."""
_EVERY_PRESET = "*"
_BUILT_WITH_THE_MODEL = ("backbone", "codec", "objective", "policy")


def registered(kind: str, given: Any) -> str:
    """The name of a component that is given by name, as a class, or as an instance."""
    if isinstance(given, str):
        return given.lower()
    if isinstance(given, type):
        return registry().adopt(kind, given)
    if kind in _BUILT_WITH_THE_MODEL:
        raise MemopsError(f"each row builds its own {kind}, so give a name or a class, not {given!r:.60}")
    return registry().adopt(kind, type(given), given)


def choose(components: Tree, section: str, given: Any, changes: Mapping[str, Any]) -> Choice:
    """Write out a component's every setting: its defaults, then its section of `components`, then `changes`."""
    kind = KINDS[section]
    name = registered(kind, given)
    settings_class = registry().find(kind, name).Config
    if (instance := registry().entries[kind][name].instance) is not None:
        if changes:
            raise MemopsError(f"{section}.{min(changes)} cannot change an instance. Give its class instead.")
        return Choice(name, unstructure(instance.config))
    settings = components.get(f"{section} {name}", {}) | dict(changes)
    return Choice(name, unstructure(structure(settings, settings_class, section)))


def open_dataset(
    data: Any, changes: Tree, perspective: str | None, stored: Tree | None = None
) -> tuple[Choice, Dataset]:
    """Open a data set or a folder. `stored` is what the run's folder holds.

    If both have the name, the folder wins, unless it is a run's, as after `--data suite --out suite`.
    """
    own = {key: value for key, value in changes.get("data", {}).items() if key not in attrs.fields_dict(DataConfig)}
    named = own.pop("name", None)
    if data is not None and named not in (None, data):
        raise MemopsError(f"--data is {data}, and data.name is {named}. Give one of them.")
    data = named if data is None else data
    known = registry().entries["dataset"]
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        is_known = str(data).lower() in known
        if path.is_dir() and not (is_known and (path / stored_run.FILE).exists()):
            structure(own, DataConfig, "data")  # a folder has no settings of its own
            return Choice(FOLDER), Folder(path, perspective)
        if not is_known:
            raise MemopsError(f"{data}: no such folder or data set. {suggest(str(data), known)}")
        data = str(data)
    choice = choose(stored or {}, "data", DEFAULT_DATA if data is None else data, own)
    return choice, create("dataset", choice.name, choice.config)


def _check_keys(changes: Tree) -> None:
    known = [f"{section}.{key}" for section, cls in SECTIONS.items() for key in attrs.fields_dict(cls)]
    known += [f"model.{key}" for key in MODEL_KEYS] + [f"{section}.name" for section in KINDS]
    faults = Faults()
    for section, values in changes.items():
        for name in values:
            key = f"{section}.{name}".rstrip(".")
            if key in ("memory.name", "policy.name"):
                faults.append(f"{key} is not a setting. Use --{section}.")
            elif key == "policy.budget":
                faults.append("all policies share one budget, which is model.memory_frames")
            elif section in ONLY_BY_FLAG:
                faults.append(f"{key} is not a setting. Use {ONLY_BY_FLAG[section]}.")
            elif key not in known and not (name and section in KINDS):
                meant = [other for other in reversed(known) if other.endswith(f".{key}")]  # train.steps, not sampler's
                meant += [f"{other}.{name}" for other in KINDS if suggest(section, KINDS).endswith(f"'{other}'?")]
                faults.append(f"unknown setting '{key}'. {suggest(meant[0] if meant else key, known + meant)}")
    faults.check()


def dataset_defaults(dataset: Dataset, *purposes: str) -> Tree:
    """Return a data set's defaults for every preset, and over them those for each of `purposes`."""
    known = [_EVERY_PRESET, *PRESETS, RECALL]
    for name in dataset.defaults:
        if name not in known:
            raise MemopsError(f"the data set has defaults for '{name}', which is no preset. {suggest(name, known)}")
    pairs = [pair for name in (_EVERY_PRESET, *purposes) for pair in dataset.defaults.get(name, {}).items()]
    general, named = split_named_memories(as_tree(pairs))
    _check_keys(general)
    return general | {_ONE_MEMORY + name: settings for name, settings in named.items()}


def split_named_memories(tree: Tree) -> tuple[Tree, Tree]:
    """Set apart, by name, the sections that are for one memory: "gim.keep" and "memory gim.keep" are alike."""
    general: Tree = {}
    named: Tree = {}
    for section, settings in tree.items():
        name = section.lower().removeprefix(_ONE_MEMORY)
        is_memory = name in list_operators() and section not in ("model", *SECTIONS, *KINDS)
        if is_memory or section.startswith(_ONE_MEMORY):
            named = overlaid(named, {name: settings})
        else:
            general[section] = settings
    return general, named


def warn_of_unused_defaults(dataset: Dataset, *purposes: str) -> None:
    """It is no error, since a data set may have defaults for a plugin that is not installed."""
    known = list_operators()
    for name in split_named_memories(dataset_defaults(dataset, *purposes))[1]:
        if name not in known:
            log.warning(f"the data set's defaults for the unknown memory '{name}' are unused. {suggest(name, known)}")


def _with_checkpoint(tree: Tree, trained: ModelConfig) -> Tree:
    """Replace every setting of the model by the checkpoint's. It is not trained unless that is asked for."""
    own = unstructure(trained)
    tree = tree | {"model": {key: own[key] for key in MODEL_KEYS}, "sampler": own["sampler"]}
    for section in ("backbone", "codec"):
        tree[section] = {"name": own[section]["name"]}
    for section in ("backbone", "codec", "memory"):
        tree[f"{section} {own[section]['name']}"] = own[section]["config"]
    return overlaid(tree, {"train": {"steps": 0}})


def _metrics(components: Tree, asked: list[Any]) -> tuple[Choice, ...]:
    chosen: dict[str, Choice] = {}
    for given in asked:
        name, settings = name_and_settings(given) if isinstance(given, str) else (given, {})
        name = _METRIC_ALIASES.get(name, name) if isinstance(name, str) else name
        choice = choose(components, "metric", name, settings)
        if chosen.setdefault(choice.name, choice) != choice:
            raise MemopsError(f"the metric {choice.name} is asked for twice, with other settings. Keep one.")
    return tuple(chosen.values())


def _depth_estimator(preset: Tree, poses: Choice | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Unless one is named, it is the estimator of poses if that gives depth, and otherwise the preset's."""
    if "name" in settings:
        return settings
    if poses is None or not registry().find("estimator", poses.name).gives_depth:
        return {"name": preset["estimator"]["name"]} | settings
    is_instance = registry().entries["estimator"][poses.name].instance is not None
    return {"name": poses.name} | (settings if settings or is_instance else poses.config)


def _components(preset: Tree, components: Tree, merged: Tree, faults: Faults) -> dict[str, Choice]:
    choices: dict[str, Choice] = {}
    for section in ("backbone", "codec", "teacher", "estimator", "depth_estimator"):
        settings = dict(merged.get(section, {}))
        if section == "depth_estimator":
            settings = _depth_estimator(preset, choices.get("estimator"), settings)
        given = settings.pop("name")
        with faults.caught():
            is_automatic = section == "teacher" and given == AUTOMATIC
            choices[section] = Choice(given, settings) if is_automatic else choose(components, section, given, settings)
    return choices


def resolve(
    preset: str,
    changes: Tree,
    *,
    data: tuple[Choice, Dataset] | None = None,
    perspective: str | None = None,
    trained: ModelConfig | None = None,
    over_preset: Tree | None = None,
) -> Spec:
    """Decide every setting.

    `data` is what `open_dataset` gave, and `trained` the config of a checkpoint. `over_preset` goes over the preset
    and the data set's defaults.
    """
    for value, known in ((preset, PRESETS), (perspective or "1st", layout.PERSPECTIVES)):
        if value not in known:
            raise MemopsError(f"'{value}' is not an option. {suggest(str(value), known)}")
    changes, named_memories = split_named_memories(changes)
    _check_keys(changes)
    dataset_choice, dataset = data or open_dataset(None, changes, perspective)
    tree = overlaid(PRESETS[preset], dataset_defaults(dataset, preset), over_preset or {})
    tree = tree if trained is None else _with_checkpoint(tree, trained)
    components = {section: settings for section, settings in tree.items() if " " in section}
    merged = overlaid(tree, changes)

    faults = Faults()
    choices = _components(PRESETS[preset], components, merged, faults)
    metrics: tuple[Choice, ...] = ()
    with faults.caught():
        default_metrics = attrs.fields(SECTIONS["score"]).metrics.default
        metrics = _metrics(components, merged.get("score", {}).get("metrics", default_metrics))
    merged["score"] = merged.get("score", {}) | {"metrics": [metric.name for metric in metrics]}
    merged["data"] = {
        key: value for key, value in merged.get("data", {}).items() if key in attrs.fields_dict(DataConfig)
    }
    sections: dict[str, Any] = {}
    for section, cls in SECTIONS.items():
        with faults.caught():
            sections[section] = structure(merged.get(section, {}), cls, section)
    with faults.caught():
        unnamed = {section: {"name": ""} for section in ("backbone", "codec", "memory")}
        model = structure(merged["model"] | unnamed, ModelConfig, "model")
    faults.check()

    model = attrs.evolve(model, backbone=choices["backbone"], codec=choices["codec"], sampler=sections.pop("sampler"))
    if sections["score"].size is None:
        sections["score"] = attrs.evolve(sections["score"], size=model.size)
    codec_class, _ = configure("codec", model.codec.name, model.codec.config)
    if sections["train"].recolour and not codec_class.latents_are_images:
        if changes.get("train", {}).get("recolour"):
            raise MemopsError("train.recolour changes colours in latents, so it needs a codec whose latents are images")
        sections["train"] = attrs.evolve(sections["train"], recolour=False)
    return Spec(
        preset=preset,
        perspective=perspective or (trained and trained.perspective) or dataset.perspectives[0],
        model=model,
        dataset=dataset_choice,
        metrics=metrics,
        teacher=choices["teacher"],
        estimator=choices["estimator"],
        depth_estimator=choices["depth_estimator"],
        memory=merged.get("memory", {}),
        policy=merged.get("policy", {}),
        objective=merged.get("objective", {}),
        components=components,
        named_memories=named_memories,
        **sections,
    )
