"""Merge runs into one report."""

from argparse import ArgumentParser, Namespace

from ..commands.report import report
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=flags.path, nargs="+", metavar="RUN", help="a run's folder, or its results.json")
    add("--vary", metavar="KEY", help="the one setting that the runs differ in, to draw a curve along")
    add("--out", type=flags.path, metavar="DIR", help="default, for one run: its own folder")
    flags.add_baseline(parser)
    flags.add_accept_changes(parser)


def main(args: Namespace) -> int:
    printing.show(report(args.runs, args.out, args.vary, args.accept_changes, args.baseline))
    return 0
