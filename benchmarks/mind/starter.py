"""Train a model that ships with the package again."""

import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from ..commands.starter import train_causal, train_memory
from ..planning.request import assignment
from . import flags

_STARTERS: dict[str, Callable[..., object]] = {
    "gim": functools.partial(train_memory, "gim"),
    "context-as-memory": functools.partial(train_memory, "context-as-memory"),
    "causal": train_causal,
}


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("name", choices=list(_STARTERS), help="as in starter:causal")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change its recipe, as in mixture=rules")
    add("--out", type=flags.path, required=True, metavar="DIR", help="the checkpoint to write")


def main(args: Namespace) -> int:
    _STARTERS[args.name](args.out, dict(map(assignment, args.set)))
    print(f"{args.out}: use it with --checkpoint")
    return 0
