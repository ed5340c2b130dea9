"""The frames of an import, each with its camera."""

from collections.abc import Iterator
from fractions import Fraction

import attrs
import numpy as np
from torch import Tensor

from memops import Cameras, MemopsError

from ..datasets import video
from ..datasets.formats import images, lens_choice
from ..datasets.formats.poses import PoseFile, read_unscaled, scale_of, scaled
from ..datasets.formats.trajectory import Poses
from ..support.messages import log
from . import pairing
from .distortion import Undistortion
from .request import ImportRequest
from .sources import Source, open_source


@attrs.frozen(eq=False)
class PosedFrames:
    source: Source
    chosen: np.ndarray
    """The indices of the source's frames that have a camera."""
    cameras: Cameras
    scale: float
    """The metres in the pose file's unit."""
    format: str
    actions: np.ndarray | None
    """[T, 4], if the pose file has any."""
    undistortion: Undistortion | None

    def frames(self) -> Iterator[Tensor]:
        frames = self.source.frames(self.chosen)
        return self.undistortion.frames(frames) if self.undistortion else frames


def _oriented(source: Source, chosen: np.ndarray, poses: Poses, request: ImportRequest, file: PoseFile) -> Source:
    """The source with its images turned as the poses saw them. A lens that states its size can show which way."""
    files = source.images
    turned = files is not None and any(images.is_turned(files.files[frame]) for frame in chosen)
    size = source.keeping(chosen).info.size
    if poses.lens_sizes is not None and lens_choice.is_sideways(tuple(poses.lens_sizes[0]), size):
        if files is None or not turned or request.exif is not None:
            height, width = poses.lens_sizes[0]
            raise MemopsError(
                f"{poses.lens_file}: its camera is {width}×{height}, and the frames are {size[1]}×{size[0]}. "
                "Import the frames that it was solved on, turned the same way."
            )
        files = attrs.evolve(files, upright=not files.upright)
        source = attrs.evolve(source, info=files.info, images=files)
    if files is not None and turned and request.exif is None:
        found = f"{source.path}: the images have an EXIF orientation."
        if files.upright:
            log.warning(f"{found} They are turned upright. If the poses are for the stored pixels, add --exif ignore.")
        else:
            log.info(f"note: {found} It is ignored, as the tools of the {file.format} format do.")
    return source


def _with_lenses(poses: Poses, request: ImportRequest, file: PoseFile, info: video.VideoInfo) -> Poses:
    if poses.intrinsics is not None:
        return lens_choice.fitted(poses, request.lens_options, info, same_camera=True)
    if (fov := request.fov or file.rules.fov) is None:
        lens_choice.warn_of_no_lens(request.source, fov := lens_choice.DEFAULT_FOV)
    return lens_choice.with_plain_lens(poses, fov, info)


def pose_frames(request: ImportRequest) -> PosedFrames:
    file = PoseFile.open(request.poses, request.pose_options)
    upright = not file.rules.stored_pixels if request.exif is None else request.exif == "obey"
    source = open_source(request.source, Fraction(request.fps), upright, request.background or video.WHITE)

    poses = read_unscaled(file, source.info.size, request.lens_options, source.path)
    if request.in_order:
        poses = attrs.evolve(poses, names=None, times=None, numbers=None)
    chosen, poses = pairing.pair(source, poses, file.path, request.start_time, file.rules.video_clock)
    if len(chosen) < 2:
        raise MemopsError(f"{request.source}: a clip needs at least 2 frames with a pose, and it has {len(chosen)}")

    source = _oriented(source, chosen, poses, request, file)
    info = source.keeping(chosen).info
    poses = _with_lenses(poses, request, file, info)
    if undistortion := Undistortion.of(poses, info.size):
        log.info(f"note: {poses.lens_file}: its lens has distortion, which is undone in the frames")
    scale = scale_of(poses, file)
    try:
        cameras = Cameras.from_c2w(scaled(poses, scale).c2w, (undistortion or poses).intrinsics)
    except MemopsError as error:
        raise MemopsError(f"{poses.lens_file or file.path}: {error}") from None
    return PosedFrames(source, chosen, cameras, scale, file.format, poses.actions, undistortion)
