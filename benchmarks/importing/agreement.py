"""Warnings where a clip's poses, keys and video do not tell the same story."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..datasets.clip import Clip
from ..datasets.records import KEYS
from ..support.messages import log
from . import jumps, motion

_TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.8:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv420p"
)
"""HDR video puts a white wall at 203 nits."""


def hdr_warning(path: Path, curve: str) -> str:
    converted = path.with_name(f"{path.stem}-sdr.mp4")
    words = ["ffmpeg", "-i", str(path), "-vf", _TONE_MAP, "-fps_mode", "passthrough", "-crf", "12", str(converted)]
    return f"{path}: is HDR ({curve}), and will look grey and flat. Convert it first: {shlex.join(words)}"


def doubts(clip: Clip) -> list[str]:
    """What seems wrong with the clip's poses, each with its likely cause."""
    return [found for found in (jumps.doubt(clip), motion.doubt(clip)) if found]


def warn(clip: Clip) -> None:
    if clip.folder and clip.footage.info.hdr:
        log.warning(f"{hdr_warning(clip.folder / 'video.mp4', clip.footage.info.hdr)}")
    for found in doubts(clip):
        log.warning(f"{clip.folder or clip.name}: {found}")


def warn_of_records(clips: Sequence[Clip]) -> None:
    def tilts_in_vain(clip: Clip) -> bool:
        heights = clip.cameras.rotations[0, :, 1, 2]
        return bool(clip.actions[:, KEYS.index("ud")].any() and heights.max() - heights.min() < 1e-6)

    if found := list(filter(tilts_in_vain, clips)):
        log.warning(f"in {len(found)} clips, such as {found[0].folder}, 'ud' is pressed and the pitch never changes")
