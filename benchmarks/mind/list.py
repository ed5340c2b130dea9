"""Show every registered component, with its origin and settings."""

import inspect
import json
from argparse import Namespace
from typing import Any

from memops import MemopsError
from memops.errors import one_line
from memops.registry import Entry, registry

from ..evaluation.controls import CONTROLS
from ..experiment import request
from ..experiment.progress import say
from ..experiment.settings import KINDS, choose


def _lines(preset: str, section: str, name: str, entry: Entry) -> list[str]:
    cls: Any = entry.load()
    lines = inspect.cleandoc(cls.__doc__ or "").splitlines()[:1]
    try:
        settings = choose(preset, section, name, {}).config
        lines += [" ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())]
    except MemopsError as error:
        lines += [one_line(error)]
    lines += [f"objectives: {', '.join(cls.objectives)}"] if getattr(cls, "objectives", ()) else []
    lines += [f"weights' licence: {cls.licence}"] if section == "teacher" else []
    return [line for line in lines if line]


def main(args: Namespace) -> int:
    request.load_plugins(args)
    for section, kind in KINDS.items():
        if section == "depth_estimator":
            continue
        print(f"{section}: change with --set {section}.KEY=VALUE; as in the {args.preset} preset")
        for name, entry in registry().entries[kind].items():
            print(f"  {name} ({entry.origin})", *_lines(args.preset, section, name, entry), sep="\n      ")
        print()
    print("controls", *(f"{name}: {control.__doc__}" for name, control in CONTROLS.items()), sep="\n  ")
    for fault in registry().faults:
        say(f"error: {fault}")
    return int(bool(registry().faults))
