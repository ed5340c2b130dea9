"""Write the inputs of a model that runs elsewhere, or else the built-in world in MIND's layout."""

from argparse import ArgumentParser, Namespace

from ..commands.elsewhere import MANIFEST, export_inputs
from ..commands.export import export
from ..planning.request import Request
from . import flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=flags.path, required=True, metavar="DIR", help="the folder to write")
    add("--data", metavar="NAME|DIR", help="write a model's inputs for these clips, such as loops")
    add("--form", metavar="NAME[:KEY=VALUE…]", help="of those inputs: plain (the default), lingbot or worldplay")
    flags.add_preset(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    request = Request.of(flags.options(args, "out", "form"))
    if args.data is None and args.form is None:
        print(f"{args.out}: the {export(request, args.out)}")
    else:
        manifest = export_inputs(request, args.form or "plain", args.out)
        print(f"{args.out}: the inputs of {len(manifest.clips)} videos, which {MANIFEST} lists")
    return 0
