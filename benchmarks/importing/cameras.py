"""The frames of an import, each with its camera."""

from fractions import Fraction

import attrs
import numpy as np

from memops import Cameras, MemopsError

from ..datasets import video
from ..datasets.formats import images, lenses
from ..datasets.formats.poses import Poses, read_unscaled, scale_of, scaled
from ..datasets.records import lens
from ..support.messages import log
from . import pairing
from .request import ImportRequest
from .sources import Source, open_source

_DEFAULT_FOV = 90.0


@attrs.frozen(eq=False)
class PosedFrames:
    source: Source
    chosen: np.ndarray
    """The indices of the source's frames that have a camera."""
    cameras: Cameras
    scale: float
    """The metres in the pose file's unit."""


def _with_given_lenses(poses: Poses, request: ImportRequest, source: Source) -> Poses:
    """`--intrinsics` and `--fov` take the place of the pose file's own lenses."""
    if request.fov is not None:
        return attrs.evolve(poses, intrinsics=None, lens_sizes=None)
    if request.intrinsics is None:
        return poses
    given = lenses.read_intrinsics(request.intrinsics, request.intrinsics_size or source.info.size)
    if len(given) not in (1, len(poses.c2w)):
        raise MemopsError(f"{request.intrinsics}: has {len(given)} lenses, and there are {len(poses.c2w)} poses")
    return attrs.evolve(poses, intrinsics=np.broadcast_to(given, (len(poses.c2w), 4)).copy(), lens_sizes=None)


def _oriented(source: Source, chosen: np.ndarray, poses: Poses, request: ImportRequest) -> Source:
    """The source with its images turned as the poses saw them. A lens that states its size can show which way."""
    files = source.images
    turned = files is not None and any(images.is_turned(files.files[frame]) for frame in chosen)
    size = source.keeping(chosen).info.size
    if poses.lens_sizes is not None and lenses.is_sideways(tuple(poses.lens_sizes[0]), size):
        if files is None or not turned or request.exif is not None:
            height, width = poses.lens_sizes[0]
            raise MemopsError(
                f"{request.poses}: its camera is {width}×{height}, and the frames are {size[1]}×{size[0]}. "
                "Import the frames that it was solved on, turned the same way."
            )
        files = attrs.evolve(files, upright=not files.upright)
        source = attrs.evolve(source, info=files.info, images=files)
    if files is not None and turned and request.exif is None:
        if files.upright:
            done = "They are turned upright. If the poses are for the stored pixels, add --exif ignore."
        else:
            done = f"It is ignored, as the tools of the {request.pose_options.format} format do."
        log.info(
            f"{'warning' if files.upright else 'note'}: {source.path}: the images have an EXIF orientation. {done}"
        )
    return source


def _intrinsics(poses: Poses, request: ImportRequest, info: video.VideoInfo) -> np.ndarray:
    """Normalised: [4], or [T, 4]."""
    if poses.intrinsics is None:
        fov = request.fov or request.pose_options.rules.fov
        if fov is None:
            log.warning(
                f"{request.source}: no intrinsics were given, so the view is taken to be "
                f"{_DEFAULT_FOV:g}° wide. Add --intrinsics or --fov."
            )
        return np.array(lens(fov or _DEFAULT_FOV, info.size, info.pixel_aspect))
    path = request.intrinsics or request.poses
    doubt = None
    if poses.lens_sizes is None and request.intrinsics_size is None:
        doubt = lenses.doubt_of_centre(poses.intrinsics, info.size, path)
    if doubt := doubt or lenses.doubt_of_shape(poses.intrinsics, info.size, info.pixel_aspect, path):
        log.warning(f"{doubt}")
    return poses.intrinsics


def pose_frames(request: ImportRequest) -> PosedFrames:
    options = request.pose_options
    upright = not options.rules.stored_pixels if request.exif is None else request.exif == "obey"
    source = open_source(request.source, Fraction(request.fps), upright, request.background or video.WHITE)

    poses = read_unscaled(request.poses, options, request.intrinsics_size or source.info.size)
    poses = _with_given_lenses(poses, request, source)
    chosen, poses = pairing.pair(source, poses, request.poses, request.start_time, options.rules.video_clock)
    if len(chosen) < 2:
        raise MemopsError(f"{request.source}: a clip needs at least 2 frames with a pose, and it has {len(chosen)}")

    source = _oriented(source, chosen, poses, request)
    intrinsics = _intrinsics(poses, request, source.keeping(chosen).info)
    scale = scale_of(poses, options, request.poses)
    try:
        cameras = Cameras.from_c2w(scaled(poses, scale).c2w, intrinsics)
    except MemopsError as error:
        raise MemopsError(f"{request.intrinsics or request.poses}: {error}") from None
    return PosedFrames(source, chosen, cameras, scale)
