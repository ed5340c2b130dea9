"""Which lens the frames have: the user's, the pose file's or one beside them, checked against the frames' size."""

import re
from fractions import Fraction
from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError
from memops.interfaces import Size

from ...support.messages import log
from ..records import lens
from ..video import VideoInfo
from .lenses import read_lenses
from .trajectory import Lenses, Poses

DEFAULT_FOV = 90.0
# How far a centre may be from the middle, as a share of the frame. Real lenses are off by up to about 3%.
_BOTH_OFF, _ONE_OFF, _IMPOSSIBLE = 0.03, 0.08, 0.2
_SAME_SHAPE, _STRETCHED = 1.03, 1.05


def parse_size(text: str | None) -> Size | None:
    """Read `--intrinsics-size`."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})[x×]([1-9][0-9]{0,5})", str(text).lower())):
        raise MemopsError(f"--intrinsics-size must be a width and a height, such as 518x392, not '{text}'")
    return int(match[2]), int(match[1])


@attrs.frozen(kw_only=True)
class LensOptions:
    """What the user says of the lens. Each field is the flag of that name."""

    intrinsics: Path | None = None
    intrinsics_size: Size | None = None
    fov: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.fov is not None and not 1 <= self.fov <= 179:
            raise MemopsError(f"--fov must be between 1 and 179 degrees, not {self.fov:g}")
        if self.fov is not None and self.intrinsics is not None:
            raise MemopsError("--fov and --intrinsics both give the lens. Give one of them.")
        if self.fov is not None and self.intrinsics_size is not None:
            raise MemopsError("--fov holds at any size. Leave out --intrinsics-size.")


def with_given_lenses(poses: Poses, options: LensOptions, size: Size, beside: Path | None = None) -> Poses:
    """Put `--intrinsics` or `--fov` in the place of the poses' lenses. With no lens at all, read the file `beside`."""
    path = options.intrinsics
    if (path or options.fov) and poses.distortion is not None and poses.distortion.any():
        log.info(f"note: {poses.lens_file}: its lens is replaced, and its distortion is not undone")
    if options.fov is not None:
        return attrs.evolve(poses, **dict.fromkeys(Lenses._fields))  # type: ignore[arg-type]
    if path is None and poses.intrinsics is None and beside is not None:
        log.info(f"note: the lens is read from {beside}")
        path = beside
    return poses if path is None else poses.with_lenses(read_lenses(path, options.intrinsics_size or size), path)


def is_sideways(size: Size, other: Size) -> bool:
    """Tell whether one is clearly tall and the other clearly wide."""
    shapes = sorted(height / width for height, width in (size, other))
    return shapes[0] < 1 / _STRETCHED and shapes[1] > _STRETCHED


def _at_own_size(lenses: np.ndarray, size: Size, path: Path | None) -> np.ndarray:
    """Check lenses [T, 4] that were taken to be in pixels of `size`. A centre is near the middle of its own frame.

    Rescale them if their centre is plainly that of the same frames at another size.
    """
    centre = np.median(lenses[:, 2:], axis=0)
    offset = centre - 0.5
    least_off = np.abs(offset).min() if offset[0] * offset[1] > 0 else 0
    if least_off <= _BOTH_OFF and np.abs(offset).max() <= _ONE_OFF:
        return lenses
    x, y = centre * size[::-1]
    found = f"{path}: the centre of its lens, ({x:g}, {y:g}), "
    if min(x, y) < 1:
        raise MemopsError(found + "is not inside the frame. Count it in pixels from the top left corner.")
    width, height = round(2 * x), round(2 * y)
    found += f"fits frames of {width}×{height}, and these are {size[1]}×{size[0]}."
    if least_off > _ONE_OFF and centre.max() / centre.min() < _SAME_SHAPE:
        log.warning(f"{found} It is scaled from that size to theirs. --intrinsics-size states another.")
        return lenses * np.tile([size[1] / width, size[0] / height], 2)
    doubt = f"{found} If it was found at that size, add --intrinsics-size {width}x{height}."
    if np.abs(offset).max() > _IMPOSSIBLE:
        raise MemopsError(doubt)
    log.warning(doubt)
    return lenses


def cropped_lenses(lenses: np.ndarray, narrowing: float) -> np.ndarray:
    """Crop the frames of lenses [T, 4] about their middle, to a shape `narrowing` times less wide for its height."""
    zoom = np.array([narrowing, 1] if narrowing > 1 else [1, 1 / narrowing])
    return np.hstack([lenses[:, :2] * zoom, (lenses[:, 2:] - 0.5) * zoom + 0.5])


def has_no_stated_size(poses: Poses, options: LensOptions) -> bool:
    """Tell whether the lenses were given in pixels that were taken to be the frames' own."""
    return poses.in_pixels is not None and poses.lens_sizes is None and options.intrinsics_size is None


def fitted(poses: Poses, options: LensOptions, info: VideoInfo, *, same_camera: bool) -> Poses:
    """Check the poses' lenses against the frames, and mend what is certain.

    A lens of another shape is right for stretched frames of the `same_camera`. For any other picture it is cropped.
    """
    assert poses.intrinsics is not None
    lenses, where = poses.intrinsics, poses.lens_file or "the path"
    if has_no_stated_size(poses, options):
        lenses = _at_own_size(lenses, info.size, poses.lens_file)
    shape = float(np.median(lenses[:, 1] / lenses[:, 0]))
    shown = float(Fraction(info.size[1], info.size[0]) * info.pixel_aspect)
    if 1 / _STRETCHED < shape / shown < _STRETCHED:
        return attrs.evolve(poses, intrinsics=lenses)
    found = f"{where}: its lens fits frames {shape:.2f} times as wide as high, and these are {shown:.2f}."
    if same_camera:
        log.warning(
            f"{found} That is right if they were stretched. If they were cropped, give their own --intrinsics or --fov."
        )
        return attrs.evolve(poses, intrinsics=lenses)
    log.warning(f"{found} Its view is cropped to their shape, so that pixels stay square. --fov gives another lens.")
    return attrs.evolve(poses, intrinsics=cropped_lenses(lenses, shape / shown), distortion=None)


def with_plain_lens(poses: Poses, fov: float, info: VideoInfo) -> Poses:
    """Give each pose a centred lens with this horizontal field of view."""
    return attrs.evolve(poses, intrinsics=np.tile(lens(fov, info.size, info.pixel_aspect), (len(poses.c2w), 1)))


def warn_of_no_lens(where: object, fov: float) -> None:
    log.warning(
        f"{where}: no intrinsics were given, so the view is taken to be {fov:g}° wide. Add --intrinsics or --fov."
    )
