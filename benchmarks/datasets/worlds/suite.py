"""`suite`: train once on a mixture of worlds, and test on each."""

import attrs

from memops import MemopsError

from .. import presets
from ..base import TRAIN, ClipOptions, Dataset
from ..clip import Clip
from . import change, walls
from .clips import make_clip
from .focus import focused, seen_before
from .gap import Gap, GapConfig
from .light import Light, LightConfig
from .noise import Noise, NoiseConfig
from .parallax import Parallax, ParallaxConfig
from .scale import Scale, ScaleConfig
from .world import World


class _Room(World):
    """The clips of `room`, with a focus like the other tasks'."""

    task = "room"
    question = "Can it bring back a room that it has just seen? All that was seen is scored."

    def clip(self, split: str, number: int, options: ClipOptions) -> Clip:
        clip = make_clip(attrs.evolve(options.world, validation=False), "1st", split, number, options.size)
        return focused(clip, self.question, seen_before)


_WORLDS: dict[type[World], int] = {
    _Room: 1,
    walls.Walls: walls.CONTEXT_TIMES,
    Gap: 1,
    change.Change: change.CONTEXT_TIMES,
    Noise: 1,
    Parallax: 1,
    Light: 1,
    Scale: 1,
}
"""Each world, and how many times `world.context` its own context is."""
_TASKS = tuple(kind.task for kind in _WORLDS)


@attrs.frozen(slots=False)
class SuiteConfig(
    ScaleConfig, LightConfig, ParallaxConfig, NoiseConfig, change.ChangeConfig, GapConfig, walls.WallsConfig
):
    """The settings of all its worlds."""

    same_context: bool = False
    """Give every task `world.context` frames before the mark, of which a `gap` is a part."""
    tasks: tuple[str, ...] = attrs.field(default=_TASKS)
    """The worlds to train and test on."""

    @tasks.validator
    def _check_tasks(self, _: object, tasks: tuple[str, ...]) -> None:
        if not tasks or not set(tasks) <= set(_TASKS):
            raise MemopsError(f"tasks must be some of {', '.join(_TASKS)}, not {list(tasks)}")


class Suite(Dataset):
    """Eight worlds as tasks of one model. Each has `world.test_clips`; they share `world.train_clips`.

    The test clips are those that each world gives alone. `walls` gets three times `world.context`, and `change` twice,
    unless `same_context` is set.
    """

    Config = SuiteConfig
    label = "diagnostic suite (not MIND)"
    splits = World.splits
    perspectives = ("1st",)
    has_depth = True
    has_actions = True
    defaults = presets.SUITE

    def _context(self, kind: type[World], context: int) -> int:
        if not self.config.same_context:
            return _WORLDS[kind] * context
        if kind is not Gap:
            return context
        if self.config.gap is None or self.config.gap >= context:
            raise MemopsError(f"data.same_context needs a data.gap below world.context, which is {context}")
        return context - self.config.gap

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        tasks = []
        for kind in (kind for kind in _WORLDS if kind.task in self.config.tasks):
            world = attrs.evolve(options.world, context=self._context(kind, options.world.context))
            tasks.append((kind(self.config), attrs.evolve(options, world=world)))
        if split == TRAIN:
            # No two share a number, since several worlds would repeat the pictures of `room`.
            numbered = [(number, *tasks[number % len(tasks)]) for number in range(options.world.train_clips)]
        else:
            numbered = [(number, *task) for number in range(options.world.test_clips) for task in tasks]
        return [attrs.evolve(maker.clip(split, number, own), task=maker.task) for number, maker, own in numbered]
