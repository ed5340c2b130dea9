"""Train, roll out, score and report."""

from argparse import ArgumentParser, Namespace
from typing import get_args

from memops import harness
from memops.registry import registry

from ..planning.presets import ABLATIONS
from ..planning.spec import Tracker
from . import flags, printing


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_rows(parser, "--memory", "memories, each trained with a model of its own (default: gim)")
    flags.add_rows(parser, "--policy", "cache policies, on starter:causal or a causal --checkpoint")
    flags.add_rows(parser, "--model", "whole world models, which are not trained", every="")
    add("--ablation", choices=list(ABLATIONS), action="append", default=[], help="one of the paper's Tables 2-4")
    add("--vary", action="append", metavar="KEY=VALUE,VALUE…", help="one table and a curve along any setting")
    add(
        "--data",
        metavar="NAME|DIR",
        help="a data set, or a folder in MIND's layout, which wins if both have the name (default: room)",
    )
    add("--teacher", metavar="NAME", help="whose features the geometry loss predicts")
    add("--backbone", metavar="NAME", help="the video model that reads the memory")
    add("--steps", type=int, metavar="N", help="training steps")
    add("--seed", type=flags.seeds, default=[0], metavar="N[,N…]", help="a row for each seed")
    add("--swapped", action="store_true", help="also roll each model out with another clip's memory")
    add("--log", choices=get_args(Tracker), action="append", help="send losses, scores and samples to a tracker")
    add(
        "--jobs",
        type=flags.positive,
        metavar="N",
        help="processes that share the rows (default: one for each free core; on GPUs, one). Each takes the next "
        "GPU, and a row that runs out of memory on a shared one is tried again alone",
    )
    add("--out", type=flags.path, metavar="DIR", help="default: a folder in runs/, named for the settings")
    flags.add_baseline(parser)
    flags.add_accept_changes(parser)
    flags.add_checkpoint(parser, required=False)
    flags.add_scoring(parser)
    flags.add_computing(parser)
    flags.add_preset(parser)
    flags.add_settings(parser)
    flags.add_plugins(parser)


def main(args: Namespace) -> int:
    results = harness.run(**flags.options(args))
    printing.show(results)
    printing.show_failures(results)
    return 1 if results.failures or registry().faults else 0
