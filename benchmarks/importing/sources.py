"""The frames to import: a video, or a folder of images."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import attrs
import numpy as np
from torch import Tensor

from memops import MemopsError

from ..datasets import layout, video
from ..datasets.formats import images, order
from ..datasets.formats.images import ImageFiles
from ..support.messages import log

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".ogv", ".flv", ".gif")
_MP4_FAMILY = (".mp4", ".mov", ".m4v")


def videos_in(folder: Path) -> list[Path]:
    return [path for path in layout.visible(folder) if path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()]


@attrs.frozen(eq=False)
class Source:
    path: Path
    info: video.VideoInfo
    background: video.Colour
    images: ImageFiles | None = None

    @property
    def numbers(self) -> np.ndarray | None:
        """[F]: the number or time in each image's name, if they have one. A video's frames count from 0."""
        if self.images is None:
            return np.arange(self.info.frames, dtype=np.float64)
        return order.numbers_in([path.stem for path in self.images.files])

    def seconds(self) -> np.ndarray:
        """[F]: each frame's time since the first."""
        if self.images is None:
            return video.times(self.path)
        return np.arange(self.info.frames) / float(self.info.fps)

    def keeping(self, chosen: np.ndarray) -> "Source":
        """A folder's other images, such as masks, may be of another size."""
        if self.images is None:
            return self
        kept = attrs.evolve(self.images, files=[self.images.files[frame] for frame in chosen])
        return attrs.evolve(self, info=kept.info, images=kept)

    def frames(self, chosen: np.ndarray) -> Iterator[Tensor]:
        """A video's frames must be chosen in their order."""
        if self.images is not None:
            files = [self.images.files[frame] for frame in chosen]
            return attrs.evolve(self.images, files=files).frames(0, len(files))
        wanted = set(chosen.tolist())
        first = min(wanted)
        frames = video.read(self.path, first, max(wanted) + 1, self.background)
        return (frame for number, frame in enumerate(frames, first) if number in wanted)

    def can_be_copied(self, chosen: np.ndarray) -> bool:
        """Whether the file can be a clip's video as it is, which loses nothing and is far smaller."""
        whole = len(chosen) == self.info.frames
        is_plain = not self.info.has_alpha and not self.info.hdr
        return self.images is None and self.path.suffix.lower() in _MP4_FAMILY and whole and is_plain


def _colour_images(folder: Path) -> list[Path]:
    """7-Scenes keeps its depth maps beside its frames."""
    files = images.find(folder)
    colour = [path for path in files if not images.is_depth(path)]
    if 0 < len(colour) < len(files):
        log.info(
            f"note: {folder}: {len(files) - len(colour)} images are 16- or 32-bit grey, and are not taken as frames"
        )
    return colour or files


def open_source(path: Path, fps: Fraction, upright: bool, background: video.Colour) -> Source:
    """`fps` and `upright` are for images. A folder with no images may hold one video."""
    if not path.is_dir():
        return Source(path, video.probe(path), background)
    if files := _colour_images(path):
        found = ImageFiles(files, fps, upright, background)
        return Source(path, found.info, background, found)
    if len(videos := videos_in(path)) == 1:
        return open_source(videos[0], fps, upright, background)
    raise MemopsError(f"{path}: has no images ({' '.join(images.FORMATS)}), and {len(videos)} videos")
