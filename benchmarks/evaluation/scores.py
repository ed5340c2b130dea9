"""The scores of a clip, and of a test."""

from typing import Any

import attrs

from memops.config import Sparse, beside

Scores = dict[str, float | None]


@attrs.define(kw_only=True)
class ClipScores(Sparse):
    """`missing` has the reason for each score that is None. A `still` video never moves.

    `shortfall` counts the frames at the clip's end that the video lacks, and that are not scored.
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


@attrs.define(kw_only=True)
class Summary(Sparse):
    """Means over the clips. `floor` has the true video's scores under the estimators."""

    metrics: Scores = attrs.field(factory=dict)
    missing: dict[str, str] = attrs.field(factory=dict, repr=False)
    actions: dict[str, Any] = attrs.field(factory=dict, repr=False)
    clips: list[ClipScores] = attrs.field(factory=list, repr=False)
    floor: Scores = attrs.field(factory=dict, repr=False)
