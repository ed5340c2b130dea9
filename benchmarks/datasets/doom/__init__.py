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
    """Freedoom's levels: walks that leave a room and come back. It needs the extra `doom`.

    Levels 1-18 are for training, 25-28 for validation, and 19-24 and 29-32 for the test. A key moves 25 cm or turns
    9.6°. There is no pitch, monster, weapon or status bar, and doors stay shut.

    Poses are the engine's own, with 32 map units to the metre. The engine draws heights 1.2 times larger than widths,
    and the poses are stretched alike. Depth is its 8-bit buffer, good to about 25 cm. It is 0 for the sky and, in
    frames up to 120×160, for walls beyond 14 m. One version of ViZDoom gives the same pixels each time.
    """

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
