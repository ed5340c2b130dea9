"""A request, resolved and checked against its data, before anything is computed or written."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

import memops
from memops import MemopsError, load_plugin
from memops.component import Component
from memops.config import Choice
from memops.errors import suggest
from memops.registry import registry

from ..datasets.base import MEMORY_TEST, Dataset
from ..provenance.fingerprints import fingerprint
from ..provenance.weights import SAMPLING_VERSIONS, sampled_digest, weights_digest
from ..support.faults import Faults
from ..training.checkpoint import Checkpoint
from . import checkpoints, rows, splits, teacher_choice
from .presets import ABLATIONS, DEFAULT_MEMORY, Tree
from .request import Request
from .resolver import open_dataset, registered, resolve, warn_of_unused_defaults
from .rows import PlannedRow
from .spec import Spec
from .splits import Splits
from .stored_run import EarlierRun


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

    @property
    def fits_codec(self) -> bool:
        return _fits_codec(self.spec, self.checkpoint)

    @property
    def has_true_depth(self) -> bool:
        """Whether a memory that needs depth gets the clips' own."""
        return self.spec.data.true_depth and self.splits.has_depth


def _fits_codec(spec: Spec, checkpoint: Checkpoint | None) -> bool:
    return checkpoint is None and registry().find("codec", spec.model.codec.name).needs_fitting


@attrs.frozen(eq=False)
class Resolved:
    """`version` is that of the memops which began the run's folder."""

    spec: Spec
    dataset: Dataset
    checkpoint: Checkpoint | None
    version: str


def load_plugins(request: Request) -> None:
    for source in request.plugin:
        with suppress(MemopsError):  # the registry keeps the fault, and the other memories still run
            load_plugin(source)


def _adopt_classes(request: Request, changes: Tree) -> None:
    """Register the classes that a checkpoint or a folder may name, before either is read."""
    given = {kind: [changes.get(kind, {}).get("name")] for kind in ("backbone", "codec")}
    given["operator"] = [type(memory) if isinstance(memory, Component) else memory for memory in request.memory]
    for kind, classes in given.items():
        for cls in classes:
            if isinstance(cls, type):
                registered(kind, cls)


def resolved(request: Request, default_preset: str = "cpu", relatives: Sequence[Path] = ()) -> Resolved:
    """Decide a request's settings. A new folder follows its `relatives`, if another version began those."""
    load_plugins(request)
    changes = request.changes()
    _adopt_classes(request, changes)
    earlier = EarlierRun.find([request.out, *relatives] if request.out else [])
    stored = earlier.settings if earlier else None
    data = open_dataset(request.data, changes, request.perspective, stored)
    available = data[1].perspectives
    perspective = request.perspective or (available[0] if len(available) == 1 else None)
    if perspective is not None and perspective not in available:
        raise MemopsError(f"the data has no {perspective}-person clips. Use --perspective {available[0]}.")
    checkpoint = checkpoints.find(request, perspective) if request.checkpoint else None
    if earlier:
        default_preset = earlier.preset
    elif checkpoint:
        default_preset = checkpoints.preset_of(checkpoint)
    spec = resolve(
        request.preset or default_preset,
        changes,
        data=data,
        perspective=perspective,
        trained=checkpoint.config if checkpoint else None,
        over_preset=stored,
    )
    if spec.perspective != (perspective or available[0]):  # the checkpoint chose it, and a folder's splits may differ
        data = open_dataset(request.data, changes, spec.perspective, stored)
    return Resolved(spec, data[1], checkpoint, earlier.version if earlier else memops.__version__)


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


def make_plan(request: Request, outsider: PlannedRow | None = None, relatives: tuple[Path, ...] = ()) -> Plan:
    """With an `outsider`, that row is the only one beside the controls, and nothing is trained."""
    faults = Faults()
    with faults.caught():
        found = resolved(request, relatives=relatives)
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
        data = splits.load(found.dataset, spec, training=spec.train.steps > 0 or _fits_codec(spec, checkpoint))
        if request.swapped and len(data.tests[MEMORY_TEST]) < 2:
            raise MemopsError("--swapped needs at least two test clips")
    faults.check()
    warn_of_unused_defaults(found.dataset, spec.preset)

    identity = {"command": "run", **spec.shared(), "data_hashes": data.hashes()}
    digest = sampled_digest if found.version in SAMPLING_VERSIONS else weights_digest
    identity["checkpoint"] = checkpoint and digest(checkpoint.folder)
    label = re.sub(r"\W+", "-", "world" if request.data is None else data.label).strip("-")
    out = request.out or Path("runs", f"{spec.preset}-{label}-{spec.perspective}-{fingerprint(identity)[:6]}")
    teacher = None
    if data.train and spec.train.steps and any(row.needs_teacher for row in planned):
        teacher = teacher_choice.decide(spec, data.has_depth, out)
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
        identity=identity | {"version": found.version},
        out=out,
        cache=request.cache or out / "cache",
        relatives=relatives,
    )
