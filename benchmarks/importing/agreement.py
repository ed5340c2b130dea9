"""Warnings where a clip's poses, keys and video do not tell the same story."""

from collections.abc import Sequence

from ..datasets.clip import Clip
from ..datasets.records import KEYS
from ..support.messages import log
from . import jumps, motion


def doubts(clip: Clip) -> list[str]:
    """What seems wrong with the clip's poses, each with its likely cause."""
    return [found for found in (jumps.doubt(clip), motion.doubt(clip)) if found]


def warn(clip: Clip) -> None:
    for found in doubts(clip):
        log.warning(f"{clip.folder or clip.name}: {found}")


def warn_of_records(clips: Sequence[Clip]) -> None:
    def tilts_in_vain(clip: Clip) -> bool:
        heights = clip.cameras.rotations[0, :, 1, 2]
        return bool(clip.actions[:, KEYS.index("ud")].any() and heights.max() - heights.min() < 1e-6)

    if found := list(filter(tilts_in_vain, clips)):
        log.warning(f"in {len(found)} clips, such as {found[0].folder}, 'ud' is pressed and the pitch never changes")
