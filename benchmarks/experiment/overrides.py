"""What the user asks to change: `--config`, `--set`, and the flags that stand for a setting."""

import json
from argparse import Namespace
from contextlib import suppress
from typing import Any

from memops import MemopsError
from memops.storage import read_json

from .presets import Tree

_FLAGS = {
    "steps": "train.steps",
    "teacher": "teacher.name",
    "backbone": "backbone.name",
    "estimator": "estimator.name",
    "base": "model.base",
    "horizon": "score.horizon",
    "metrics": "score.metrics",
    "official_frames": "score.official_frames",
}


def assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is JSON, or JSON values with commas between them, or else text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise MemopsError(f"'{text}' is not KEY=VALUE")
    value = value.lower() if value.lower() in ("true", "false") else value
    for candidate in (value, f"[{value}]") if value else ():
        with suppress(ValueError, RecursionError):
            return key, json.loads(candidate)
    return key, value


def gather(args: Namespace) -> Tree:
    """By section and key. Flags win over `--set`, and that over `--config`."""
    pairs: list[tuple[str, Any]] = []
    for key, value in (read_json(args.config) if getattr(args, "config", None) else {}).items():
        pairs += [(f"{key}.{k}", v) for k, v in value.items()] if isinstance(value, dict) else [(key, value)]
    pairs += map(assignment, getattr(args, "set", ()))
    pairs += [(key, value) for flag, key in _FLAGS.items() if (value := getattr(args, flag, None)) is not None]
    tree: Tree = {}
    for key, value in pairs:
        section, _, name = key.partition(".")
        if key in ("score.metrics", "data.tests") and isinstance(value, str):
            value = [part.strip().lower() for part in value.split(",")]
        tree.setdefault(section, {})[name] = value
    return tree
