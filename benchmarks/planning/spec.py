"""Every setting of a run, typed and frozen. Only `resolver.py` makes one."""

from typing import Any, Literal, cast

import attrs

from memops.config import Choice, between, local, portable, unstructure
from memops.model import ModelConfig, Perspective
from memops.nn.flow import Sampler
from memops.registry import registry

from ..datasets.base import WorldConfig
from ..evaluation.config import ScoreConfig, Scoring
from ..training.config import TrainConfig
from .presets import Tree

Test = Literal["mem_test", "action_space_test", "mirror_test"]
Tracker = Literal["tensorboard", "wandb"]


@attrs.frozen
class DataConfig:
    fov: float = between(90.0, 1, 179)
    """The horizontal field of view in degrees, for clips that do not state theirs."""
    tests: tuple[Test, ...] | None = None
    """The tests to run. By default, the data set's own choice."""
    hold_out: int = between(0, 0)
    """How many of the last training clips become validation clips."""
    true_depth: bool = True
    """Whether a memory that needs depth gets the data set's, where there is some, and not an estimate."""
    own_mirror: bool = False
    """Make the mirror test from the memory test's clips, even where the data has paths of its own for it."""


@attrs.frozen
class MonitorConfig:
    times: int = between(4, 1)
    """How many times training is validated, at even intervals up to its last step."""
    clips: int = between(4, 0)
    """How many validation clips are rolled out each time; 0 turns this off."""
    frames: int = between(24, 1)
    """The most frames generated for each."""
    log: tuple[Tracker, ...] = ()
    """Trackers that get the losses, scores and samples."""


@attrs.frozen
class RunConfig:
    threads: int | None = between(None, 1, 1024)
    """Threads a process. By default, torch's choice."""
    batch: int = between(1, 1, 4096)
    """How many clips are rolled out together."""
    compile: bool = False
    """Compile the backbone's blocks for rollouts."""
    device: str | None = local(None)
    """A torch device. By default, a GPU where there is one."""
    tflops: float = between(50.0, 1e-3)
    """The TFLOP/s that `check` assumes a GPU sustains, to estimate hours."""


SECTIONS: dict[str, type] = {
    "sampler": Sampler,
    "train": TrainConfig,
    "world": WorldConfig,
    "data": DataConfig,
    "score": ScoreConfig,
    "monitor": MonitorConfig,
    "run": RunConfig,
}
KINDS = {
    "memory": "operator",
    "policy": "policy",
    "video_model": "model",
    "objective": "objective",
    "backbone": "backbone",
    "codec": "codec",
    "teacher": "teacher",
    "estimator": "estimator",
    "depth_estimator": "estimator",
    "data": "dataset",
    "metric": "metric",
}
"""The kind of component that each section's other keys go to."""
MODEL_KEYS = ("base", "size", "chunk", "memory_frames", "pace")
AUTOMATIC = "auto"
_LOCAL_TRAINING = ("micro_batch", "parallel", "recompute", "save_every")


@attrs.frozen(kw_only=True)
class Spec:
    """`memory`, `policy` and `objective` are changes for every row that has such a setting. `teacher` may be `auto`.

    `components` has the settings that single components start from, under names such as "memory gim", and
    `named_memories` the user's changes to single memories, by their names.
    """

    preset: str
    perspective: str
    model: ModelConfig
    train: TrainConfig
    world: WorldConfig
    data: DataConfig
    dataset: Choice
    score: ScoreConfig
    metrics: tuple[Choice, ...]
    monitor: MonitorConfig
    run: RunConfig
    teacher: Choice
    estimator: Choice
    depth_estimator: Choice
    memory: dict[str, Any]
    policy: dict[str, Any]
    objective: dict[str, Any]
    components: Tree
    named_memories: Tree

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.score, self.metrics, self.estimator, self.depth_estimator)

    def with_memory(self, memory: Choice) -> ModelConfig:
        perspective = cast(Perspective, self.perspective)
        return attrs.evolve(self.model, memory=memory, perspective=perspective, preset=self.preset)

    def shared(self) -> dict[str, Any]:
        """As JSON, what all rows of a folder must share: not how to compute, what to watch, or which metrics."""
        tree = unstructure(self)
        for section in ("run", "monitor", "metrics", "policy", "components", "named_memories"):
            del tree[section]
        del tree["model"]["memory"], tree["model"]["preset"]
        del tree["score"]["download"], tree["score"]["metrics"]
        for key in _LOCAL_TRAINING:
            del tree["train"][key]
        for section in ("estimator", "depth_estimator"):
            settings_class = registry().find("estimator", tree[section]["name"]).Config
            tree[section]["config"] = portable(settings_class, tree[section]["config"])
        return tree
