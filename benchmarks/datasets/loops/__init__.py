"""`loops`: one start image, and a path that comes back to earlier poses. There is no true video."""

import math
from fractions import Fraction
from typing import Literal

import attrs
import numpy as np

from memops import MemopsError, seeds
from memops.config import between

from .. import presets
from ..base import MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from ..clip import Clip, HeldFrames
from ..context_only import ContextOnly
from ..worlds.clips import make_clips
from . import paths, starts

_MOST_DEGREES_A_FRAME = 20.0
"""Past this, successive frames share too little to tell whether a video follows its path."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@attrs.frozen
class LoopsConfig:
    """The defaults are the pace of `room`, on which the small models train. Outside models get a slower one."""

    images: str = "room"
    """Where start images come from: a built-in world, or a folder of photographs, with any captions in NAME.txt."""
    returns: tuple[Literal["back", "circle", "loop"], ...] = ("back", "circle", "loop")
    """The ways of coming back, which the clips take in turn."""
    frames: int = between(129, 2, 20_000)
    """The length of every clip, with its start image."""
    fps: float = between(8.0, 1, 240)
    """Frames a second."""
    speed: float = between(120.0, 1)
    """How fast the camera turns, in degrees a second."""
    radius: float = between(0.75, 0.01, 100)
    """The radius in metres of the loop that is walked."""
    size: tuple[int, int] | None = between(None, 16, 8192)
    """The (height, width) of the start images. By default, `model.size`."""

    def __attrs_post_init__(self) -> None:
        if not self.returns:
            raise MemopsError(f"returns needs at least one of {', '.join(paths.RETURNS)}")
        if self.speed / self.fps > _MOST_DEGREES_A_FRAME:
            raise MemopsError(
                f"a speed of {self.speed:g}° a second at {self.fps:g} frames a second is more than "
                f"{_MOST_DEGREES_A_FRAME:g}° a frame. Lower data.speed, or raise data.fps."
            )


class Loops(Dataset):
    """One start image, and a path that sees a new place, leaves it and comes back. Memories train on `room`.

    Times out of view are spread on a log scale, from the shortest that the turn allows to the longest that fits. A
    circle needs about 480° of turning. Memories are tested at the pace of `room`, which the settings' defaults give,
    and so is any model in the same run. Outside models alone get 481 frames of 720×1280 at 16 fps, turning 30° a
    second.
    """

    Config = LoopsConfig
    label = "loops (not MIND)"
    splits = (TRAIN, VALIDATION, MEMORY_TEST)
    perspectives = ("1st",)
    has_truth = False
    has_depth = True
    has_actions = True
    defaults = presets.LOOPS
    for_outside_models = presets.LOOPS_FOR_OUTSIDE_MODELS

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        if split == TRAIN:
            return make_clips(options.world, "1st", TRAIN, options.size)
        world = attrs.evolve(options.world, validation=False)
        options = attrs.evolve(options, world=world, size=self.config.size or options.size)
        images = starts.read(self.config.images, split, options)
        # Moving on by one image after each full round keeps an image from always meeting the same kind of return.
        round_length = math.lcm(len(images), len(self.config.returns))
        return [
            self._clip(images[(number + number // round_length) % len(images)], split, number, world.seed)
            for number in range(world.test_clips)
        ]

    def _compass(self, start: starts.Start, kind: str) -> paths.Compass:
        config = self.config
        fov = math.degrees(2 * math.atan(0.5 / float(start.camera.intrinsics[0, 0, 0])))
        compass = paths.Compass.of(config.speed / config.fps, fov)
        if config.frames < compass.least_frames(kind):
            raise MemopsError(
                f"{paths.RETURNS[kind]} takes {compass.least_frames(kind)} frames at {config.speed:g}° a second, and "
                f"data.frames is {config.frames}. Raise that or data.speed, or leave '{kind}' out of data.returns."
            )
        return compass

    def _clip(self, start: starts.Start, split: str, number: int, seed: int) -> Clip:
        config = self.config
        turn, kind = number // len(config.returns), config.returns[number % len(config.returns)]
        compass = self._compass(start, kind)
        # Steps of the golden ratio spread any number of clips evenly from the shortest absence to the longest.
        offset = np.random.default_rng(seeds.derive("loops", seed, split, kind)).random()
        absence = (offset + turn * _GOLDEN_RATIO) % 1
        rng = np.random.default_rng(seeds.derive("loops", seed, split, number))
        route = paths.route(rng, compass, kind, config.frames, absence)
        cameras, actions = paths.drive(start.camera, route, compass, config.radius, left=rng.random() < 0.5)

        fps = Fraction(config.fps).limit_denominator(1001)
        image = HeldFrames(start.pixels[None], None if start.depth is None else start.depth[None], fps)
        return Clip(
            name=f"{split.replace('_', '-')}-{number:04d}-{kind}",
            footage=ContextOnly(image, known=1, length=config.frames, fps=fps),
            cameras=cameras,
            actions=actions,
            mark=1,
            caption=start.caption,
            has_truth=False,
            revisits=tuple(paths.revisit(cameras, first, again, kind) for first, again in route.pairs),
        )
