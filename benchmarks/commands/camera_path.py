"""What `generate` is asked for, as a clip: where it starts, and the path that it takes from there."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from memops import Cameras, MemopsError
from memops.interfaces import Size

from ..datasets import records, steering, video
from ..datasets.clip import Clip, HeldFrames
from ..datasets.context_only import ContextOnly
from ..datasets.folder import one_clip
from ..datasets.formats import images
from ..datasets.formats.poses import FORMATS, PoseOptions, read_poses
from ..datasets.steering import Pace
from ..datasets.worlds import clips as room
from ..datasets.worlds import walk
from ..planning.spec import Spec
from ..support.messages import log

_ROOM_PACE = Pace(step=walk.STEP, turn=walk.TURN, tilt=5.0, orbit=0.8)
_WALKING_PACE = Pace(step=0.0625, turn=0.7, tilt=0.7, orbit=4.0)
"""A guess at MIND's: 1.5 m a second at 24 frames a second."""
_WALKING_FPS = Fraction(24)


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

    def __attrs_post_init__(self) -> None:
        if (self.image is None) == (self.clip is None):
            raise MemopsError("generate starts from one --image or one --clip. Give one of them.")
        if self.keys is not None and self.path is not None:
            raise MemopsError("--keys and --path both say where to go. Give one of them.")
        if self.image is not None and not self.has_own_path:
            raise MemopsError('an image has no path of its own. Add --keys "w*8,left*24", or --path FILE.')
        if self.path_file and self.format is None:
            raise MemopsError(f"{self.path}: say how to read it, with --format {'|'.join(FORMATS)}")
        if not self.path_file:
            self._refuse(("format", "axes", "world_to_camera", "units", "camera_to_body"), "a --path file")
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

    def _refuse(self, names: tuple[str, ...], needed: str) -> None:
        for name in names:
            if getattr(self, name) is not attrs.fields_dict(Journey)[name].default:
                raise MemopsError(f"--{name.replace('_', '-')} is only for {needed}")

    @property
    def has_own_path(self) -> bool:
        return self.keys is not None or self.path is not None

    @property
    def path_file(self) -> Path | None:
        return Path(self.path).expanduser() if isinstance(self.path, str | Path) else None

    @property
    def clip_folder(self) -> Path | None:
        if isinstance(self.clip, Clip):
            return self.clip.folder
        return None if self.clip is None else Path(self.clip).expanduser()


def _pixels(image: Any) -> Tensor:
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


def _start(journey: Journey, spec: Spec) -> Clip:
    """The clip, or the image as a clip of one frame, seen from a level camera."""
    fov = journey.fov or spec.data.fov
    if isinstance(journey.clip, Clip):
        return journey.clip
    if journey.clip_folder is not None:
        return one_clip(journey.clip_folder, spec.perspective, fov, needs_mark=not journey.has_own_path)
    pixels = _pixels(journey.image)
    camera = Cameras.from_c2w(np.eye(4)[None], records.lens(fov, (pixels.shape[0], pixels.shape[1])))
    footage = HeldFrames(pixels[None], None, _WALKING_FPS if spec.model.base else room.FPS)
    # The name seeds the noise, so it is not the file's.
    return Clip("image", footage, camera, torch.zeros(1, 4, dtype=torch.long, device="cpu"), mark=1)


def _pace(journey: Journey, spec: Spec, start: Clip) -> Pace:
    """As asked; or else as the keys moved in the context; or else as in the data that the preset is made for."""
    usual = _WALKING_PACE if spec.model.base else _ROOM_PACE
    if spec.perspective == "1st":
        usual = attrs.evolve(usual, orbit=0.0)
    pace = steering.pace_of(start.cameras.c2w[0, : start.mark].numpy(), start.actions[: start.mark].numpy(), usual)
    return Pace(
        step=journey.step or pace.step,
        turn=journey.turn or pace.turn,
        tilt=journey.turn or pace.tilt,
        orbit=pace.orbit if journey.orbit is None else journey.orbit,
    )


def _given_path(journey: Journey, size: Size) -> tuple[np.ndarray, np.ndarray | None]:
    """Its poses [T, 4, 4], and its lenses [T, 4] if it states any."""
    if journey.path_file is not None:
        fields = {name: getattr(journey, name) for name in attrs.fields_dict(PoseOptions)}
        fields["camera_to_body"] = journey.camera_to_body and Path(journey.camera_to_body).expanduser()
        poses = read_poses(journey.path_file, PoseOptions(**fields), size)
        return poses.c2w, poses.intrinsics
    has_lenses = isinstance(journey.path, Cameras)
    cameras = journey.path if has_lenses else Cameras.from_c2w(journey.path)
    if len(cameras.c2w) != 1:
        raise MemopsError(f"a path is a batch of one, not {len(cameras.c2w)}")
    return cameras.c2w[0].detach().numpy(), cameras.intrinsics[0].detach().numpy() if has_lenses else None


def _continued(journey: Journey, spec: Spec, start: Clip) -> Clip:
    context = start.cameras.take(slice(start.mark))
    seen, lenses = context.c2w[0].numpy(), context.intrinsics[0].numpy()
    pace, down = _pace(journey, spec, start), steering.vertical(seen)
    own_lenses = None
    if journey.keys is not None:
        codes = steering.parse_keys(journey.keys)
        ahead = steering.drive(seen[-1], codes, pace, down)
        log.info(f"a key moves {pace.step:.3g} m or turns {pace.turn:.3g}° a frame; --step and --turn change that")
    else:
        poses, own_lenses = _given_path(journey, start.footage.info.size)
        ahead = poses if journey.absolute else seen[-1] @ np.linalg.inv(poses[0]) @ poses[1:]
        if not len(ahead):
            raise MemopsError("the path has one pose, which is where it starts. Give at least two.")
        codes = steering.keys_along(np.concatenate([seen[-1:], ahead]), pace, down)

    # A clip knows its own lens. For an image, the path's is better than a default.
    if own_lenses is not None and journey.image is not None and journey.fov is None:
        lenses = own_lenses
    else:
        lenses = np.concatenate([lenses, np.repeat(lenses[-1:], len(ahead), axis=0)])
    known_codes = start.actions[: start.mark]
    never_keyed = start.mark > 1 and not known_codes.any() and not np.allclose(seen, seen[0])
    if journey.idle or never_keyed:
        codes = np.zeros_like(codes)
    cameras = Cameras.from_c2w(np.concatenate([seen, ahead]), lenses)
    fps = Fraction(journey.fps).limit_denominator(1001) if journey.fps else start.fps
    footage = ContextOnly(start.footage, known=start.mark, length=len(cameras), fps=fps)
    actions = torch.cat([known_codes, torch.from_numpy(codes)])
    return Clip(start.name, footage, cameras, actions, start.mark, start.caption)


def as_clip(journey: Journey, spec: Spec) -> Clip:
    """The context, and then a camera and keys for each frame to generate."""
    clip = _start(journey, spec)
    if journey.has_own_path:
        clip = _continued(journey, spec, clip)
    elif clip.mark >= len(clip):
        raise MemopsError(f"clip '{clip.name}' has no cameras after its mark. Add --keys or --path.")
    return attrs.evolve(clip, caption=journey.caption) if journey.caption else clip
