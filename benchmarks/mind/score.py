"""Score any model's predictions."""

from argparse import ArgumentParser, Namespace

from ..commands.score import score
from ..planning.request import Request
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=flags.path, required=True, metavar="DIR", help="a root in MIND's layout")
    add("--pred", type=flags.path, required=True, metavar="DIR", help="holds 1st_data/mem_test/CLIP/video.mp4")
    add("--name", help="the row's name (default: the folder's)")
    add("--out", type=flags.path, required=True, metavar="DIR", help="keeps the rows that it already has")
    flags.add_accept_changes(parser)
    flags.add_scoring(parser)
    flags.add_computing(parser)
    flags.add_preset(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    printing.show(score(Request.of(flags.options(args, "pred", "name")), args.pred, args.name))
    return 0
