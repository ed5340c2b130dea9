"""What `generate` is asked for, as a clip: where it starts, and the path that it takes from there."""

import math
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation
from torch import Tensor

from memops import Cameras, MemopsError
from memops.scale import usual_step

from ..datasets import records, steering, video
from ..datasets.clip import Clip, HeldFrames
from ..datasets.context_only import ContextOnly
from ..datasets.folder import one_clip
from ..datasets.formats import images, lens_choice
from ..datasets.formats.lens_choice import LensOptions
from ..datasets.formats.poses import PoseOptions, read_poses
from ..datasets.formats.trajectory import Poses, check_count
from ..datasets.habits import Habits
from ..datasets.steering import Pace
from ..datasets.worlds import clips as room
from ..datasets.worlds import walk
from ..importing.distortion import Undistortion
from ..planning.spec import Spec
from ..support.messages import log

_ROOM_PACE = Pace(step=walk.STEP, turn=walk.TURN, tilt=5.0, orbit=0.8)
_WALKING_PACE = Pace(step=0.0625, turn=0.7, tilt=0.7, orbit=4.0)
"""A guess at MIND's: 1.5 m a second at 24 frames a second."""
_WALKING_FPS = Fraction(24)


def _file(given: Any) -> Path | None:
    return Path(given).expanduser() if isinstance(given, str | Path) else None


@attrs.frozen(kw_only=True, eq=False)
class Journey:
    """Each field is the flag of that name. `harness.generate` says what else they take."""

    image: Any = None
    clip: str | Path | Clip | None = None
    keys: str | None = None
    path: Any = None
    absolute: bool = False
    idle: bool = False
    step: float | None = None
    turn: float | None = None
    orbit: float | None = None
    fov: float | None = None
    fps: float | None = None
    caption: str | None = None
    format: str | None = None
    axes: str | None = None
    world_to_camera: bool = False
    units: str | None = None
    camera_to_body: str | Path | None = None
    camera: str | None = None
    angles: str | None = None
    frames_per_pose: int | None = None
    intrinsics: str | Path | None = None
    intrinsics_size: str | None = None
    dry_run: bool = False

    def __attrs_post_init__(self) -> None:
        if (self.image is None) == (self.clip is None):
            raise MemopsError("generate starts from one --image or one --clip. Give one of them.")
        if self.keys is not None and self.path is not None:
            raise MemopsError("--keys and --path both say where to go. Give one of them.")
        if self.image is not None and not self.has_own_path:
            raise MemopsError('an image has no path of its own. Add --keys "w*8,left*24", or --path FILE.')
        if not self.path_file:
            self._refuse([name for name in attrs.fields_dict(PoseOptions) if name != "step"], "a --path file")
        if self.image is None:
            self._refuse(("intrinsics", "intrinsics_size"), "an --image: a clip has its lens in action.json")
        if self.path is None or self.clip is None:
            self._refuse(("absolute",), "a --path from a --clip")
        if not self.has_own_path:
            self._refuse(("idle", "step", "turn", "orbit", "fps"), "--keys or --path")
        if self.path is not None and not self.path_file:
            self._refuse(("step",), "--keys or a --path file")
        for name, most in (("step", math.inf), ("turn", 180), ("fov", 180), ("fps", 1000)):
            if (value := getattr(self, name)) is not None and not 0 < value < most:
                limit = "finite" if most == math.inf else f"under {most}"
                raise MemopsError(f"--{name} must be over 0 and {limit}, not {value}")
        if self.orbit is not None and not 0 <= self.orbit < math.inf:
            raise MemopsError(f"--orbit must be 0 or more metres, not {self.orbit}")

    def _refuse(self, names: Iterable[str], needed: str) -> None:
        for name in names:
            if getattr(self, name) is not attrs.fields_dict(Journey)[name].default:
                raise MemopsError(f"--{name.replace('_', '-')} is only for {needed}")

    @property
    def has_own_path(self) -> bool:
        return self.keys is not None or self.path is not None

    @property
    def path_file(self) -> Path | None:
        return _file(self.path)

    @property
    def pose_options(self) -> PoseOptions:
        fields = {name: getattr(self, name) for name in attrs.fields_dict(PoseOptions)}
        fields["camera_to_body"] = _file(self.camera_to_body)
        return PoseOptions(**fields)

    @property
    def lens_options(self) -> LensOptions:
        size = lens_choice.parse_size(self.intrinsics_size)
        return LensOptions(intrinsics=_file(self.intrinsics), intrinsics_size=size, fov=self.fov)

    @property
    def clip_folder(self) -> Path | None:
        if isinstance(self.clip, Clip):
            return self.clip.folder
        return None if self.clip is None else Path(self.clip).expanduser()


def image_pixels(image: Any) -> Tensor:
    """Read a file, a PIL image or an array as uint8 [H, W, 3]."""
    if isinstance(image, str | Path):
        if not (path := Path(image).expanduser()).is_file():
            raise MemopsError(f"{path}: no such file")
        return images.read(path)
    if isinstance(image, Image.Image):
        image = video.laid_over(np.array(ImageOps.exif_transpose(image).convert("RGBA")), video.WHITE)
    pixels = image.cpu() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    if pixels.dtype != torch.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise MemopsError(f"an image must be uint8 [H, W, 3], not {pixels.dtype} {list(pixels.shape)}")
    return pixels


def _start(journey: Journey, spec: Spec, habits: Habits) -> Clip:
    """The clip, or the image as a clip of one frame, seen from a level camera."""
    fov = journey.fov or spec.data.fov
    if isinstance(journey.clip, Clip):
        return journey.clip
    if journey.clip_folder is not None:
        return one_clip(journey.clip_folder, spec.perspective, fov, needs_mark=not journey.has_own_path)
    pixels = image_pixels(journey.image)
    camera = Cameras.from_c2w(np.eye(4)[None], records.lens(fov, (pixels.shape[0], pixels.shape[1])))
    fps = habits.fps or (_WALKING_FPS if spec.model.base else room.FPS)
    footage = HeldFrames(pixels[None], None, Fraction(fps).limit_denominator(1001))
    # The name seeds the noise, so it is not the file's.
    return Clip("image", footage, camera, torch.zeros(1, 4, dtype=torch.long, device="cpu"), mark=1)


def _usual_pace(spec: Spec, habits: Habits) -> Pace:
    return habits.pace(_WALKING_PACE if spec.model.base else _ROOM_PACE)


def _pace(journey: Journey, spec: Spec, start: Clip, habits: Habits) -> Pace:
    """Take the pace from the flags, the context, the model's training clips, or its preset, in that order."""
    usual = _usual_pace(spec, habits)
    if spec.perspective == "1st":
        usual = attrs.evolve(usual, orbit=0.0)
    pace = steering.pace_of(start.cameras.c2w[0, : start.mark].numpy(), start.actions[: start.mark].numpy(), usual)
    return Pace(
        step=journey.step or pace.step,
        turn=journey.turn or pace.turn,
        tilt=journey.turn or pace.tilt,
        orbit=pace.orbit if journey.orbit is None else journey.orbit,
    )


def _given_path(journey: Journey, start: Clip) -> Poses:
    """Read the path in metres. From an image, it has the lenses that the user or its file gives, if any."""
    size, lens = start.footage.info.size, None if journey.image is None else journey.lens_options
    if journey.path_file is not None:
        return read_poses(journey.path_file, journey.pose_options, size, lens, _file(journey.image))
    has_lenses = isinstance(journey.path, Cameras)
    cameras = journey.path if has_lenses else Cameras.from_c2w(journey.path)
    if len(cameras.c2w) != 1:
        raise MemopsError(f"a path is a batch of one, not {len(cameras.c2w)}")
    check_count(len(cameras), "path")
    lenses = cameras.intrinsics[0].detach().numpy() if has_lenses else None
    poses = Poses(c2w=cameras.c2w[0].detach().numpy(), intrinsics=lenses)
    return poses if lens is None else lens_choice.with_given_lenses(poses, lens, size)


def _through_lenses(start: Clip, path: Poses, journey: Journey) -> tuple[Clip, np.ndarray]:
    """Fit the path's lenses to the image that it starts from. Return the image, undistorted, and the lenses [T, 4]."""
    options, info = journey.lens_options, start.footage.info
    in_its_pixels = options.intrinsics is not None and lens_choice.has_no_stated_size(path, options)
    path = lens_choice.fitted(path, options, info, same_camera=in_its_pixels)
    assert path.intrinsics is not None
    if undistortion := Undistortion.of(path, info.size):
        log.info(f"note: {path.lens_file}: its lens has distortion, which is undone in the image")
        (pixels,) = undistortion.frames(start.pixels())
        return attrs.evolve(start, footage=HeldFrames(pixels[None], None, info.fps)), undistortion.intrinsics
    return start, path.intrinsics


def _continued(journey: Journey, spec: Spec, start: Clip, habits: Habits) -> Clip:
    context = start.cameras.take(slice(start.mark))
    seen, lenses = context.c2w[0].numpy(), context.intrinsics[0].numpy()
    pace, down = _pace(journey, spec, start, habits), steering.vertical(seen)
    if journey.keys is not None:
        codes = steering.parse_keys(journey.keys)
        ahead = steering.drive(seen[-1], codes, pace, down)
        path = Poses(c2w=np.concatenate([seen[-1:], ahead]))
        if journey.intrinsics is not None:
            path = lens_choice.with_given_lenses(path, journey.lens_options, start.footage.info.size)
        log.info(f"a key moves {pace.step:.3g} m or turns {pace.turn:.3g}° a frame; --step and --turn change that")
    else:
        path = _given_path(journey, start)
        ahead = path.c2w if journey.absolute else seen[-1] @ np.linalg.inv(path.c2w[0]) @ path.c2w[1:]
        if not len(ahead):
            raise MemopsError(
                f"{journey.path_file or 'path'}: has one pose, which is where it starts. Give at least two."
            )
        codes = steering.keys_along(np.concatenate([seen[-1:], ahead]), pace, down)
        if path.actions is not None:
            codes = path.actions[-len(ahead) :]

    # A clip knows its own lens. For an image, the path's is better than a default.
    if journey.image is not None and path.intrinsics is not None:
        start, lenses = _through_lenses(start, path, journey)
    else:
        if journey.image is not None and journey.path_file and journey.fov is None:
            lens_choice.warn_of_no_lens(journey.path_file, spec.data.fov)
        lenses = np.concatenate([lenses, np.repeat(lenses[-1:], len(ahead), axis=0)])
    known_codes = start.actions[: start.mark]
    never_keyed = start.mark > 1 and not known_codes.any() and not np.allclose(seen, seen[0])
    if journey.idle or never_keyed or not habits.keys:
        codes = np.zeros_like(codes)
    try:
        cameras = Cameras.from_c2w(np.concatenate([seen, ahead]), lenses)
    except MemopsError as error:
        raise MemopsError(f"{path.lens_file or journey.path_file or 'path'}: {error}") from None
    fps = Fraction(journey.fps).limit_denominator(1001) if journey.fps else start.fps
    footage = ContextOnly(start.footage, known=start.mark, length=len(cameras), fps=fps)
    actions = torch.cat([known_codes, torch.from_numpy(codes)])
    return Clip(start.name, footage, cameras, actions, start.mark, start.caption)


def as_clip(journey: Journey, spec: Spec, habits: Habits | None = None) -> Clip:
    """The context, and then a camera and keys for each frame to generate."""
    habits = habits or Habits()
    clip = _start(journey, spec, habits)
    if journey.has_own_path:
        clip = _continued(journey, spec, clip, habits)
    elif clip.mark >= len(clip):
        raise MemopsError(f"clip '{clip.name}' has no cameras after its mark. Add --keys or --path.")
    return attrs.evolve(clip, caption=journey.caption) if journey.caption else clip


def unit_of(clip: Clip, journey: Journey, spec: Spec, habits: Habits) -> float | None:
    """Find a metre's length for a model that scales poses to its pace, or None if it should measure that itself.

    After a context that stands still it would measure the path, and so undo any `--step`.
    """
    has_stated_pace = journey.keys is not None or journey.step is not None
    if not has_stated_pace or spec.model.pace is None or usual_step(clip.cameras.positions[0, : clip.mark].numpy()):
        return None
    return _usual_pace(spec, habits).step / spec.model.pace


def _way(amount: float, unit: str, positive: str, negative: str) -> str:
    amount = round(amount, 2)
    return f"{abs(amount):g}{unit} {negative if amount < 0 else positive}"


def describe_path(cameras: Cameras) -> str:
    """State a path's length, its turn, where it ends as seen from its first camera, and that camera's lens."""
    c2w = cameras.relative_to(cameras.take(slice(1))).c2w[0].numpy()
    views = Rotation.from_matrix(c2w[:, :3, :3])
    length = np.linalg.norm(np.diff(c2w[:, :3, 3], axis=0), axis=1).sum()
    turn = np.degrees((views[:-1].inv() * views[1:]).magnitude().sum()) if len(c2w) > 1 else 0
    right, down, ahead = c2w[-1, :3, 3]
    gaze_right, gaze_down, gaze_ahead = c2w[-1, :3, 2]
    yaw, pitch = np.degrees([np.arctan2(gaze_right, gaze_ahead), np.arcsin(np.clip(-gaze_down, -1, 1))])
    lens = cameras.intrinsics[0, 0].numpy()
    wide, high = np.degrees(np.arctan(lens[2:] / lens[:2]) + np.arctan((1 - lens[2:]) / lens[:2]))
    place = ", ".join(
        [_way(ahead, " m", "ahead", "back"), _way(right, " m", "right", "left"), _way(-down, " m", "up", "down")]
    )
    gaze = f"{_way(yaw, '°', 'right', 'left')} and {_way(pitch, '°', 'up', 'down')}"
    return (
        f"{len(c2w)} frames, which move {length:.3g} m and turn {turn:.0f}° in all. "
        f"The last is {place}, and looks {gaze}. "
        f"The lens is {wide:.0f}° wide and {high:.0f}° high: {lens.round(4).tolist()}"
    )
