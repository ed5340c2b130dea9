"""A request, resolved and checked against its data, before anything is computed or written."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from memops import MemopsError, load_plugin
from memops.config import Choice
from memops.errors import suggest
from memops.registry import registry

from ..datasets.base import MEMORY_TEST, Dataset
from ..provenance.digests import weights_digest
from ..provenance.fingerprints import fingerprint
from ..support.faults import Faults
from . import rows, splits, teacher_choice, workspace
from .checkpoints import Checkpoint
from .presets import ABLATIONS, DEFAULT_MEMORY
from .request import Request
from .resolver import open_dataset, resolve, warn_of_unused_defaults
from .rows import PlannedRow
from .spec import Spec
from .splits import Splits


@attrs.frozen(eq=False)
class Plan:
    """`lost` names the memories that a faulty plugin should have supplied. `teacher` is None if no row needs one.

    `identity` is what its folder keeps for life. `relatives` are other folders whose training it may reuse.
    """

    request: Request
    spec: Spec
    dataset: Dataset
    splits: Splits
    rows: list[PlannedRow]
    lost: list[str]
    checkpoint: Checkpoint | None
    teacher: Choice | None
    identity: dict[str, Any]
    out: Path
    cache: Path
    relatives: tuple[Path, ...] = ()


@attrs.frozen(eq=False)
class Resolved:
    spec: Spec
    dataset: Dataset
    checkpoint: Checkpoint | None


def load_plugins(request: Request) -> None:
    for source in request.plugin:
        with suppress(MemopsError):  # the registry keeps the fault, and the other memories still run
            load_plugin(source)


def resolved(request: Request, default_preset: str = "cpu") -> Resolved:
    load_plugins(request)
    changes = request.changes()
    data = open_dataset(request.data, changes, request.perspective)
    available = data[1].perspectives
    perspective = request.perspective or (available[0] if len(available) == 1 else None)
    if perspective is not None and perspective not in available:
        raise MemopsError(f"the data has no {perspective}-person clips. Use --perspective {available[0]}.")
    checkpoint = Checkpoint.find(request, perspective) if request.checkpoint else None
    spec = resolve(
        request.preset or (checkpoint.preset if checkpoint else default_preset),
        changes,
        data=data,
        perspective=perspective,
        trained=checkpoint.config if checkpoint else None,
        recipe=workspace.recipe(request.out),
    )
    if spec.perspective != (perspective or available[0]):  # the checkpoint chose it, and a folder's splits may differ
        data = open_dataset(request.data, changes, spec.perspective)
    return Resolved(spec, data[1], checkpoint)


def _memories(request: Request, checkpoint: Checkpoint | None) -> list[Any]:
    asked = list(request.memory)
    for name in request.ablation:
        if name not in ABLATIONS:
            raise MemopsError(f"unknown ablation '{name}'. {suggest(name, ABLATIONS)}")
        asked += ABLATIONS[name]
    return asked or [checkpoint.config.memory.name if checkpoint else DEFAULT_MEMORY]


def _data_faults(request: Request) -> list[str]:
    """What is wrong with the clips under default settings, to be listed with what is wrong with the settings."""
    faults = Faults()
    with faults.caught():
        plain = resolved(Request(data=request.data, perspective=request.perspective))
        splits.load(plain.dataset, plain.spec, training=not request.checkpoint)
    return faults


def make_plan(request: Request, outsider: PlannedRow | None = None) -> Plan:
    """With an `outsider`, that row is the only one beside the controls, and nothing is trained."""
    faults = Faults()
    with faults.caught():
        found = resolved(request)
    if faults and isinstance(request.data, str | Path) and Path(request.data).expanduser().is_dir():
        faults += _data_faults(request)
    faults.check()

    spec, checkpoint = found.spec, found.checkpoint
    planned: list[PlannedRow] = [outsider] if outsider else []
    lost: list[str] = []
    with faults.caught():
        if outsider is None:
            trained = checkpoint.config.memory if checkpoint else None
            planned, lost = rows.plan(_memories(request, checkpoint), request.seed, spec, trained)
    with faults.caught():
        fits_codec = checkpoint is None and registry().find("codec", spec.model.codec.name).needs_fitting
        data = splits.load(found.dataset, spec, training=spec.train.steps > 0 or fits_codec)
        if request.swapped and len(data.tests[MEMORY_TEST]) < 2:
            raise MemopsError("--swapped needs at least two test clips")
    faults.check()
    warn_of_unused_defaults(spec)

    identity = {"command": "run", **spec.shared(), "data_hashes": data.hashes()}
    identity["checkpoint"] = checkpoint and weights_digest(checkpoint.folder)
    label = re.sub(r"\W+", "-", "world" if request.data is None else data.label).strip("-")
    out = request.out or Path("runs", f"{spec.preset}-{label}-{spec.perspective}-{fingerprint(identity)[:6]}")
    teacher = None
    if data.train and spec.train.steps and any(row.needs_teacher for row in planned):
        teacher = teacher_choice.decide(spec, data.train[0], data.has_depth, out)
        planned = [attrs.evolve(row, teacher=teacher) if row.needs_teacher else row for row in planned]
    return Plan(
        request=request,
        spec=spec,
        dataset=found.dataset,
        splits=data,
        rows=planned,
        lost=lost,
        checkpoint=checkpoint,
        teacher=teacher,
        identity=identity,
        out=out,
        cache=request.cache or out / "cache",
    )
