"""Other tools' depth maps, as a map in metres for each frame."""

from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError

from ..datasets import depth, layout
from ..datasets.formats import images, lenses, order, units
from ..support.messages import log
from . import pairing, timing
from .sources import Source

AS_POSES = "poses"
_NO_READING = 2**16 - 1
"""What 7-Scenes writes where its sensor saw nothing."""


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


def _read_file(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        values = depth.map_array(path)
    else:
        with images.opened(path) as image:
            values = np.array(image)
    if values.squeeze().ndim != 2 or values.dtype.kind not in "fiu":
        raise MemopsError(f"{path}: holds {values.dtype} of shape {list(values.shape)}, not one depth map")
    return values.squeeze()


def _find(folder: Path) -> list[Path]:
    arrays = [path for path in layout.visible(folder) if path.suffix.lower() == ".npy"]
    files = order.largest_series(arrays + [path for path in images.find(folder) if images.is_depth(path)])
    if not files:
        raise MemopsError(f"{folder}: has no numbered depth maps: .npy, 16-bit PNG, or TIFF. 8 bits are too coarse.")
    return files


def _match(source: Source, count: int, numbers: np.ndarray | None, path: Path) -> dict[int, int]:
    """The map of each of the source's frames that has one."""
    frames = source.numbers
    if frames is not None and numbers is not None and order.are_times(frames) and order.are_times(numbers):
        closest = timing.nearest(frames, numbers)
        near = np.abs(numbers[closest] - frames) <= timing.step(frames) / 2
        return {int(frame): int(closest[frame]) for frame in np.flatnonzero(near)}
    if source.images is not None and (found := pairing.by_number(frames, numbers)):
        return dict(zip(found[0].tolist(), found[1].tolist()))
    if count != source.info.frames:
        raise MemopsError(f"{path}: has {count} depth maps, and {source.path} has {source.info.frames} frames")
    return {frame: frame for frame in range(count)}


def _stored_maps(path: Path, source: Source, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """A map for each chosen frame, as it is stored. A frame that has none gets zeros."""
    if path.is_dir():
        files = _find(path)
        matched = _match(source, len(files), order.numbers_in([file.stem for file in files]), path)
    else:
        stack = depth.map_array(path)
        if stack.ndim != 3 or stack.dtype.kind not in "fiu":
            raise MemopsError(f"{path}: holds {stack.dtype} of shape {list(stack.shape)}, not [frames, height, width]")
        matched = _match(source, len(stack), None, path)
    present = [matched[frame] for frame in chosen if frame in matched]
    if not present:
        raise MemopsError(f"{path}: none of its depth maps has the number or time of a frame of {source.path}")
    if len(present) < len(chosen):
        log.warning(f"{path}: {len(chosen) - len(present)} of {len(chosen)} frames have no depth map")

    def read(index: int) -> np.ndarray:
        return _read_file(files[index]) if path.is_dir() else stack[index]

    first = read(present[0])
    for frame in chosen:
        values = read(matched[frame]) if frame in matched else np.zeros_like(first)
        if values.shape != first.shape:
            sizes = [f"{shape[1]}×{shape[0]}" for shape in (values.shape, first.shape)]
            raise MemopsError(f"{files[matched[frame]]}: is {sizes[0]}, and the first depth map is {sizes[1]}")
        yield values


def read_depth(
    path: Path, unit: DepthUnit | None, source: Source, chosen: np.ndarray, pose_scale: float
) -> Iterator[Tensor]:
    """Maps [h, w] in metres, from a folder or from one .npy file. With no `unit`, they are in the poses' unit."""
    if not path.exists():
        raise MemopsError(f"{path}: no such file or folder")
    scale = pose_scale if unit is None else unit.metres(pose_scale)
    size = source.keeping(chosen).info.size
    medians = []
    for values in _stored_maps(path, source, chosen):
        if values.dtype.kind != "f":
            if unit is None:
                raise MemopsError(
                    f"{path}: holds whole numbers, which do not state their unit. Add --depth-units: "
                    "mm for ScanNet and 7-Scenes, 1/5000 for TUM."
                )
            values = np.where(values == _NO_READING, 0, values)
        if lenses.is_sideways(values.shape, size):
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
