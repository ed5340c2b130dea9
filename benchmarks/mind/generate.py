"""Turn a checkpoint and an image, a clip or a caption into a video."""

from argparse import ArgumentParser, Namespace

from ..commands.api import generate
from ..commands.camera_path import describe_path
from ..commands.generate_causal import DEFAULT_FRAMES
from . import flags
from .fidelity import add_model_flags
from .import_ import add_pose_flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_checkpoint(parser, required=False)
    add("--image", type=flags.path, metavar="FILE", help="the frame to start from")
    add("--clip", type=flags.path, metavar="DIR", help="holds video.mp4 and action.json; its context is the start")
    add("--keys", metavar="KEYS", help='as in "w*8,w+left*4", of w, s, a, d, up, down, left, right and wait')
    add("--path", type=flags.path, metavar="FILE|DIR", help="poses to follow; the first is where the start stands")
    add_pose_flags(parser)
    add("--absolute", action="store_true", help="the path is in the clip's own world, and is not moved")
    add(
        "--turn",
        type=float,
        metavar="DEGREES",
        help="how far a key turns in a frame, as --step is how far it moves (default: the clip's or the training "
        "clips' pace; if unknown, 15° and 0.2 m for a small model, and 0.7° and 0.0625 m for Wan2.1)",
    )
    add(
        "--orbit",
        type=float,
        metavar="METRES",
        help="how far a third-person camera is behind what it turns about (if unknown: 0.8, and 4 for Wan2.1)",
    )
    add("--idle", action="store_true", help="give the model cameras alone, if it was trained without keys")
    add("--fps", type=float, help="of the video")
    add("--caption", help="for a backbone that reads text")
    add(
        "--caption-at",
        nargs=2,
        action="append",
        metavar=("FRAME|5s", "TEXT"),
        help="a causal model's later caption, read from the first block that begins then; may be repeated",
    )
    add(
        "--policy", metavar="NAME[:KEY=VALUE…]", help="of a causal model's cache (default: the one it was trained with)"
    )
    add_model_flags(parser)
    add("--seed", type=int, default=0, metavar="N", help="of the noise")
    add("--dry-run", action="store_true", help="draw the path and describe it, and generate nothing")
    add("--out", type=flags.path, required=True, metavar="FILE.mp4|DIR", help="the video to write")
    flags.add_computing(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    made = generate(**flags.options(args))
    drawn = f". Its path is drawn in {made.picture}" if made.picture else ""
    about = describe_path(made.cameras) if made.cameras else f"{args.frames or DEFAULT_FRAMES} frames"
    print(f"{'dry run' if args.dry_run else made.video}: {about}{drawn}")
    return 0
