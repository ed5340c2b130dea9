"""Check data, settings, weights and disk space, and plot each clip's path."""

from argparse import ArgumentParser, Namespace

from ..commands.check import check
from ..planning.request import Request
from . import flags, run


def add_flags(parser: ArgumentParser) -> None:
    run.add_flags(parser)


def main(args: Namespace) -> int:
    for plan in check(Request.of(flags.options(args))):
        print(f"{len(plan.splits.clips)} clips checked, with no errors. Their paths are drawn in {plan.out / 'paths'}")
    return 0
