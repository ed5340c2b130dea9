"""The command line. Each command is a module with `add_flags(parser)` and `main(args)`."""

import importlib
import io
import keyword
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from types import ModuleType

from memops import MemopsError

from ..training import heap, stopping

COMMANDS = {
    "run": "train, roll out, score and report (the default)",
    "check": "check data, settings, weights and disk space, and estimate a GPU's memory and hours",
    "score": "score any model's predictions",
    "recall": "measure what each memory keeps, with no training",
    "generate": "make a video from an image or a clip, along keys or poses, or from a caption",
    "walk": "steer through a room in a browser, beside models that must remember it",
    "look": "show what each generated frame attended to, in any memory or policy",
    "fidelity": "score how closely cache policies follow the whole cache, on a public causal model",
    "report": "merge runs into one report",
    "list": "show every memory, data set, metric and other component",
    "import": "turn a video or a folder of images, with poses, into a clip",
    "export": "write the built-in world in MIND's layout",
    "starter": "train a model that ships with the package again",
}
_DEFAULT = "run"
_BAD_INPUT, _STOPPED = 2, 130


def _module(command: str) -> ModuleType:
    return importlib.import_module(f".{command}_" if keyword.iskeyword(command) else f".{command}", __package__)


def parser(command: str) -> ArgumentParser:
    result = ArgumentParser(
        prog=f"python -m benchmarks.mind {command}", description=COMMANDS[command], allow_abbrev=False
    )
    if command == _DEFAULT:
        others = "; ".join(f"{name}: {about}" for name, about in COMMANDS.items() if name != command)
        result.prog, result.epilog = "python -m benchmarks.mind", f"Subcommands, each with its own --help. {others}."
    _module(command).add_flags(result)
    return result


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0; 1 if a row or a plugin failed; 2 for bad input; 130 if stopped."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in COMMANDS else _DEFAULT
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe has no arrows
    if argv is None:  # the command itself, and not a call from another program
        heap.tune()
    try:
        with stopping.at_once():
            return _module(command).main(parser(command).parse_args(words))
    except (MemopsError, OSError) as error:
        print(*(f"error: {line}" for line in str(error).splitlines()), sep="\n", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("stopped. Run the same command again to continue.", file=sys.stderr)
        return _STOPPED
