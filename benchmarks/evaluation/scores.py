"""The scores of a clip, and of a test."""

from collections.abc import Sequence
from typing import Any

import attrs

from memops.config import Sparse, beside

Scores = dict[str, float | None]


@attrs.define(kw_only=True)
class PairScores(Sparse):
    """A return to an earlier pose, against the first visit. Frames count from the clip's start."""

    first: int
    again: int
    kind: str
    """How the camera came back."""
    away: int
    """For how many frames the place was out of view."""
    seconds: float
    """The same in seconds."""
    likeness: float
    """Of the return and the first visit."""
    chance: float
    """The highest likeness of the return and any frame that looks elsewhere."""
    sharpness: float
    consistency: float
    picture: str | None = None
    """The two frames side by side, for the worst pair of a clip."""


@attrs.frozen
class Distances:
    """R2M-Bench's mean distances in a clip: of revisits, of other pairs as far apart in time, and of near frames."""

    kind: str
    """How the camera came back."""
    revisit: float
    baseline: float
    short: float


@attrs.define(kw_only=True)
class ClipScores(Sparse):
    """`missing` has the reason for each score that is None. A `still` video never moves.

    `shortfall` counts the frames at the clip's end that the video lacks, and that are not scored.
    A clip with revisits has their `pairs`, their `distances` by network, and whether its video `ignores_path`.
    """

    name: str
    frames: int
    metrics: Scores = attrs.field(factory=dict)
    missing: dict[str, str] = attrs.field(factory=dict)
    per_frame: dict[str, Any] = attrs.field(factory=dict, repr=False)
    still: bool = False
    shortfall: int | None = None
    task: str | None = None
    scale: float | None = beside("actions")
    actions: dict[str, Any] | None = attrs.field(default=None, repr=False)
    preview: str | None = None
    pairs: list[PairScores] | None = attrs.field(default=None, repr=False)
    distances: dict[str, Distances] | None = attrs.field(default=None, repr=False)
    ignores_path: bool | None = None

    def leave_out(self, keys: Sequence[str], reason: str) -> None:
        """Make these scores null, for this reason."""
        self.metrics |= dict.fromkeys(keys)
        self.missing |= dict.fromkeys(keys, reason)


@attrs.define(kw_only=True)
class Summary(Sparse):
    """The scores of one test.

    metrics: each score's mean over the clips.
    missing: the reason for each score that is None.
    clips: each clip's `name`, `frames`, `metrics` and `per_frame` scores.
    actions: the pose errors for each kind of action.
    floor: the true video's scores under the estimators.
    """

    metrics: Scores = attrs.field(factory=dict)
    missing: dict[str, str] = attrs.field(factory=dict, repr=False)
    actions: dict[str, Any] = attrs.field(factory=dict, repr=False)
    clips: list[ClipScores] = attrs.field(factory=list, repr=False)
    floor: Scores = attrs.field(factory=dict, repr=False)
