"""A command line, read and checked against its data, before anything is computed or written."""

import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError, load_plugin
from memops.config import Choice

from ..datasets import layout
from ..datasets.clip import fingerprint
from ..training.cache import weights_identity
from . import dataset, overrides, rows, teaching
from .dataset import Dataset
from .faults import Faults
from .models import Checkpoint
from .presets import ABLATIONS, DEFAULT_MEMORY, FOOTAGE
from .rows import Row
from .settings import DataConfig, Settings, essence, resolve


@attrs.frozen
class Request:
    """`lost` names the memories that a faulty plugin should have supplied. `teacher` is None if no row needs one."""

    settings: Settings
    data: Dataset
    rows: list[Row]
    lost: list[str]
    checkpoint: Checkpoint | None
    teacher: Choice | None
    identity: dict[str, Any]
    out: Path
    cache: Path


def load_plugins(args: Namespace) -> None:
    for source in args.plugin:
        with suppress(MemopsError):  # the registry keeps the fault, and the other memories still run
            load_plugin(source)


def _perspective(args: Namespace) -> str | None:
    """The one asked for, or the only one in the data."""
    if args.perspective or not args.data:
        return args.perspective
    with suppress(MemopsError):  # reading the clips reports it
        if len(found := layout.sides(args.data)) == 1:
            return next(iter(found))
    return None


def read(args: Namespace) -> Request:
    load_plugins(args)
    faults, checkpoint, settings, planned = Faults(), None, None, None
    perspective = _perspective(args)
    with faults.caught():
        changes = overrides.gather(args)
        checkpoint = Checkpoint.find(args, perspective) if args.checkpoint else None
        preset = args.preset or (checkpoint.preset if checkpoint else "cpu")
        settings = resolve(preset, changes, checkpoint.config if checkpoint else None)
        if args.data and settings.model.codec.name == "thumbnail":
            aids = {key: value for key, value in FOOTAGE.items() if key not in changes.get("train", {})}
            settings = attrs.evolve(settings, train=attrs.evolve(settings.train, **aids))
        trained = checkpoint.config.memory if checkpoint else None
        texts = [*args.memory, *(text for name in args.ablation for text in ABLATIONS[name])]
        planned = rows.plan(texts or [trained.name if trained else DEFAULT_MEMORY], args.seed, settings, trained)
    perspective = perspective or (checkpoint and checkpoint.config.perspective) or "1st"
    with faults.caught():
        if args.data:
            training = bool(settings.train.steps) if settings else not args.checkpoint
            data = dataset.from_folder(args.data, perspective, settings.data if settings else DataConfig(), training)
        elif settings:
            data = dataset.built_in(settings, perspective)
    faults.check()
    assert settings and planned

    identity = {"command": "run", "perspective": perspective, **essence(settings), "data_hashes": data.hashes()}
    identity["checkpoint"] = checkpoint and weights_identity(str(checkpoint.folder))
    name = re.sub(r"\W+", "-", data.label if args.data else "world").strip("-")
    out = args.out or Path("runs", f"{settings.preset}-{name}-{perspective}-{fingerprint(identity)[:6]}")
    taught = data.train and any(row.objectives for row in planned[0])
    teacher = teaching.decide(settings, data.train[0], out) if taught else None
    return Request(settings, data, *planned, checkpoint, teacher, identity, out, args.cache or out / "cache")
