"""MIND's own mirror test: a flat folder of first frames, and of paths that go out and come back."""

from fractions import Fraction
from pathlib import Path

from memops import Cameras, MemopsError
from memops.files.storage import read_json
from memops.interfaces import Size

from ..support.faults import Faults
from ..support.messages import log
from . import layout, records
from .clip import Clip
from .context_only import ContextOnly
from .formats import images

_FPS = Fraction(24)
_ASTRAY = 0.25
"""The share of its reach by which a path's way back may miss its way out."""
_NEGLIGIBLE = 0.01
_WITHOUT_IT = "To run without the mirror test, add --set data.tests=mem_test,action_space_test."


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its images and its paths."""
    return images.find(folder), [path for path in layout.visible(folder) if path.suffix.lower() == ".json"]


def _retraces(cameras: Cameras) -> bool:
    for values in (cameras.positions[0], cameras.rotations[0].flatten(1)):
        reach = (values - values[0]).norm(dim=1).max()
        if (values - values.flip(0)).norm(dim=1).max() > _ASTRAY * reach + _NEGLIGIBLE:
            return False
    return True


def _read_path(path: Path, perspective: str, fov: float, size: Size) -> records.Records:
    """Every record is generated, so a `mark_time` means nothing here."""
    fields = {key: value for key, value in read_json(path).items() if key.strip().lower() != "mark_time"}
    try:
        found = records.parse_records(fields, perspective, records.lens(fov, size), needs_mark=False)
    except MemopsError as error:
        raise MemopsError(f"{path}: {error}") from None
    if len(found.cameras) < 2:
        raise MemopsError(f"{path}: has one record, and a mirror path goes out and comes back")
    if not _retraces(found.cameras):
        log.warning(f"{path}: does not come back the way it went, so even a perfect model's halves would differ")
    return found


def _clip(image: Path, footage: images.ImageFiles, path: Path, route: records.Records) -> Clip:
    """The image stands at the first record's pose, and each record gets a frame."""
    count = len(route.cameras)
    # MIND's evaluator refuses an odd number of frames, so such a path pauses at its turning point.
    outward, back = range((count + 1) // 2), range(count // 2, count)
    order = [0, *outward, *back]
    actions = route.actions[order]
    actions[0] = 0
    if count % 2:
        actions[1 + len(outward)] = 0
    cameras = route.cameras.take(order)
    return Clip(
        name=f"{image.stem}/path-{path.stem.removeprefix('-')}",
        footage=ContextOnly(footage, known=1, length=len(order), fps=_FPS),
        cameras=Cameras.from_c2w(cameras.c2w, cameras.intrinsics),
        actions=actions,
        mark=1,
        caption=route.caption,
        folder=image.parent,
    )


def read_clips(folder: Path, perspective: str, fov: float) -> list[Clip]:
    """A clip for each image and path, named IMAGE/path-PATH.

    The layout comes from a fork's notes on the real data (`src/utils/mirror_test_utils.py` at ffeb0b4), since MIND's
    own README and evaluator (CSU-JPG/MIND at 8f9c59c) describe only the predictions. We assume that a path has poses as
    `action.json` does, and that the image stands at the first. Each record gets one frame, whatever the horizon. The
    evaluator refuses an odd number of frames, so a path of 47 pauses for one at its turning point.
    """
    pictures, paths = contents(folder)
    if not pictures or not paths:
        raise MemopsError(f"{folder}: expected images such as data-25.png, and paths such as -w.json. {_WITHOUT_IT}")
    clips, faults = [], Faults()
    routes: dict[tuple[Path, Size], records.Records] = {}
    for image in pictures:
        footage = images.ImageFiles([image])
        for path in paths:
            with faults.caught():
                size = footage.info.size
                if (path, size) not in routes:
                    routes[path, size] = _read_path(path, perspective, fov, size)
                clips.append(_clip(image, footage, path, routes[path, size]))
    if faults:
        faults[-1] += f". {_WITHOUT_IT}"
    faults.check()
    return clips
