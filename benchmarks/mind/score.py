"""Score any model's predictions."""

from argparse import ArgumentParser, Namespace

from ..commands.elsewhere import MANIFEST, score_videos
from ..commands.score import score
from ..planning.request import Request
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=flags.path, required=True, metavar="DIR", help="a root in MIND's layout, or an export")
    layouts = "holds 1st_data/mem_test/CLIP/video.mp4, or for an export CLIP.mp4"
    add("--pred", type=flags.path, required=True, metavar="DIR", help=layouts)
    add("--name", help="the row's name (default: the folder's)")
    add("--out", type=flags.path, required=True, metavar="DIR", help="keeps the rows that it already has")
    flags.add_accept_changes(parser)
    flags.add_scoring(parser)
    flags.add_computing(parser)
    flags.add_preset(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    request = Request.of(flags.options(args, "pred", "name"))
    scoring = score_videos if (args.data / MANIFEST).exists() else score
    results = scoring(request, args.pred, args.name or args.pred.resolve().name)
    printing.show(results)
    return 1 if results.failures else 0
