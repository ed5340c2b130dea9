"""Turn a checkpoint and one clip into a video."""

from argparse import ArgumentParser, Namespace

from ..experiment.generating import generate
from ..experiment.request import Request
from . import flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_checkpoint(parser, required=True)
    add("--clip", type=flags.path, required=True, metavar="DIR", help="holds video.mp4 and action.json")
    add("--seed", type=int, default=0, metavar="N")
    add("--out", type=flags.path, required=True, metavar="FILE.mp4|DIR")
    flags.add_computing(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    path, count = generate(Request.of(flags.options(args, "clip", "out")), args.clip, args.out)
    print(f"{path}: {count} frames")
    return 0
