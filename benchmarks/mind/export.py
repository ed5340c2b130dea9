"""Write the built-in world in MIND's layout."""

from argparse import ArgumentParser, Namespace

from ..commands.export import export
from ..planning.request import Request
from . import flags


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=flags.path, required=True, metavar="DIR")
    flags.add_preset(parser)
    flags.add_settings(parser)


def main(args: Namespace) -> int:
    label = export(Request.of(flags.options(args, "out")), args.out)
    print(f"{args.out}: the {label}")
    return 0
