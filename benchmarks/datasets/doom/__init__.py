"""`doom`: walks in Freedoom: Phase 2 (BSD-3-Clause, the Freedoom contributors), recorded with ViZDoom."""

import attrs

from memops.config import between

from .. import presets
from ..base import MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from ..clip import Clip
from .recording import Walk, recorded

LEVELS = {
    TRAIN: (*range(1, 19),),
    VALIDATION: (*range(25, 29),),
    MEMORY_TEST: (*range(19, 25), *range(29, 33)),
}


@attrs.frozen
class DoomConfig:
    reach: float = between(14.0, 10, 60)
    """How far a walk leads from where it began, at most, in metres along the way."""
    train_future: int = between(200, 1, 50_000)
    """The frames after the mark in a training clip, where a test clip has `world.future`."""
    validation_clips: int = between(8, 1, 100_000)
    """How many walks the validation split has."""


class Doom(Dataset):
    """Freedoom's levels: walks that leave a room and come back. It needs the extra `doom`."""

    Config = DoomConfig
    label = "Freedoom: Phase 2 (not MIND)"
    splits = tuple(LEVELS)
    perspectives = ("1st",)
    has_depth = True
    has_actions = True
    defaults = presets.DOOM

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        world, levels = options.world, LEVELS[split]
        counts = {TRAIN: world.train_clips, VALIDATION: self.config.validation_clips, MEMORY_TEST: world.test_clips}
        future = self.config.train_future if split == TRAIN else world.future
        walks = [
            Walk(
                seed=world.seed,
                level=f"map{levels[number % len(levels)]:02d}",
                number=number // len(levels),
                frames=world.context + future,
                reach=self.config.reach,
                size=options.size,
            )
            for number in range(counts[split])
        ]
        return recorded(walks, mark=world.context)
