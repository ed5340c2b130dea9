"""Other tools' depth maps, as a map in metres for each frame."""

import re
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.interfaces import Size

from ..datasets import depth
from ..datasets.formats import order, units
from ..datasets.formats.lens_choice import is_sideways
from ..datasets.formats.trajectory import nearest
from ..support.messages import log
from . import pairing, timing
from .depth_files import StoredMaps
from .sources import Source

AS_POSES = "poses"
_NO_READING = 2**16 - 1
"""What 7-Scenes writes where its sensor saw nothing."""
_SEVEN_SCENES = re.compile(r"frame-[0-9]{6}\.depth\.png")
_SAME_SHAPE = 1.05


@attrs.frozen
class DepthUnit:
    length: float
    of_poses: bool
    """Whether `length` is in the poses' unit, and so is scaled with them. Otherwise it is in metres."""

    @classmethod
    def parse(cls, text: str) -> "DepthUnit":
        """From a length, `poses`, or a part of the poses' unit such as `poses/1000`."""
        if text == AS_POSES or text.startswith(f"{AS_POSES}/"):
            return cls(units.metres(text.replace(AS_POSES, "1"), "--depth-units"), of_poses=True)
        return cls(units.metres(text, "--depth-units"), of_poses=False)

    def metres(self, pose_scale: float) -> float:
        return self.length * pose_scale if self.of_poses else self.length


def _match(source: Source, count: int, numbers: np.ndarray | None, path: Path) -> dict[int, int]:
    """The map of each of the source's frames that has one."""
    frames = source.numbers
    if frames is not None and numbers is not None and order.are_times(frames) and order.are_times(numbers):
        closest = nearest(frames, numbers)
        near = np.abs(numbers[closest] - frames) <= timing.step(frames) / 2
        return {int(frame): int(closest[frame]) for frame in np.flatnonzero(near)}
    if source.images is not None and (found := pairing.by_number(frames, numbers)):
        return dict(zip(found[0].tolist(), found[1].tolist()))
    if count != source.info.frames:
        raise MemopsError(f"{path}: has {count} depth maps, and {source.path} has {source.info.frames} frames")
    return {frame: frame for frame in range(count)}


def _of_frames(stored: StoredMaps, path: Path, source: Source, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a map for each chosen frame, as it is stored. A frame that has none gets zeros."""
    files, read = stored.files, stored.read
    matched = _match(source, stored.count, order.numbers_in([file.stem for file in files]), path)
    present = [matched[frame] for frame in chosen if frame in matched]
    if not present:
        raise MemopsError(f"{path}: none of its depth maps has the number or time of a frame of {source.path}")
    if len(present) < len(chosen):
        log.warning(f"{path}: {len(chosen) - len(present)} of {len(chosen)} frames have no depth map")

    first = read(present[0])
    for frame in chosen:
        values = read(matched[frame]) if frame in matched else np.zeros_like(first)
        if values.shape != first.shape:
            sizes = [f"{shape[1]}×{shape[0]}" for shape in (values.shape, first.shape)]
            raise MemopsError(f"{files[matched[frame]]}: is {sizes[0]}, and the first depth map is {sizes[1]}")
        yield values


def why_unregistered(stored: StoredMaps, unit: DepthUnit | None, source: Source, size: Size) -> str | None:
    """Say what shows that a sensor beside the colour camera took these maps, if anything does."""
    if stored.files and _SEVEN_SCENES.fullmatch(name := stored.files[0].name):
        if source.images is None or source.images.files[0].name.endswith(".color.png"):
            return f"{name} is named as in 7-Scenes, whose depth is from another camera than its colour"
        return None
    first = stored.read(0)
    is_measured = first.dtype.kind != "f" and unit is not None and not unit.of_poses
    height, width = first.shape
    stretch = width / height / (size[1] / size[0] * float(source.info.pixel_aspect))
    if is_measured and not 1 / _SAME_SHAPE < stretch < _SAME_SHAPE and not is_sideways(first.shape, size):
        return f"its maps are {width}×{height} and the frames {size[1]}×{size[0]}, so they show another view"
    return None


def read_depth(
    stored: StoredMaps, path: Path, unit: DepthUnit | None, source: Source, chosen: np.ndarray, pose_scale: float
) -> Iterator[Tensor]:
    """Yield maps [h, w] in metres. With no `unit`, they are stored in the poses' unit."""
    scale = pose_scale if unit is None else unit.metres(pose_scale)
    size = source.keeping(chosen).info.size
    medians = []
    for values in _of_frames(stored, path, source, chosen):
        if values.dtype.kind != "f":
            if unit is None:
                raise MemopsError(
                    f"{path}: holds whole numbers, which do not state their unit. Add --depth-units: "
                    "mm for ScanNet, 1/5000 for TUM."
                )
            values = np.where(values == _NO_READING, 0, values)
        if is_sideways(values.shape, size):
            raise MemopsError(
                f"{path}: its maps are {values.shape[1]}×{len(values)}, and the frames {size[1]}×{size[0]}"
            )
        metres = depth.known(values.astype(np.float64) * scale)
        if metres.any():
            medians.append(np.median(metres[metres > 0]))
        yield torch.from_numpy(metres)
    if not medians:
        raise MemopsError(f"{path}: has no positive depth. Expected distances along the camera's forward axis.")
    log.info(
        f"note: {path}: the typical depth is {np.median(medians):.3g} m. If that is unlikely, check --depth-units."
    )
