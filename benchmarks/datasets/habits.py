"""How a model's training clips move. Its checkpoint records this, so that it is later driven in the same way."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from memops.config import between, structure
from memops.model import read_trained_on

from . import steering
from .clip import Clip
from .steering import Pace

_MOST_MEASURED = 64
_LEAST = 1e-9


@attrs.frozen(kw_only=True)
class Habits:
    """Whether the clips had `keys`, and their usual `Pace` and frame rate. What they did not show is None."""

    keys: bool = True
    step: float | None = between(None, _LEAST)
    turn: float | None = between(None, _LEAST)
    tilt: float | None = between(None, _LEAST)
    orbit: float | None = between(None, _LEAST)
    fps: float | None = between(None, _LEAST)

    @classmethod
    def of(cls, checkpoint: Path) -> "Habits":
        return structure(read_trained_on(checkpoint) or {}, cls, f"{checkpoint / 'config.json'}: trained_on")

    def pace(self, usual: Pace) -> Pace:
        return Pace(**{name: getattr(self, name) or value for name, value in attrs.asdict(usual).items()})


def _median(values: Sequence[float]) -> float | None:
    known = [value for value in values if value > _LEAST]  # never NaN
    return float(f"{np.median(known):.6g}") if known else None


def _pace_of(clip: Clip, has_keys: bool, orbits: bool) -> Pace:
    """Measure a clip's pace, with NaN for what it never does."""
    c2w = clip.cameras.c2w[0].numpy()
    unknown = Pace(step=math.nan, turn=math.nan, tilt=math.nan, orbit=math.nan if orbits else 0.0)
    return steering.pace_of(c2w, clip.actions.numpy() if has_keys else steering.keys_of_any_pace(c2w), unknown)


def recorded(clips: Sequence[Clip], perspective: str | None, start: Path | None) -> dict[str, Any] | None:
    """Describe the clips that a model was trained on, perhaps from the checkpoint `start`.

    A model that learned keys before still knows them, at the pace of that time, after clips that have none.
    """
    keyed = [clip for clip in clips if clip.actions.any()]
    if not keyed and start is not None and Habits.of(start).keys:
        return read_trained_on(start)
    some = (keyed or clips)[:: math.ceil(len(keyed or clips) / _MOST_MEASURED)]
    paces = [_pace_of(clip, bool(keyed), orbits=bool(keyed) and perspective == "3rd") for clip in some]
    medians = {name: _median([getattr(pace, name) for pace in paces]) for name in attrs.fields_dict(Pace)}
    return attrs.asdict(Habits(keys=bool(keyed), fps=_median([float(clip.fps) for clip in some]), **medians))
