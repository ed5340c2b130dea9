"""The images that paths start from: a folder's photographs, or the first frames of another data set."""

from pathlib import Path

import attrs
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from memops import Cameras, MemopsError
from memops.errors import suggest
from memops.files.storage import read_bytes
from memops.interfaces import Size
from memops.registry import create, registry

from ...support.faults import Faults
from .. import layout, records
from ..base import MEMORY_TEST, ClipOptions, Dataset
from ..formats import images
from ..worlds.clips import walking_cameras

_MOST_CAPTION_BYTES = 2**16


@attrs.frozen(eq=False)
class Start:
    """A uint8 image [H, W, 3], its one camera, and perhaps its z-depth [h, w]."""

    pixels: Tensor
    camera: Cameras
    depth: Tensor | None
    caption: str | None


def _caption(photograph: Path) -> str | None:
    """Read the text file beside a photograph that has its name, as in `hall.txt` or `hall.jpg.txt`."""
    names = (f"{photograph.stem}.txt".lower(), f"{photograph.name}.txt".lower())
    path = next((path for path in layout.visible(photograph.parent) if path.name.lower() in names), None)
    if path is None:
        return None
    try:
        text = read_bytes(path, _MOST_CAPTION_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # no program takes a NUL in an argument
        raise MemopsError(f"{path}: is not UTF-8 text. Save the caption as UTF-8.")
    return " ".join(text.split()) or None


def _photograph(path: Path, size: Size, fov: float) -> Start:
    """Crop a photograph to `size`, and take it to be level and at eye height."""
    whole = Image.fromarray(images.read(path).numpy())
    pixels = torch.from_numpy(np.array(ImageOps.fit(whole, size[::-1], Image.Resampling.LANCZOS)))
    level = walking_cameras(np.zeros((1, 2)), np.zeros((1, 2)), size)
    return Start(pixels, Cameras.from_c2w(level.c2w, records.lens(fov, size)), None, _caption(path))


def _photographs(folder: Path, options: ClipOptions) -> list[Start]:
    if not (paths := images.find(folder)):
        raise MemopsError(f"{folder}: has no images. data.images takes a folder of {', '.join(images.FORMATS)} files.")
    starts, faults = [], Faults()
    for path in paths[: options.world.test_clips]:
        with faults.caught():
            starts.append(_photograph(path, options.size, options.fov))
    faults.check()
    return starts


def _first_frames(dataset: Dataset, split: str, options: ClipOptions) -> list[Start]:
    starts = []
    for clip in dataset.clips(split if split in dataset.splits else MEMORY_TEST, options)[: options.world.test_clips]:
        (pixels,) = clip.pixels(options.size, 0, 1)
        depths = clip.footage.depth()
        cameras = clip.cameras if clip.true_cameras is None else clip.true_cameras
        starts.append(Start(pixels, cameras.take([0]), None if depths is None else next(depths), clip.caption))
    return starts


def read(source: str, split: str, options: ClipOptions) -> list[Start]:
    """Take up to `world.test_clips` start images from `source`, which is a folder or the name of a data set."""
    if (folder := Path(source).expanduser()).is_dir():
        return _photographs(folder, options)
    known = [name for name in registry().entries["dataset"] if registry().find("dataset", name).has_truth]
    if source.lower() not in known:
        raise MemopsError(f"data.images: {source} is no folder or data set. {suggest(source, known)}")
    return _first_frames(create("dataset", source, {}), split, options)
