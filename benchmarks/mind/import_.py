"""Turn a video or a folder of images, with poses, into a clip; or a folder of them into clips."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

import attrs
from PIL import ImageColor

from ..datasets import layout, video
from ..datasets.formats.euler import ANGLES
from ..datasets.formats.known import FORMATS
from ..datasets.formats.lens_choice import parse_size
from ..datasets.formats.poses import PoseOptions
from ..datasets.formats.trajectory import AXES
from ..importing import batch
from ..importing.depth_maps import DepthUnit
from ..importing.one_clip import Imported, import_clip
from ..importing.request import BOTH, SPLITS, ImportRequest
from ..support.messages import log
from . import flags


def _colour(text: str) -> video.Colour:
    try:
        red, green, blue, *_ = ImageColor.getrgb(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a colour such as black or #808080, not '{text}'") from None
    return red, green, blue


def add_pose_flags(parser: ArgumentParser) -> None:
    """Add the flags that say how to read a pose file, and what the lens is."""
    add = parser.add_argument
    add("--format", choices=list(FORMATS), help="of the poses, where their file does not show it")
    add("--axes", choices=list(AXES), help="the camera's axes; matrices need this")
    add("--world-to-camera", action="store_true", help="the matrices are not camera-to-world")
    add("--units", help="of the poses: m, cm, mm, or the metres in one unit")
    add("--step", type=float, metavar="METRES", help="for poses with no metric scale: the typical move a frame")
    add(
        "--camera-to-body",
        type=flags.path,
        metavar="FILE",
        help="for a robot's poses: a sensor.yaml, a 4×4 matrix in the poses' unit, or identity (default: the "
        "sensor.yaml beside the images' folder)",
    )
    add("--camera", metavar="NAME", help="the poses to take, from a file that has several")
    add("--angles", choices=list(ANGLES), help="the order of a file's three angles")
    add("--frames-per-pose", type=flags.positive, metavar="N", help="interpolate a file that poses every Nth frame")
    add(
        "--intrinsics",
        type=flags.path,
        metavar="FILE",
        help="one lens, or one a pose: a 3×3 matrix or fx fy cx cy, in text, .npy, .npz or JSON, or the YAML of "
        "OpenCV, ROS, Kalibr or EuRoC. It is in pixels, or in shares of the frame if its centre is below 1",
    )
    add("--intrinsics-size", metavar="WxH", help="the size that the lens is for (default: the frames')")
    add("--fov", type=float, metavar="DEGREES", help="the horizontal field of view, in place of any lens")


def pose_options(args: Namespace) -> PoseOptions:
    return PoseOptions(**{name: getattr(args, name) for name in attrs.fields_dict(PoseOptions)})


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=flags.path, help="a video, a folder of images, a folder of either, or a path with {clip} in it")
    add("--poses", type=flags.path, required=True, metavar="FILE|DIR", help="the cameras, in one of the formats")
    add_pose_flags(parser)
    add("--start-time", type=float, metavar="SECONDS", help="the first frame's time in the log of poses")
    add("--in-order", action="store_true", help="pair poses with frames in order, whatever their names and times")
    add("--actions", type=flags.path, metavar="FILE", help="a row of ws ad ud lr codes a frame")
    add(
        "--depth",
        type=flags.path,
        metavar="DIR|FILE",
        help="z-depth: one .npy or .npz, or a folder or zip with a map a frame, as 16-bit PNG, TIFF, .npy, .npz, "
        "EXR or TartanAir's RGBA. Zero, NaN, infinity and 65535 mean unknown",
    )
    add("--depth-units", metavar="UNITS", help="as --units, or poses, or poses/1000 (default, for floats: poses)")
    add("--depth-registered", action="store_true", help="the depth is from the frames' own view, whatever its look")
    add(
        "--exif",
        choices=("obey", "ignore"),
        help="the images' orientation (default: obey; formats that are solved on the stored pixels, such as "
        "colmap, ignore it unless their lens is for the upright size)",
    )
    add("--background", type=_colour, metavar="COLOUR", help="under what is transparent (default: white)")
    add("--mark-time", type=int, metavar="N", help="how many frames are context (default: two thirds)")
    add("--split", choices=SPLITS, default=BOTH, help="both: test, and train on the context")
    add("--perspective", choices=layout.PERSPECTIVES, default="1st", help="first or third person")
    add("--name", help="the clip's name (default: the source's)")
    add("--caption", help="the clip's text")
    add("--fps", type=flags.positive, default=24, help="for a folder of images")
    add("--out", type=flags.path, required=True, metavar="DIR", help="the root to add the clip to")


def _request(args: Namespace) -> ImportRequest:
    fields = {name: value for name, value in vars(args).items() if name in attrs.fields_dict(ImportRequest)}
    fields["depth_units"] = None if args.depth_units is None else DepthUnit.parse(args.depth_units)
    fields["intrinsics_size"] = parse_size(args.intrinsics_size)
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
