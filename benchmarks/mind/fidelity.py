"""Score how closely each cache policy follows the whole cache, on a public causal model."""

from argparse import ArgumentParser, Namespace

from ..commands.fidelity import fidelity
from ..commands.generate_causal import DEFAULT_FRAMES
from ..report import formats
from . import flags


def add_model_flags(parser: ArgumentParser) -> None:
    """Add the flags for a causal model that `generate` shares."""
    add = parser.add_argument
    add(
        "--lora",
        metavar="FILE.pt",
        help="to merge into a public causal model; LongLive's hub id and folder bring their own",
    )
    add("--frames", type=flags.positive, metavar="N", help=f"of a causal model's video (default: {DEFAULT_FRAMES})")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", required=True, metavar="FILE.pt|HUB_ID", help="of Self-Forcing, Causal Forcing or LongLive")
    add("--revision", help="of the checkpoint on the hub")
    add("--base", metavar="DIR|HUB_ID", help="the pretrained Wan2.1 pipeline, for its text encoder")
    add_model_flags(parser)
    add("--captions", type=flags.path, required=True, metavar="FILE", help="one on each line")
    add(
        "--policy",
        type=flags.names,
        action="extend",
        metavar="NAME[:KEY=VALUE…][,…]|all",
        help="the policies to score (default: all)",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the noise")
    add("--device", metavar="NAME", help="cpu, cuda, cuda:1 or mps (default: a GPU, if there is one)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, as in model.budget=9")
    add(
        "--out",
        type=flags.path,
        required=True,
        metavar="DIR",
        help="gets fidelity.md, .csv and .json, and keeps each measurement",
    )
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    formats.show([fidelity(**flags.options(args)).table()])
    return 0
