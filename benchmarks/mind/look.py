"""Show what each generated frame attended to."""

from argparse import ArgumentParser, Namespace

from ..commands.look import look
from . import flags


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", required=True, metavar="DIR|HUB_ID", help="such as starter:gim or starter:causal")
    add("--policy", metavar="NAME[:KEY=VALUE…]", help="for a causal model")
    add("--data", metavar="NAME|DIR", help="a data set or a folder (default: room)")
    add("--clip", type=int, default=0, metavar="N", help="which of its test clips, from 0")
    add("--horizon", type=flags.positive, metavar="FRAMES", help="stop after this many generated frames")
    add("--out", type=flags.path, required=True, metavar="FILE.png|pdf|svg", help="the picture to write")
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    found = look(**flags.options(args))
    print(f"{found.picture}: hiding the most attended tokens changes {found.check:.3g} times as much as the least")
    return 0
