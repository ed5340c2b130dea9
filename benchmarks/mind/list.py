"""Show every registered component, with its origin and settings."""

import inspect
import json
from argparse import ArgumentParser, Namespace
from typing import Any

from memops import MemopsError
from memops.errors import one_line
from memops.registry import registry

from ..evaluation.controls import CONTROLS
from ..planning.plan import load_plugins
from ..planning.presets import PRESETS
from ..planning.request import Request
from ..planning.resolver import ONLY_BY_FLAG, choose
from ..planning.spec import KINDS
from ..support.messages import log
from . import flags

_DECLARATIONS = {
    "objectives": "objectives",
    "licence": "weights' licence",
    "splits": "splits",
    "needs_depth": "needs depth",
    "needs_cameras": "needs cameras",
    "needs_text": "needs text",
    "has_depth": "gives depth",
    "has_actions": "gives actions",
}


def add_flags(parser: ArgumentParser) -> None:
    flags.add_preset(parser, default="cpu")
    flags.add_plugins(parser)


def _lines(preset: str, section: str, name: str, cls: Any) -> list[str]:
    lines = inspect.cleandoc(cls.__doc__ or "").splitlines()[:1]
    try:
        settings = choose(PRESETS[preset], section, name, {}).config
        lines.append(" ".join(f"{key}={json.dumps(value)}" for key, value in settings.items()))
    except MemopsError as error:
        lines.append(one_line(error))
    for attribute, words in _DECLARATIONS.items():
        declared = getattr(cls, attribute, None)
        if declared is True:
            lines.append(words)
        elif declared:
            lines.append(f"{words}: {declared if isinstance(declared, str) else ', '.join(map(str, declared))}")
    return [line for line in lines if line]


def main(args: Namespace) -> int:
    load_plugins(Request(plugin=args.plugin))
    listed = set()
    for section, kind in KINDS.items():
        if kind in listed:
            continue
        listed.add(kind)
        how = ONLY_BY_FLAG.get(section, f"--set {section}.KEY=VALUE")
        print(f"{section}: change with {how}; as in the {args.preset} preset")
        for name, entry in registry().entries[kind].items():
            print(f"  {name} ({entry.origin})", *_lines(args.preset, section, name, entry.load()), sep="\n      ")
        print()
    print("controls", *(f"{name}: {control.about}" for name, control in CONTROLS.items()), sep="\n  ")
    for fault in registry().faults:
        log.error(f"{fault}")
    return 1 if registry().faults else 0
