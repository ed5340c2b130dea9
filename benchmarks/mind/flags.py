"""The flags that several commands have, and their types."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from ..datasets import layout
from ..planning.presets import PRESETS


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not '{text}'")
    return int(text)


def names(text: str) -> list[str]:
    if not (found := [name.strip() for name in text.split(",") if name.strip()]):
        raise ArgumentTypeError("expected a name")
    return found


def seeds(text: str) -> list[int]:
    if not all(name.isdecimal() for name in names(text)):
        raise ArgumentTypeError(f"expected whole numbers such as 0,1,2, not '{text}'")
    return [int(name) for name in names(text)]


def add_plugins(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE.py|MODULE", help="load a plugin; may be repeated"
    )


def rows(text: str) -> str:
    if not text.strip(", "):
        raise ArgumentTypeError("expected a name")
    return text


def add_rows(parser: ArgumentParser, flag: str, about: str, every: str = "|all") -> None:
    parser.add_argument(
        flag, type=rows, action="append", default=[], metavar=f"NAME[:KEY=VALUE][,…]{every}", help=about
    )


def add_preset(parser: ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--preset",
        choices=list(PRESETS),
        default=default,
        help="the sizes and the recipe (default: cpu; for score, paper; for a checkpoint, its own)",
    )


def add_settings(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--perspective", choices=layout.PERSPECTIVES, help="first or third person (default: 1st)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, as in memory.stride=4")
    add(
        "--config",
        type=path,
        metavar="FILE",
        help="settings as JSON, with an object for each section; --set wins over it, and other flags over both",
    )


def add_checkpoint(parser: ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add(
        "--checkpoint",
        required=required,
        metavar="DIR|FILE.pt|HUB_ID",
        help="ours, a starter, GIM-World or a causal Wan; a run scores it, or with --steps trains on from it",
    )
    add("--subfolder", help="of the checkpoint (default: by perspective)")
    add("--revision", help="of the checkpoint on the hub")
    add("--base", metavar="DIR|HUB_ID", help="the pretrained Wan2.1 pipeline")


def add_computing(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--horizon", type=positive, metavar="FRAMES", help="stop every clip after this many generated frames")
    add("--device", metavar="NAME", help="cpu, cuda, cuda:1 or mps (default: a GPU, if there is one)")


def add_scoring(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--metrics", metavar="NAME[,…]", help="of those that `list` shows (default: all that are built in)")
    add("--estimator", metavar="NAME", help="of poses and depth (default: direct)")
    add("--official-frames", action="store_const", const=True, help="drop the frames that MIND's evaluator drops")
    add("--cache", type=path, metavar="DIR", help="to share between runs (default: cache, in --out)")


def add_baseline(parser: ArgumentParser) -> None:
    parser.add_argument("--baseline", metavar="ROW", help="also tabulate each row's paired difference from this one")


def add_accept_changes(parser: ArgumentParser) -> None:
    parser.add_argument("--accept-changes", action="store_true", help="keep work whose code has changed harmlessly")


def options(args: Namespace, *own: str) -> dict[str, Any]:
    """The flags as the harness's keywords, without a command's `own`."""
    return {name: value for name, value in vars(args).items() if name not in own}
