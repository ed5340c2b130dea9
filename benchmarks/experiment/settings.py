"""A preset and the user's changes, checked and resolved into typed settings."""

from typing import Any, Literal

import attrs

from memops import MemopsError
from memops.config import Choice, between, structure, unstructure
from memops.errors import suggest
from memops.flow import Sampler
from memops.model import ModelConfig
from memops.registry import registry

from ..datasets.base import WorldConfig
from ..evaluation.metrics.perceptual import MIND_DINO
from ..evaluation.metrics.pixels import Fit
from ..training.config import TrainConfig
from .faults import Faults
from .presets import Tree, preset_tree

Test = Literal["mem_test", "action_space_test", "mirror_test"]
Metric = Literal["mse", "psnr", "ssim", "lpips", "dino", "rpe", "rpe_trans", "rpe_rot", "reprojection"]


@attrs.frozen
class DataConfig:
    fov: float = between(90.0, 1, 179)
    tests: tuple[Test, ...] | None = None


@attrs.frozen
class ScoreConfig:
    size: tuple[int, int] | None = between((720, 1280), 11, 8192)
    fit: Fit = "cover"
    horizon: int | None = between(None, 1)
    official_frames: bool = False
    metrics: tuple[Metric, ...] = ("mse", "psnr", "ssim", "lpips", "dino", "rpe", "reprojection")
    pose_frames: int = between(97, 2, 2000)
    dino_model: str = MIND_DINO
    download: bool = True

    def frames(self, future: int) -> int:
        """How many of a clip's `future` frames are generated and scored."""
        return min(future, self.horizon or future)


@attrs.frozen
class RunConfig:
    threads: int | None = between(None, 1, 1024)
    compile: bool = False


SECTIONS: dict[str, type] = {
    "sampler": Sampler,
    "train": TrainConfig,
    "world": WorldConfig,
    "data": DataConfig,
    "score": ScoreConfig,
    "run": RunConfig,
}
KINDS = {
    "memory": "operator",
    "objective": "objective",
    "backbone": "backbone",
    "codec": "codec",
    "teacher": "teacher",
    "estimator": "estimator",
    "depth_estimator": "estimator",
}
_MODEL_KEYS = ("base", "size", "chunk", "memory_frames")


@attrs.frozen(kw_only=True)
class Settings:
    """`memory` and `objective` are changes for every row that has such a setting. `teacher` may be `auto`."""

    preset: str
    model: ModelConfig
    train: TrainConfig
    world: WorldConfig
    data: DataConfig
    score: ScoreConfig
    run: RunConfig
    teacher: Choice
    estimator: Choice
    depth_estimator: Choice
    memory: dict[str, Any]
    objective: dict[str, Any]

    def with_memory(self, memory: Choice, perspective: Any = None) -> ModelConfig:
        return attrs.evolve(self.model, memory=memory, perspective=perspective)


def choose(preset: str, section: str, name: Any, changes: dict[str, Any]) -> Choice:
    """A component with every setting written out: its defaults, then the preset's, then `changes`."""
    name = str(name).lower()
    settings = preset_tree(preset)["components"].get(f"{section} {name}", {}) | changes
    config: Any = structure(settings, registry().find(KINDS[section], name).Config, section)
    return Choice(name, unstructure(config))


def _check_keys(changes: Tree) -> None:
    known = [f"{section}.{key}" for section, kind in SECTIONS.items() for key in attrs.fields_dict(kind)]
    known += [f"model.{key}" for key in _MODEL_KEYS] + [f"{section}.name" for section in KINDS]
    faults = Faults()
    for section, values in changes.items():
        for name in values:
            key = f"{section}.{name}".rstrip(".")
            if key in known or (name and section in KINDS):
                continue
            meant = [other for other in reversed(known) if other.endswith(f".{key}")]  # train.steps, not sampler's
            meant += [f"{other}.{name}" for other in KINDS if suggest(section, KINDS).endswith(f"'{other}'?")]
            faults.append(f"unknown setting '{key}'. {suggest(meant[0] if meant else key, known + meant)}")
    faults.check()


def resolve(preset: str, changes: Tree, trained: ModelConfig | None = None) -> Settings:
    """The model of a `trained` checkpoint replaces the preset's."""
    _check_keys(changes)
    tree, faults = dict(preset_tree(preset)), Faults()
    if trained is not None:
        own = unstructure(trained)
        tree |= {"model": {key: own[key] for key in _MODEL_KEYS}, "sampler": own["sampler"]}
        tree |= {key: {"name": own[key]["name"], **own[key]["config"]} for key in ("backbone", "codec")}
        tree["train"] = tree.get("train", {}) | {"steps": 0}
    merged = {section: tree.get(section, {}) | changes.get(section, {}) for section in ("model", *SECTIONS, *KINDS)}
    merged["depth_estimator"] = merged["depth_estimator"] or merged["estimator"]

    parts: dict[str, Any] = {"memory": merged["memory"], "objective": merged["objective"]}
    for section, kind in SECTIONS.items():
        with faults.caught():
            parts[section] = structure(merged[section], kind, section)
    for section in ("backbone", "codec", "teacher", "estimator", "depth_estimator"):
        rest = dict(merged[section])
        name = rest.pop("name", merged["estimator"]["name"])
        with faults.caught():
            automatic = section == "teacher" and name == "auto"
            parts[section] = Choice(name, rest) if automatic else choose(preset, section, name, rest)
    with faults.caught():
        blank = {section: {"name": ""} for section in ("backbone", "codec", "memory")}
        model = structure(merged["model"] | blank, ModelConfig, "model")
    if "name" in merged["memory"]:
        faults.append("memory.name is not a setting. Use --memory.")
    faults.check()

    model = attrs.evolve(model, **{key: parts.pop(key) for key in ("backbone", "codec", "sampler")})
    if parts["score"].size is None:
        parts["score"] = attrs.evolve(parts["score"], size=model.size)
    if parts["train"].recolour and model.codec.name != "thumbnail":
        raise MemopsError("train.recolour changes colours in latents, so it needs the thumbnail codec")
    return Settings(preset=preset, model=model, **parts)


def essence(settings: Settings) -> dict[str, Any]:
    """The settings as JSON, without those that say only how and where to compute."""
    tree = unstructure(settings)
    del tree["run"], tree["model"]["memory"], tree["score"]["download"]
    for key in ("micro_batch", "parallel", "recompute", "save_every"):
        del tree["train"][key]
    for section in ("estimator", "depth_estimator"):
        tree[section]["config"] = {k: v for k, v in tree[section]["config"].items() if k not in ("command", "python")}
    return tree
