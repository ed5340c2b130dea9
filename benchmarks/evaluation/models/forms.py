"""A shot as files, in the forms that other people's programs read."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Literal

import attrs
import numpy as np

from memops import MemopsError
from memops.config import between
from memops.files.storage import write_json, write_text
from memops.interfaces import Size

from ...datasets import video
from .base import Shot

IMAGE = "image.png"
_LINGBOT_IMAGE = (832, 480)
"""LingBot-World reads intrinsics in the pixels of an image this wide and high, whatever the real one's size."""
_WORLDPLAY_STRIDE = 4


def _write_arrays(folder: Path, c2w: np.ndarray, intrinsics: np.ndarray) -> Path:
    np.save(folder / "poses.npy", c2w.astype(np.float32))
    np.save(folder / "intrinsics.npy", intrinsics.astype(np.float32))
    return folder


def _write_plain(shot: Shot, folder: Path) -> Path:
    np.save(folder / "actions.npy", shot.actions.numpy())
    if len(shot.context) > 1:
        video.write(folder / "context.mp4", shot.context, Fraction(shot.fps).limit_denominator(1001), lossless=True)
    return _write_arrays(folder, shot.c2w, shot.intrinsics)


def _write_lingbot(shot: Shot, folder: Path) -> Path:
    return _write_arrays(folder, shot.c2w, shot.cameras.intrinsics[0].numpy() * np.tile(_LINGBOT_IMAGE, 2))


def _write_worldplay(shot: Shot, folder: Path) -> Path:
    """Write a pose for each latent. HY-WorldPlay takes the image to be twice the size of the principal point."""
    height, width = shot.size
    poses: dict[str, dict[str, list]] = {}
    for frame in range(0, len(shot), _WORLDPLAY_STRIDE):
        fx, fy, _, _ = shot.intrinsics[frame].tolist()
        lens = [[fx, 0.0, width / 2], [0.0, fy, height / 2], [0.0, 0.0, 1.0]]
        poses[str(len(poses))] = {"extrinsic": shot.c2w[frame].tolist(), "K": lens}
    write_json(folder / "pose.json", poses)
    return folder / "pose.json"


@attrs.frozen
class _Form:
    """`write_path` returns the file or folder that the program is pointed to. Lengths are `offset` + k · `step`."""

    write_path: Callable[[Shot, Path], Path]
    size: Size | None = None
    fps: float | None = None
    step: int = 1
    offset: int = 1


_FORMS = {
    "plain": _Form(_write_plain),
    "lingbot": _Form(_write_lingbot, size=(480, 832), fps=16, step=4),
    "worldplay": _Form(_write_worldplay, size=(480, 832), fps=24, step=16, offset=-3),
}


@attrs.frozen
class FormConfig:
    """What a program reads. A setting that is left out is that of the form's own model, or for `plain` the clip's."""

    form: Literal["plain", "lingbot", "worldplay"] = "plain"
    """How the path is written: as plain arrays, for LingBot-World, or for HY-WorldPlay."""
    height: int | None = between(None, 8, video.MAX_SIDE)
    """Of its frames. Give the width too."""
    width: int | None = between(None, 8, video.MAX_SIDE)
    """Of its frames."""
    fps: float | None = between(None, 1, 240)
    """Its frames a second."""
    step: int | None = between(None, 1, 1024)
    """Its videos have `step` · k + 1 frames; with `worldplay`, `step` · k - 3, where the `bi` model needs 64."""
    most_frames: int = between(video.MAX_FRAMES, 2, video.MAX_FRAMES)
    """The longest video that it can make."""
    context_frames: int = between(1, 1)
    """The most frames that it starts from. Only `plain` takes more than one, as `context.mp4`."""

    def __attrs_post_init__(self) -> None:
        if (self.height is None) != (self.width is None):
            raise MemopsError("give both height and width, or neither")
        if self.context_frames > 1 and self.form != "plain":
            raise MemopsError(f"the form {self.form} starts from one image, so context_frames must be 1")
        if (self.step or _FORMS[self.form].step) % 4 and self.form != "plain":
            raise MemopsError(f"the form {self.form} has four frames to a latent, so step must be a multiple of 4")


class Inputs:
    """Declares, as a `VideoModel` does, what a program with these settings takes, and writes its files."""

    def __init__(self, config: FormConfig) -> None:
        self._form = form = _FORMS[config.form]
        step = config.step or form.step
        self.size = (config.height, config.width) if config.height and config.width else form.size
        self.fps = config.fps or form.fps
        self.lengths = range(form.offset + step, config.most_frames + 1, step)
        self.context_frames = config.context_frames

    def write(self, shot: Shot) -> Path:
        """Write the image, the caption and the path into the shot's folder. Returns what the path is read from."""
        shot.image.save(shot.folder / IMAGE)
        write_text(shot.folder / "caption.txt", shot.caption)
        return self._form.write_path(shot, shot.folder)
