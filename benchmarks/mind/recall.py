"""Measure what each memory keeps, with no training."""

from argparse import ArgumentParser, Namespace

from memops.registry import registry

from ..commands.recall import DEFAULT_DATA, recall
from ..planning.request import Request
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_rows(parser, "--memory", "default: all that name their sources, and gim under each pruning rule")
    add("--data", metavar="NAME|DIR", help=f"a data set or a folder, with true depth (default: {DEFAULT_DATA})")
    add("--seed", type=flags.seeds, default=[0], metavar="N[,N…]", help="a row for each seed")
    add("--out", type=flags.path, required=True, metavar="DIR", help="keeps the rows that it already has")
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    results = recall(Request.of(flags.options(args)))
    printing.show(results)
    printing.show_failures(results)
    return 1 if results.failures or registry().faults else 0
