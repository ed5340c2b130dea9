"""The one place where settings are decided.

Later layers win: each class's defaults, the preset, the data set's defaults, a checkpoint's model, the user's changes.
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
from .presets import FOOTAGE, PRESETS, Tree, changed, overlaid, preset_tree
from .request import as_tree, name_and_settings
from .spec import AUTOMATIC, KINDS, MODEL_KEYS, SECTIONS, DataConfig, Spec

RECIPE = "0.2.0"
FIRST_RECIPE = "0.1.0"
DEFAULT_DATA = "room"
FOLDER = "folder"
_METRIC_ALIASES = {"rpe_trans": "rpe", "rpe_rot": "rpe"}
_ONE_MEMORY = "memory "
"""How a section begins in which a data set has defaults for one memory, as in "memory gim.keep"."""
_EVERY_PRESET = "*"
RECALL = "recall"
"""What a data set's defaults may be for, beside a preset."""
_BUILT_WITH_THE_MODEL = ("backbone", "codec", "objective")


def registered(kind: str, given: Any) -> str:
    """The name of a component that is given by name, as a class, or as an instance."""
    if isinstance(given, str):
        return given.lower()
    if isinstance(given, type):
        return registry().adopt(kind, given)
    if kind in _BUILT_WITH_THE_MODEL:
        raise MemopsError(f"each row builds its own {kind}, so give a name or a class, not {given!r:.60}")
    return registry().adopt(kind, type(given), given)


def choose(preset: Tree, section: str, given: Any, changes: Mapping[str, Any]) -> Choice:
    """A component with every setting written out: its defaults, then the preset's, then `changes`."""
    kind = KINDS[section]
    name = registered(kind, given)
    settings_class = registry().find(kind, name).Config
    if (instance := registry().entries[kind][name].instance) is not None:
        if changes:
            raise MemopsError(f"{section}.{min(changes)} cannot change an instance. Give its class instead.")
        return Choice(name, unstructure(instance.config))
    settings = preset["components"].get(f"{section} {name}", {}) | dict(changes)
    return Choice(name, unstructure(structure(settings, settings_class, section)))


def preset_of(spec: Spec) -> Tree:
    preset = preset_tree(spec.preset, released=spec.recipe == FIRST_RECIPE)
    return changed(preset, {"components": spec.memory_defaults})


def open_dataset(data: Any, changes: Tree, perspective: str | None) -> tuple[Choice, Dataset]:
    """A folder wins over a data set of the same name."""
    own = {key: value for key, value in changes.get("data", {}).items() if key not in attrs.fields_dict(DataConfig)}
    data = own.pop("name", None) if data is None else data
    known = registry().entries["dataset"]
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        if path.is_dir():
            structure(own, DataConfig, "data")  # a folder has no settings of its own
            return Choice(FOLDER), Folder(path, perspective)
        if str(data).lower() not in known:
            raise MemopsError(f"{data}: no such folder or data set. {suggest(str(data), known)}")
        data = str(data)
    choice = choose({"components": {}}, "data", DEFAULT_DATA if data is None else data, own)
    return choice, create("dataset", choice.name, choice.config)


def _check_keys(changes: Tree) -> None:
    known = [f"{section}.{key}" for section, cls in SECTIONS.items() for key in attrs.fields_dict(cls)]
    known += [f"model.{key}" for key in MODEL_KEYS] + [f"{section}.name" for section in KINDS]
    faults = Faults()
    for section, values in changes.items():
        for name in values:
            key = f"{section}.{name}".rstrip(".")
            if key == "memory.name":
                faults.append("memory.name is not a setting. Use --memory.")
            elif section == "metric":
                faults.append(f"{key} is not a setting. Use --metrics NAME:KEY=VALUE.")
            elif key not in known and not (name and section in KINDS):
                meant = [other for other in reversed(known) if other.endswith(f".{key}")]  # train.steps, not sampler's
                meant += [f"{other}.{name}" for other in KINDS if suggest(section, KINDS).endswith(f"'{other}'?")]
                faults.append(f"unknown setting '{key}'. {suggest(meant[0] if meant else key, known + meant)}")
    faults.check()


def _dataset_layer(dataset: Dataset, preset: str, recipe: str) -> Tree:
    if recipe == FIRST_RECIPE:
        return (
            {"train": dict(FOOTAGE)} if isinstance(dataset, Folder) and PRESETS[preset] is not PRESETS["paper"] else {}
        )
    known = [_EVERY_PRESET, *PRESETS, RECALL]
    for name in dataset.defaults:
        if name not in known:
            raise MemopsError(f"the data set has defaults for '{name}', which is no preset. {suggest(name, known)}")
    pairs = [*dataset.defaults.get(_EVERY_PRESET, {}).items(), *dataset.defaults.get(preset, {}).items()]
    layer = as_tree((_with_registered_name(key), value) for key, value in pairs)
    _check_keys({section: values for section, values in layer.items() if not section.startswith(_ONE_MEMORY)})
    return layer


def _with_registered_name(key: str) -> str:
    section, dot, setting = key.partition(".")
    return section.lower() + dot + setting if section.startswith(_ONE_MEMORY) else key


def warn_of_unused_defaults(spec: Spec) -> None:
    """It is no error, since a data set may have defaults for a plugin that is not installed."""
    known = list_operators()
    for section in spec.memory_defaults:
        name = section.removeprefix(_ONE_MEMORY)
        if name not in known:
            log.warning(f"the data set's defaults for the unknown memory '{name}' are unused. {suggest(name, known)}")


def _with_checkpoint(tree: Tree, trained: ModelConfig) -> Tree:
    """Its model replaces the preset's, and it is not trained unless that is asked for."""
    own = unstructure(trained)
    tree = tree | {"model": {key: own[key] for key in MODEL_KEYS}, "sampler": own["sampler"]}
    for section in ("backbone", "codec"):
        tree[section] = {"name": own[section]["name"], **own[section]["config"]}
    return tree | {"train": tree.get("train", {}) | {"steps": 0}}


def _metrics(preset: Tree, asked: list[Any]) -> tuple[Choice, ...]:
    chosen: dict[str, Choice] = {}
    for given in asked:
        name, settings = name_and_settings(given) if isinstance(given, str) else (given, {})
        choice = choose(preset, "metric", _METRIC_ALIASES.get(name, name) if isinstance(name, str) else name, settings)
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


def _components(preset: Tree, merged: Tree, faults: Faults) -> dict[str, Choice]:
    choices: dict[str, Choice] = {}
    for section in ("backbone", "codec", "teacher", "estimator", "depth_estimator"):
        settings = dict(merged.get(section, {}))
        if section == "depth_estimator":
            settings = _depth_estimator(preset, choices.get("estimator"), settings)
        given = settings.pop("name")
        with faults.caught():
            is_automatic = section == "teacher" and given == AUTOMATIC
            choices[section] = Choice(given, settings) if is_automatic else choose(preset, section, given, settings)
    return choices


def resolve(
    preset: str,
    changes: Tree,
    *,
    data: tuple[Choice, Dataset] | None = None,
    perspective: str | None = None,
    trained: ModelConfig | None = None,
    recipe: str = RECIPE,
) -> Spec:
    """`data` is what `open_dataset` gave, and `trained` the config of a checkpoint."""
    for value, known in ((preset, PRESETS), (perspective or "1st", layout.PERSPECTIVES)):
        if value not in known:
            raise MemopsError(f"'{value}' is not an option. {suggest(str(value), known)}")
    _check_keys(changes)
    dataset_choice, dataset = data or open_dataset(None, changes, perspective)
    base = preset_tree(preset, released=recipe == FIRST_RECIPE)
    tree = overlaid(base, _dataset_layer(dataset, preset, recipe))
    merged = overlaid(tree if trained is None else _with_checkpoint(tree, trained), changes)

    faults = Faults()
    choices = _components(base, merged, faults)
    metrics: tuple[Choice, ...] = ()
    with faults.caught():
        default_metrics = attrs.fields(SECTIONS["score"]).metrics.default
        metrics = _metrics(base, merged.get("score", {}).get("metrics", default_metrics))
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
        recipe=recipe,
        perspective=perspective or (trained and trained.perspective) or dataset.perspectives[0],
        model=model,
        dataset=dataset_choice,
        metrics=metrics,
        teacher=choices["teacher"],
        estimator=choices["estimator"],
        depth_estimator=choices["depth_estimator"],
        memory=merged.get("memory", {}),
        objective=merged.get("objective", {}),
        memory_defaults={section: values for section, values in tree.items() if section.startswith(_ONE_MEMORY)},
        **sections,
    )
