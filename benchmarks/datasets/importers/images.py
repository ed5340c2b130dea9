"""A folder of images, as a stream of upright uint8 frames [H, W, 3]."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.interfaces import Size

from .. import layout, video
from .poses import natural

_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".webp": "WEBP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}


def find(folder: Path) -> list[Path]:
    files = [path for path in layout.visible(folder) if path.suffix.lower() in _FORMATS]
    if not 0 < len(files) <= video.MAX_FRAMES:
        raise MemopsError(f"{folder}: has {len(files)} images ({' '.join(_FORMATS)}), not 1 to {video.MAX_FRAMES}")
    return sorted(files, key=lambda path: natural(path.name))


def _read(path: Path) -> Tensor:
    try:
        with Image.open(path, formats=list(set(_FORMATS.values()))) as image:
            video.check_size(path, image.height, image.width)
            if image.mode.startswith(("I", "F")):
                raise MemopsError(f"{path}: is a 16- or 32-bit grey image, perhaps depth. Give 8-bit frames only.")
            return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB")))
    except MemopsError:
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise MemopsError(f"{path}: is damaged, too large or not an image ({one_line(error)})") from None


def size(path: Path) -> Size:
    height, width, _ = _read(path).shape
    return height, width


def read(files: Sequence[Path]) -> Iterator[Tensor]:
    height, width = size(files[0])
    for path in files:
        if (frame := _read(path)).shape[:2] != (height, width):
            raise MemopsError(f"{path}: is {frame.shape[1]}×{frame.shape[0]}, and {files[0].name} is {width}×{height}")
        yield frame
