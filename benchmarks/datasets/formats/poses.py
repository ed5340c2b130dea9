"""The one way in for a file of poses: the user's options, the format's reader, the lens and the scale."""

import logging
from pathlib import Path

import attrs
import numpy as np

from memops import MemopsError
from memops.errors import suggest
from memops.interfaces import Size

from ...support.messages import log
from . import documents, units
from .euler import ANGLES
from .known import FORMATS, Format, identified, located
from .lens_choice import LensOptions, with_given_lenses
from .matrices import read_matrices
from .order import in_any_case
from .trajectory import AXES, Poses, Reading, check_count, interpolated, rigid

_SENSOR = "sensor.yaml"
_NO_MOUNT = "identity"
_PICKLES = (".pt", ".pth", ".pkl", ".pickle")
_STEP_OFFER = "--step METRES scales the clip by its typical step: about 0.05 for a walk."


@attrs.frozen(kw_only=True)
class PoseOptions:
    """What the user says of a pose file. Each field is the flag of that name."""

    format: str | None = None
    axes: str | None = None
    world_to_camera: bool = False
    units: str | None = None
    step: float | None = None
    camera_to_body: Path | None = None
    camera: str | None = None
    angles: str | None = None
    frames_per_pose: int | None = None

    def __attrs_post_init__(self) -> None:
        for flag, choices in (("format", FORMATS), ("axes", AXES), ("angles", ANGLES)):
            if (value := getattr(self, flag)) not in (None, *choices):
                raise MemopsError(f"--{flag} cannot be '{value}'. {suggest(value, choices)}")
        if self.units is not None and self.step is not None:
            raise MemopsError("--units and --step both set the scale. Give one of them.")
        if self.units is not None:
            units.metres(self.units, "--units")
        if self.step is not None:
            units.metres(str(self.step), "--step")
        if self.frames_per_pose is not None and self.frames_per_pose < 1:
            raise MemopsError(f"--frames-per-pose must be 1 or more, not {self.frames_per_pose}")


@attrs.frozen
class PoseFile:
    """A file or folder of poses whose format is known, with options that settle all that the format leaves open."""

    path: Path
    format: str
    options: PoseOptions

    @classmethod
    def open(cls, path: Path, options: PoseOptions) -> "PoseFile":
        if not path.exists():
            raise MemopsError(f"{path}: no such file or folder")
        if path.suffix.lower() in _PICKLES:
            raise MemopsError(f"{path}: is a pickle, which can run code. Save its poses with numpy.save.")
        path = located(path, options.format)
        name = identified(path, options.format, options.camera and options.camera.lower())
        if name is None:
            raise MemopsError(f"{path}: say how to read it, with --format {'|'.join(FORMATS)}")
        if name != options.format:
            log.info(f"note: {path}: is read in the {name} format")
        return cls(path, name, options)

    def __attrs_post_init__(self) -> None:
        rules, options, subject = self.rules, self.options, f"{self.path}: the {self.format} format"
        if options.axes is None and rules.axes is None:
            raise MemopsError(f"{subject} does not say which way its axes point. Add --axes {'|'.join(AXES)}.")
        if options.axes not in (None, rules.axes) and not rules.other_axes:
            raise MemopsError(f"{subject} always has the axes '{rules.axes}'. Leave out --axes.")
        if options.world_to_camera and rules.world_to_camera is False:
            raise MemopsError(f"{subject} is always camera-to-world. Leave out --world-to-camera.")
        if options.units and not rules.other_units and units.metres(options.units, "--units") != rules.unit:
            raise MemopsError(f"{subject} always has a unit of {rules.unit:g} m. Leave out --units.")
        if options.units is None and options.step is None and rules.unit is None:
            lack = "has no metric scale" if rules.scale_free else "does not fix a unit"
            raise MemopsError(
                f"{subject} {lack}. Add --units m, cm, mm, or the metres in one unit. If that is unknown, {_STEP_OFFER}"
            )

    @property
    def rules(self) -> Format:
        return FORMATS[self.format]

    @property
    def axes(self) -> str:
        return self.options.axes or self.rules.axes or "opencv"


def _sensor_beside(footage: Path | None) -> Path | None:
    """Find EuRoC's description of a camera, which lies beside the folder of its images."""
    if footage is None:
        return None
    folder = footage.resolve() if footage.is_dir() else footage.resolve().parent
    return next(
        (path for path in map(in_any_case, (folder / _SENSOR, folder.parent / _SENSOR)) if path.is_file()), None
    )


def _to_body(path: Path) -> np.ndarray:
    """Read the matrix [4, 4] from a sensor to the body that carries it."""
    if documents.is_document(path) and "t_bs" in (shared := documents.read_document(path).shared):
        (values,) = documents.Document(path, {}, [shared]).column("t_bs", (4, 4), (16,))
        return rigid(values.reshape(1, 4, 4), path)[0]
    found = read_matrices(path, Reading()).c2w
    if len(found) != 1:
        raise MemopsError(f"{path}: has {len(found)} matrices, not one")
    return found[0]


def _mounted(poses: Poses, file: PoseFile, sensor: Path | None) -> Poses:
    """Turn a body's poses into those of the camera that it carries."""
    given = file.options.camera_to_body
    if str(given) == _NO_MOUNT or not (given or poses.of_body):
        return poses
    if not (path := given or sensor):
        raise MemopsError(
            f"{file.path}: its header is EuRoC's, whose poses are the body's and not the camera's, and no {_SENSOR} is "
            f"beside the images. Add --camera-to-body with the camera's {_SENSOR} or a 4×4 matrix, or '{_NO_MOUNT}'."
        )
    mount, tracker = _to_body(path), in_any_case(file.path.with_name(_SENSOR))
    if documents.is_document(path) and tracker.is_file() and not tracker.samefile(path):
        mount = np.linalg.inv(_to_body(tracker)) @ mount  # a motion capture's marker is not at the body's origin
    _, camera_axes = AXES[file.axes]
    return attrs.evolve(poses, c2w=poses.c2w @ camera_axes @ mount @ camera_axes.T)


def _filled_in(poses: Poses, file: PoseFile) -> Poses:
    """Interpolate a pose for each frame, where the file has one for every few."""
    every = file.options.frames_per_pose
    if every is None and file.rules.remark:
        log.info(f"note: {file.path}: {file.rules.remark}")
    if len(poses.c2w) < 2 or not (every or poses.sparse):
        return poses
    knots = np.arange(len(poses.c2w)) * float(every) if every else poses.numbers
    assert knots is not None
    check_count(int(knots[-1] - knots[0]) + 1, file.path)
    frames = np.arange(knots[0], knots[-1] + 1)
    return attrs.evolve(interpolated(poses, knots, frames), numbers=frames, names=None, times=None)


def read_unscaled(
    file: PoseFile, size: Size, lens: LensOptions | None, footage: Path | None, *, is_path: bool = False
) -> Poses:
    """Read the poses in the file's own unit, with their lenses, for the frames of `size` in `footage`.

    With no `lens`, no other file is read for one. `is_path` says that each pose is to become a frame.
    """
    options, sensor = file.options, _sensor_beside(footage)
    reading = Reading(
        size=(lens and lens.intrinsics_size) or size,
        axes=file.axes,
        world_to_camera=file.rules.world_to_camera or options.world_to_camera,
        camera=options.camera and options.camera.lower(),
        angles=options.angles,
        is_path=is_path,
    )
    poses = file.rules.read(file.path, reading)
    if is_path:
        check_count(len(poses.c2w), file.path)
    if lens is not None:
        twin = in_any_case(file.path.parent / "intrinsics.npy")  # as LingBot-World and SpatialVID keep it
        beside = twin if file.path.name.lower() == "poses.npy" and twin.is_file() else sensor
        poses = with_given_lenses(poses, lens, size, beside)
    return _filled_in(_mounted(poses, file, sensor), file)


def scale_of(poses: Poses, file: PoseFile) -> float:
    """Find the metres in the unit of these poses, one for each frame."""
    path, options = file.path, file.options
    step = units.typical_step(poses.c2w)
    if options.step is not None:
        if not step:
            raise MemopsError(f"{path}: the camera never moves, so --step cannot scale it. Give --units.")
        return options.step / step
    given = None if options.units is None else units.metres(options.units, "--units")
    if given and poses.unit and given != poses.unit:
        raise MemopsError(f"{path}: its header gives a unit of {poses.unit:g} m, and --units gives {given:g} m")
    scale = given or poses.unit or file.rules.unit
    assert scale is not None
    if file.rules.scale_free:
        log.log(
            logging.INFO if given else logging.WARNING,
            f"{'note: ' if given else ''}{path}: the {file.format} format has no metric scale. As read, the "
            f"camera typically moves {step * scale:.2g} m a frame. If that is unlikely, {_STEP_OFFER}",
        )
    return scale


def scaled(poses: Poses, scale: float) -> Poses:
    c2w = poses.c2w.copy()
    c2w[:, :3, 3] *= scale
    return attrs.evolve(poses, c2w=c2w, unit=1.0)


def read_poses(
    path: Path, options: PoseOptions, size: Size, lens: LensOptions | None = None, image: Path | None = None
) -> Poses:
    """Read a path, in metres, that starts from an `image` of `size` and has no other frames to be paired with."""
    file = PoseFile.open(path, options)
    poses = read_unscaled(file, size, lens, image, is_path=True)
    if poses.tracked is not None and not poses.tracked.all():
        raise MemopsError(f"{path}: frame {np.argmin(poses.tracked)} has no finite pose")
    return scaled(poses, scale_of(poses, file))
