"""The formats of poses, what each fixes, and what it leaves for the user to say."""

import logging
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError
from memops.errors import suggest
from memops.interfaces import Size

from ...support.messages import log
from . import units
from .colmap import read_colmap
from .matrices import read_matrices
from .quaternions import read_tartanair, read_tum
from .realestate10k import read_realestate10k
from .trajectory import AXES, Convention, Poses
from .transforms import read_transforms

_STEP_OFFER = "--step METRES scales the clip by its typical step: about 0.05 for a walk."


@attrs.frozen(kw_only=True)
class Format:
    read: Callable[[Path, Convention, Size], Poses]
    """From the file, its convention and the frames' size."""
    axes: str | None
    """None if the user must say."""
    other_axes: bool = False
    """Whether some tools write it with other axes."""
    world_to_camera: bool | None
    """None if the user may say."""
    unit: float | None
    """The metres in its unit. None if the user must say."""
    scale_free: bool = False
    """Whether it is found from the images alone, which cannot tell a room from a model of it."""
    fov: float | None = None
    """The horizontal field of view in degrees, if it never changes."""
    stored_pixels: bool = False
    """Whether its tools take an image's pixels as they are stored, whatever its EXIF orientation."""
    video_clock: bool = False
    """Whether its times count from the start of the whole video."""


FORMATS = {
    "matrices": Format(read=read_matrices, axes=None, other_axes=True, world_to_camera=None, unit=None),
    "tum": Format(read=read_tum, axes="opencv", other_axes=True, world_to_camera=False, unit=1.0),
    "colmap": Format(
        read=read_colmap, axes="opencv", world_to_camera=True, unit=None, scale_free=True, stored_pixels=True
    ),
    "transforms": Format(
        read=read_transforms, axes="opengl", world_to_camera=False, unit=None, scale_free=True, stored_pixels=True
    ),
    "realestate10k": Format(
        read=read_realestate10k, axes="opencv", world_to_camera=True, unit=1.0, scale_free=True, video_clock=True
    ),
    "tartanair": Format(read=read_tartanair, axes="ned", world_to_camera=False, unit=1.0, fov=90.0),
}


@attrs.frozen(kw_only=True)
class PoseOptions:
    """What the user says of a pose file. Each field is the flag of that name."""

    format: str
    axes: str | None = None
    world_to_camera: bool = False
    units: str | None = None
    step: float | None = None
    camera_to_body: Path | None = None

    def __attrs_post_init__(self) -> None:
        if self.format not in FORMATS:
            raise MemopsError(f"there is no pose format '{self.format}'. {suggest(self.format, FORMATS)}")
        self._check_convention()
        self._check_scale()

    @property
    def rules(self) -> Format:
        return FORMATS[self.format]

    def _check_convention(self) -> None:
        rules, subject = self.rules, f"the {self.format} format"
        if self.axes is not None and self.axes not in AXES:
            raise MemopsError(f"there are no axes '{self.axes}'. {suggest(self.axes, AXES)}")
        if self.axes is None and rules.axes is None:
            raise MemopsError(f"{subject} does not say which way its axes point. Add --axes {'|'.join(AXES)}.")
        if self.axes not in (None, rules.axes) and not rules.other_axes:
            raise MemopsError(f"{subject} always has the axes '{rules.axes}'. Leave out --axes.")
        if self.world_to_camera and rules.world_to_camera is False:
            raise MemopsError(f"{subject} is always camera-to-world. Leave out --world-to-camera.")

    def _check_scale(self) -> None:
        if self.units is not None and self.step is not None:
            raise MemopsError("--units and --step both set the scale. Give one of them.")
        if self.units is not None:
            units.metres(self.units, "--units")
        elif self.step is not None:
            units.metres(str(self.step), "--step")
        elif self.rules.unit is None:
            lack = "has no metric scale" if self.rules.scale_free else "does not fix a unit"
            raise MemopsError(
                f"the {self.format} format {lack}. Add --units m, cm, mm, or the metres in one unit. "
                f"If that is unknown, {_STEP_OFFER}"
            )


def _convention(options: PoseOptions, size: Size) -> Convention:
    camera_to_body = None
    if options.camera_to_body is not None:
        found = read_matrices(options.camera_to_body, Convention(), size).c2w
        if len(found) != 1:
            raise MemopsError(f"{options.camera_to_body}: has {len(found)} matrices, not one")
        camera_to_body = found[0]
    return Convention(
        axes=options.axes or options.rules.axes or "opencv",
        world_to_camera=options.rules.world_to_camera or options.world_to_camera,
        camera_to_body=camera_to_body,
    )


def read_unscaled(path: Path, options: PoseOptions, size: Size) -> Poses:
    """The poses in the file's own unit, for frames of `size`."""
    poses = options.rules.read(path, _convention(options, size), size)
    for warning in poses.warnings:
        log.warning(f"{path}: {warning}")
    return poses


def scale_of(poses: Poses, options: PoseOptions, path: Path) -> float:
    """The metres in the unit of these poses, one for each frame."""
    step = units.typical_step(poses.c2w)
    if options.step is not None:
        if not step:
            raise MemopsError(f"{path}: the camera never moves, so --step cannot scale it. Give --units.")
        return options.step / step
    given = None if options.units is None else units.metres(options.units, "--units")
    if given and poses.unit and given != poses.unit:
        raise MemopsError(f"{path}: its header gives a unit of {poses.unit:g} m, and --units gives {given:g} m")
    scale = given or poses.unit or options.rules.unit
    assert scale is not None
    if options.rules.scale_free:
        log.log(
            logging.INFO if given else logging.WARNING,
            f"{'note: ' if given else ''}{path}: the {options.format} format has no metric scale. As read, the "
            f"camera typically moves {step * scale:.2g} m a frame. If that is unlikely, {_STEP_OFFER}",
        )
    return scale


def scaled(poses: Poses, scale: float) -> Poses:
    c2w = poses.c2w.copy()
    c2w[:, :3, 3] *= scale
    return attrs.evolve(poses, c2w=c2w, unit=1.0)


def read_poses(path: Path, options: PoseOptions, size: Size) -> Poses:
    """A path that has no frames to be paired with, in metres."""
    poses = read_unscaled(path, options, size)
    if poses.tracked is not None and not poses.tracked.all():
        raise MemopsError(f"{path}: frame {np.argmin(poses.tracked)} has no finite pose")
    return scaled(poses, scale_of(poses, options, path))
