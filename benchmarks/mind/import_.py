"""Turn a video or a folder of images, with poses, into a clip; or a folder of them into clips."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

import attrs
from PIL import ImageColor

from memops.interfaces import Size

from ..datasets import layout, video
from ..datasets.formats.poses import FORMATS, PoseOptions
from ..datasets.formats.trajectory import AXES
from ..importing import batch
from ..importing.depth_maps import DepthUnit
from ..importing.one_clip import Imported, import_clip
from ..importing.request import BOTH, SPLITS, ImportRequest
from ..support.messages import log
from . import flags


def _size(text: str) -> Size:
    if not (match := re.fullmatch(r"([1-9][0-9]*)[x×]([1-9][0-9]*)", text.lower())):
        raise ArgumentTypeError(f"expected a width and a height, such as 518x392, not '{text}'")
    return int(match[2]), int(match[1])


def _colour(text: str) -> video.Colour:
    try:
        red, green, blue, *_ = ImageColor.getrgb(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a colour such as black or #808080, not '{text}'") from None
    return red, green, blue


def add_pose_flags(parser: ArgumentParser, required: bool) -> None:
    """The flags that say how to read a pose file."""
    add = parser.add_argument
    add("--format", choices=list(FORMATS), required=required, help="of the poses")
    add("--axes", choices=list(AXES), help="the camera's axes; matrices need this")
    add("--world-to-camera", action="store_true", help="the matrices are not camera-to-world")
    add("--units", help="of the poses: m, cm, mm, or the metres in one unit")
    add("--step", type=float, metavar="METRES", help="for poses with no metric scale: the typical move a frame")
    add("--camera-to-body", type=flags.path, metavar="FILE", help="a 4×4 matrix, if the poses are a robot's or a rig's")


def pose_options(args: Namespace) -> PoseOptions:
    return PoseOptions(**{name: getattr(args, name) for name in attrs.fields_dict(PoseOptions)})


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=flags.path, help="a video, a folder of images, a folder of either, or a path with {clip} in it")
    add("--poses", type=flags.path, required=True, metavar="FILE|DIR")
    add_pose_flags(parser, required=True)
    add("--start-time", type=float, metavar="SECONDS", help="the first frame's time in the log of poses")
    lens = parser.add_mutually_exclusive_group()
    lens.add_argument("--intrinsics", type=flags.path, metavar="FILE", help="a 3×3 matrix, or fx fy cx cy, in pixels")
    lens.add_argument("--fov", type=float, help="the horizontal field of view, in degrees")
    add("--intrinsics-size", type=_size, metavar="WxH", help="the size that the lens is for (default: the frames')")
    add("--actions", type=flags.path, metavar="FILE", help="a row of ws ad ud lr codes a frame")
    add("--depth", type=flags.path, metavar="DIR|FILE", help="z-depth: a 16-bit PNG or a .npy a frame, or one .npy")
    add("--depth-units", metavar="UNITS", help="as --units, or poses, or poses/1000 (default, for floats: poses)")
    add("--exif", choices=("obey", "ignore"), help="the images' orientation (default: as the format's tools do)")
    add("--background", type=_colour, metavar="COLOUR", help="under what is transparent (default: white)")
    add("--mark-time", type=int, metavar="N", help="how many frames are context (default: two thirds)")
    add("--split", choices=SPLITS, default=BOTH, help="both: test, and train on the context")
    add("--perspective", choices=layout.PERSPECTIVES, default="1st")
    add("--name", help="the clip's name (default: the source's)")
    add("--caption")
    add("--fps", type=flags.positive, default=24, help="for a folder of images")
    add("--out", type=flags.path, required=True, metavar="DIR", help="the root to add the clip to")


def _request(args: Namespace) -> ImportRequest:
    fields = {name: value for name, value in vars(args).items() if name in attrs.fields_dict(ImportRequest)}
    fields["depth_units"] = None if args.depth_units is None else DepthUnit.parse(args.depth_units)
    return ImportRequest(pose_options=pose_options(args), **fields)


def _show(parts: list[Imported]) -> None:
    for part in parts:
        print(f"{part.folder}: {part.frames} frames, with the mark at {part.mark}", flush=True)


def main(args: Namespace) -> int:
    """Returns 1 if only some clips of a folder could be imported, and 2 if none could."""
    request = _request(args)
    sources = batch.find_sources(request)
    if sources is None:
        _show(import_clip(request))
        return 0

    outcomes = []
    for outcome in batch.import_all(request, sources):
        _show(outcome.imported)
        outcomes.append(outcome)
    failed = [outcome for outcome in outcomes if outcome.fault]
    imported = sum(bool(outcome.imported) for outcome in outcomes)
    present = len(outcomes) - imported - len(failed)
    print(f"{len(outcomes)} clips: {imported} imported, {present} already there, {len(failed)} failed", flush=True)
    for outcome in failed:
        log.error(f"clip '{outcome.name}': {outcome.fault}")
    if len(failed) == len(outcomes):
        return 2
    return 1 if failed else 0
