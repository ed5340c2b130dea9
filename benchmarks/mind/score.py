"""Score any model's predictions."""

from argparse import ArgumentParser, Namespace

from memops import MemopsError

from ..commands.alignment import FITS, STARTS, Alignment
from ..commands.elsewhere import MANIFEST, score_videos
from ..commands.score import score
from ..planning.request import Request
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=flags.path, required=True, metavar="DIR", help="a root in MIND's layout, or an export")
    layouts = "holds 1st_data/mem_test/CLIP/video.mp4, or for an export CLIP.mp4"
    add("--pred", type=flags.path, required=True, metavar="DIR", help=layouts)
    add("--pred-fit", choices=FITS, help="how a prediction of another shape was made; mind leaves it as it is")
    add("--pred-start", choices=STARTS, help="a prediction's first frame: the mark's, or the context's last")
    add("--pred-fps", type=float, metavar="FPS", help="the predictions' rate, in place of their files'")
    add("--name", help="the row's name (default: the folder's)")
    add("--out", type=flags.path, required=True, metavar="DIR", help="keeps the rows that it already has")
    flags.add_accept_changes(parser)
    flags.add_scoring(parser)
    flags.add_computing(parser)
    flags.add_preset(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    alignment = {name: getattr(args, name) for name in ("pred_fit", "pred_start", "pred_fps")}
    request = Request.of(flags.options(args, "pred", "name", *alignment))
    if not (args.data / MANIFEST).exists():
        results = score(request, args.pred, args.name, Alignment(**alignment))
    elif any(value is not None for value in alignment.values()):
        raise MemopsError("an export says how its videos line up, so leave out --pred-fit, --pred-start and --pred-fps")
    else:
        results = score_videos(request, args.pred, args.name or args.pred.resolve().name)
    printing.show(results)
    return 1 if results.failures else 0
