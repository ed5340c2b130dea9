"""The formats of poses: what each fixes, what it leaves for the user to say, and how a file shows which it is."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs

from . import arrays
from .colmap import read_colmap
from .documents import is_document, read_document
from .euler import read_context_as_memory, read_mind
from .matrices import read_json, read_llff, read_matrices, read_worldplay
from .order import in_any_case
from .quaternions import FRAME_NUMBERS, read_spatialvid, read_tum, read_untimed
from .realestate10k import read_realestate10k
from .trajectory import Poses, Reading


@attrs.frozen(kw_only=True)
class Format:
    read: Callable[[Path, Reading], Poses]
    axes: str | None
    """None if the user must say."""
    other_axes: bool = False
    """Whether some tools write it with other axes."""
    world_to_camera: bool | None = False
    """None if the user may say."""
    unit: float | None = None
    """The metres in its unit. None if the user must say."""
    other_units: bool = True
    """Whether some tools write it in other units."""
    scale_free: bool = False
    """Whether it is found from the images alone, which cannot tell a room from a model of it."""
    fov: float | None = None
    """The horizontal field of view in degrees, if it never changes."""
    stored_pixels: bool = False
    """Whether its tools take an image's pixels as they are stored, whatever its EXIF orientation."""
    video_clock: bool = False
    """Whether its times count from the start of the whole video."""
    keys: set[str] = attrs.field(factory=set)
    """The keys that show a JSON file to be in this format: those of its first record, and the one above the records."""
    remark: str | None = None


_from_images = partial(Format, scale_free=True, stored_pixels=True)
_from_unreal = partial(Format, axes="unreal", unit=0.01, other_units=False)
FORMATS = {
    "matrices": Format(read=read_matrices, axes=None, other_axes=True, world_to_camera=None),
    "tum": Format(read=read_tum, axes="opencv", other_axes=True, unit=1.0),
    "colmap": _from_images(read=read_colmap, axes="opencv", world_to_camera=True),
    "transforms": _from_images(read=partial(read_json, key="transform_matrix"), axes="opengl"),
    "llff": _from_images(read=read_llff, axes="opengl"),
    "realestate10k": Format(
        read=read_realestate10k, axes="opencv", world_to_camera=True, unit=1.0, scale_free=True, video_clock=True
    ),
    "tartanair": Format(read=read_untimed, axes="ned", unit=1.0, fov=90.0),
    "spatialvid": Format(read=read_spatialvid, axes="opencv", world_to_camera=True, unit=1.0),
    "nerfstudio": _from_images(read=read_json, axes="opengl", keys={"camera_path", "camera_to_world"}),
    "worldplay": Format(
        read=read_worldplay,
        axes="opencv",
        other_axes=True,
        world_to_camera=None,
        unit=1.0,
        keys={"extrinsic", "k"},
        remark="HY-WorldPlay makes 4 frames of each pose. For its pace, add --frames-per-pose 4.",
    ),
    "recammaster": _from_unreal(read=read_json, keys={"cam01"}),
    "context-as-memory": _from_unreal(read=read_context_as_memory, keys={"cinecameraactor", "rotation"}),
    "mind": _from_unreal(read=read_mind, keys={"actor_pos"}),
}
_USUAL_FILES = ("transforms.json", "poses.npy", "poses_bounds.npy", "action.json")


def located(path: Path, stated: str | None) -> Path:
    """Find the file of poses in a scene's folder. Return `path` if it has none, or if it is no folder."""
    found = [file for name in _USUAL_FILES if (file := in_any_case(path / name)).is_file()]
    if stated == "matrices":  # a folder with a file a frame may lie beside other tools' files
        found = [file for file in found if file.name.lower() == "poses.npy"]
    return found[0] if found and stated != "colmap" else path


def identified(path: Path, stated: str | None, camera: str | None) -> str | None:
    """Name a file's format: the one that its layout proves, or else the `stated` one."""
    if is_document(path):
        document = read_document(path, camera)
        for name, rules in FORMATS.items():
            if rules.keys and rules.keys <= {document.holder, *document.first}:
                return name
        return stated or ("transforms" if "transform_matrix" in document.first else "matrices")
    if path.suffix.lower() == ".npy" and (rows := arrays.read_arrays(path).get("")) is not None:
        if rows.shape[1:] == (17,) and (rows[0, 4:15:5] > 1).all():
            return "llff"
        if rows.shape[1:] == (7,) and in_any_case(path.with_name(FRAME_NUMBERS)).is_file():
            return "spatialvid"
    return stated
