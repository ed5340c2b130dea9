"""Image files, as a stream of uint8 frames [H, W, 3]."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import attrs
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line

from ...provenance.fingerprints import file_digest, fingerprint
from .. import layout, video
from .order import in_order

FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}
_AS_STORED = 1
"""The EXIF orientation that neither turns nor mirrors."""


def find(folder: Path) -> list[Path]:
    """The images of a folder, in the order of their numbers."""
    files = [path for path in layout.visible(folder) if path.suffix.lower() in FORMATS and not path.is_dir()]
    if len(files) > video.MAX_FRAMES:
        raise MemopsError(f"{folder}: {len(files)} images is over the limit of {video.MAX_FRAMES}")
    return in_order(files, lambda path: path.name)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=list(set(FORMATS.values()))) as image:
            video.check_size(path, image.height, image.width)
            yield image
    except MemopsError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise MemopsError(f"{path}: is damaged, too large or not an image ({one_line(error)})") from None


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_depth(path: Path) -> bool:
    """Whether it is a 16- or 32-bit grey image, as depth maps are."""
    with opened(path) as image:
        return _is_deep_grey(image)


def is_turned(path: Path) -> bool:
    """Whether an EXIF tag asks viewers to turn or mirror the stored pixels."""
    with opened(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, _AS_STORED) > _AS_STORED


def _has_alpha(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def is_transparent(path: Path) -> bool:
    with opened(path) as image:
        return _has_alpha(image) and np.array(image.convert("RGBA"))[..., 3].min() < 255


def read(path: Path, upright: bool = True, background: video.Colour = video.WHITE) -> Tensor:
    """[H, W, 3]: turned as its EXIF tag says if `upright`, and laid over `background`."""
    with opened(path) as stored:
        if _is_deep_grey(stored):
            raise MemopsError(f"{path}: is a 16- or 32-bit grey image, perhaps depth. Give 8-bit frames only.")
        image = ImageOps.exif_transpose(stored) if upright else stored
        if _has_alpha(image):
            return torch.from_numpy(video.laid_over(np.array(image.convert("RGBA")), background))
        return torch.from_numpy(np.array(image.convert("RGB")))


@attrs.frozen(slots=False)
class ImageFiles:
    """Footage with a file a frame."""

    files: Sequence[Path]
    fps: Fraction = Fraction(0)
    """0 where it is unknown."""
    upright: bool = True
    background: video.Colour = video.WHITE

    @functools.cached_property
    def info(self) -> video.VideoInfo:
        height, width, _ = read(self.files[0], self.upright).shape
        return video.VideoInfo(len(self.files), (height, width), self.fps)

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint([file_digest(path) for path in self.files], self.upright, self.background)

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        if stop > len(self.files):
            raise MemopsError(f"{self.files[0].parent}: has only {len(self.files)} of {stop} images")
        height, width = self.info.size
        for path in self.files[start:stop]:
            frame = read(path, self.upright, self.background)
            if frame.shape[:2] != (height, width):
                size = f"{frame.shape[1]}×{frame.shape[0]}"
                raise MemopsError(f"{path}: is {size}, and {self.files[0].name} is {width}×{height}")
            yield frame

    def depth(self) -> None:
        return None
