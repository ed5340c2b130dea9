"""The class that data sets derive from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from memops.component import Component
from memops.config import between
from memops.interfaces import Size

from .clip import Clip

TRAIN = "train"
VALIDATION = "validation"
MEMORY_TEST = "mem_test"
ACTION_TEST = "action_space_test"
MIRROR_TEST = "mirror_test"


@attrs.frozen
class WorldConfig:
    """The `world` settings, for data sets that make their clips."""

    seed: int = 0
    """Chooses the scenes and the walks."""
    train_clips: int = between(500, 1, 100_000)
    """How many clips to train on."""
    test_clips: int = between(32, 1, 100_000)
    """How many clips each test has."""
    context: int = between(40, 1, 50_000)
    """Frames before the mark."""
    future: int = between(24, 1, 50_000)
    """Frames from the mark on."""
    validation: bool = False
    """Test on the validation clips, which are there for tuning."""


@attrs.frozen(kw_only=True)
class ClipOptions:
    """What a run asks of its data set. A data set may ignore what it cannot choose."""

    perspective: str = "1st"
    size: Size = (48, 64)
    """The model's frames, as (height, width)."""
    world: WorldConfig = attrs.field(factory=WorldConfig)
    fov: float = 90.0
    """The horizontal field of view in degrees, for clips that do not state theirs."""


class Dataset(Component, ABC):
    """Supplies clips, and says what they hold. Its own settings are changed as `data.KEY`."""

    label: str = ""
    """What tables call it. By default, the name that it is registered under."""
    splits: tuple[str, ...] = (TRAIN, MEMORY_TEST)
    """Of train, validation, mem_test, action_space_test and mirror_test."""
    default_tests: tuple[str, ...] = (MEMORY_TEST,)
    """The tests to run unless `data.tests` names others."""
    perspectives: tuple[str, ...] = ("1st", "3rd")
    """The first is the default."""
    has_truth: bool = True
    """Whether its test clips have true frames from the mark on. Each clip says the same as `Clip.has_truth`."""
    has_depth: bool = False
    """Whether every clip has true depth."""
    has_actions: bool = False
    """Whether the clips record the keys that were pressed."""
    defaults: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """Settings that suit these clips, by preset and then by key, as in {"cpu": {"train.recolour": True}}.

    Those under "*" are for every preset, and those under "recall" for that command. A key such as "memory gim.keep" is
    for that memory alone.
    """
    for_outside_models: Mapping[str, Any] = MappingProxyType({})
    """Further defaults, by key, for a run of outside models alone and for an export. They may set `data.KEY` too."""
    takes_one_image: bool = False
    """Whether a model that starts from one image may be given the last frame of a longer context."""

    def __init__(self, config: Any = None) -> None:
        self.config = self.Config() if config is None else config

    @abstractmethod
    def clips(self, split: str, options: ClipOptions) -> Sequence[Clip]:
        """The clips of one of `splits`, the same at every call, with names that differ."""
