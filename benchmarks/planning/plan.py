"""A request, resolved and checked against its data, before anything is computed or written."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

import memops
from memops import MemopsError, load_plugin
from memops.causal import published
from memops.causal.model import is_causal
from memops.component import Component
from memops.config import Choice
from memops.errors import suggest
from memops.registry import registry

from ..datasets.base import MEMORY_TEST, TRAIN, Dataset
from ..provenance.fingerprints import fingerprint
from ..provenance.weights import SAMPLING_VERSIONS, sampled_digest, weights_digest
from ..support.faults import Faults
from ..training.checkpoint import Checkpoint
from . import checkpoints, rows, splits, stored_run, teacher_choice
from .model_rows import check_can_run, model_rows
from .policy_rows import STARTER, CausalCheckpoint, policy_rows
from .presets import ABLATIONS, DEFAULT_MEMORY, Tree, overlaid
from .request import Request, as_tree
from .resolver import dataset_defaults, open_dataset, registered, resolve, warn_of_unused_defaults
from .rows import PlannedRow
from .spec import Spec
from .splits import Splits
from .stored_run import EarlierRun


@attrs.frozen(eq=False)
class Plan:
    """A run's settings, clips and rows.

    lost: the memories that a faulty plugin should have supplied.
    skipped: a sentence on each row that cannot run here.
    causal: the model that policies share, if there are any.
    policy_steps: its denoising steps, if the user or the data set chose them. Otherwise it keeps its own.
    teacher: None if no row needs one.
    identity: what its folder keeps for life.
    relatives: other folders whose training it may reuse.
    """

    request: Request
    spec: Spec
    dataset: Dataset
    splits: Splits
    rows: list[PlannedRow]
    lost: list[str]
    skipped: list[str]
    checkpoint: Checkpoint | None
    causal: CausalCheckpoint | None
    policy_steps: int | None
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
    causal: CausalCheckpoint | None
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


def _trained_models(request: Request, perspective: str | None) -> tuple[Checkpoint | None, CausalCheckpoint | None]:
    """Read the model that memories start from, and the one that policies share."""
    if request.checkpoint and published.is_published(request.checkpoint):
        raise MemopsError(
            f"{request.checkpoint}: a public causal model has no cameras, so it cannot follow a clip's path. "
            "Score policies on it with the command fidelity, or make a video with generate."
        )
    folder = checkpoints.locate(request, perspective) if request.checkpoint else None
    if folder and (is_causal(folder) or (request.policy and not request.memory)):
        return None, CausalCheckpoint.read(str(request.checkpoint), folder)
    checkpoint = checkpoints.read(folder, perspective) if folder else None
    return checkpoint, CausalCheckpoint.read(STARTER) if request.policy else None


def resolved(
    request: Request, default_preset: str = "cpu", relatives: Sequence[Path] = (), for_outside_models: bool = False
) -> Resolved:
    """Decide a request's settings. A new folder follows its `relatives`, if another version began those."""
    load_plugins(request)
    changes = request.changes()
    _adopt_classes(request, changes)
    earlier = EarlierRun.find([request.out, *relatives] if request.out else [])
    stored = earlier.settings if earlier else {}
    data = open_dataset(request.data, changes, request.perspective, stored)
    if for_outside_models and data[1].for_outside_models and not earlier:
        changes = overlaid(as_tree(data[1].for_outside_models.items()), changes)
        data = open_dataset(request.data, changes, request.perspective)
    available = data[1].perspectives
    perspective = request.perspective or (available[0] if len(available) == 1 else None)
    if perspective is not None and perspective not in available:
        raise MemopsError(f"the data has no {perspective}-person clips. Use --perspective {available[0]}.")

    checkpoint, causal = _trained_models(request, perspective)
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
        over_preset=overlaid(causal.settings if causal and not request.names_memories else {}, stored),
    )
    if spec.perspective != (perspective or available[0]):  # the checkpoint chose it, and a folder's splits may differ
        data = open_dataset(request.data, changes, spec.perspective, stored)
    return Resolved(spec, data[1], checkpoint, causal, earlier.version if earlier else memops.__version__)


def _memories(request: Request, found: Resolved) -> list[Any]:
    asked = list(request.memory)
    for name in request.ablation:
        if name not in ABLATIONS:
            raise MemopsError(f"unknown ablation '{name}'. {suggest(name, ABLATIONS)}")
        asked += ABLATIONS[name]
    if not asked and found.checkpoint:
        return [found.checkpoint.config.memory.name]
    return asked or ([] if found.causal or request.model else [DEFAULT_MEMORY])


def _policy_steps(request: Request, found: Resolved) -> int | None:
    chosen = overlaid(dataset_defaults(found.dataset, found.spec.preset), request.changes())
    return found.spec.model.sampler.steps if "steps" in chosen.get("sampler", {}) else None


def _refuse_what_no_policy_takes(changes: Tree, causal: CausalCheckpoint) -> None:
    keys = [f"{section}.{key}" for section in ("backbone", "sampler") for key in changes.get(section, {})]
    if unused := [key for key in keys if key != "sampler.steps"]:
        raise MemopsError(
            f"{unused[0]} is for memories' models, and this run has none. Policies run on {causal.name} as it was "
            "saved, but for sampler.steps. To change more, save a copy from CausalModel.with_settings."
        )


def _rows(request: Request, found: Resolved) -> tuple[list[PlannedRow], list[str], list[str]]:
    """Return the rows, the memories that are lost to a faulty plugin, and a sentence on each row that is skipped."""
    spec, trained = found.spec, found.checkpoint.config.memory if found.checkpoint else None
    planned, lost = rows.memory_rows(_memories(request, found), spec, trained)
    skipped: list[str] = []
    if found.causal:
        if not planned:
            _refuse_what_no_policy_takes(request.changes(), found.causal)
        policies, skipped = policy_rows(request.policy or [found.causal.config.policy], spec, found.causal)
        planned += policies
    planned += model_rows(request.model, spec)
    return rows.with_seeds(planned, request.seed, spec), lost, skipped


def _needs_training_clips(request: Request, found: Resolved, planned: Sequence[PlannedRow]) -> bool:
    """A folder whose memories were trained on them goes on checking them, whatever rows are added."""
    identity = (stored_run.read_identity(request.out) if request.out else None) or {}
    has_memories = not planned or any(row.memory for row in planned) or TRAIN in identity.get("data_hashes", {})
    return (has_memories and found.spec.train.steps > 0) or _fits_codec(found.spec, found.checkpoint)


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
        only_models = bool(request.model) and not (request.names_memories or request.policy or request.checkpoint)
        found = resolved(request, relatives=relatives, for_outside_models=only_models)
    if faults and isinstance(request.data, str | Path) and Path(request.data).expanduser().is_dir():
        faults += _data_faults(request)
    faults.check()

    spec, checkpoint = found.spec, found.checkpoint
    planned: list[PlannedRow] = [outsider] if outsider else []
    lost: list[str] = []
    skipped: list[str] = []
    with faults.caught():
        if outsider is None:
            planned, lost, skipped = _rows(request, found)
    with faults.caught():
        data = splits.load(found.dataset, spec, training=_needs_training_clips(request, found, planned))
        for row in (row for row in planned if row.model):
            check_can_run(row, found.dataset, data, spec)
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
        skipped=skipped,
        checkpoint=checkpoint,
        causal=found.causal,
        policy_steps=_policy_steps(request, found),
        teacher=teacher,
        identity=identity | {"version": found.version},
        out=out,
        cache=request.cache or out / "cache",
        relatives=relatives,
    )
