"""Which parts each row of a run rests on, as they are today."""

import functools
import uuid
from pathlib import Path

import attrs
from torch import Tensor

from memops import Codec, siblings
from memops.config import Choice, unstructure
from memops.files import migrations
from memops.model import ModelConfig
from memops.nn.flow import Sampler

from ..datasets.base import TRAIN
from ..evaluation.makers.control import ControlVideos
from ..evaluation.makers.memory import MemoryVideos
from ..evaluation.makers.model import ModelVideos
from ..evaluation.makers.policy import PolicyVideos
from ..planning import model_rows
from ..planning.plan import Plan
from ..planning.resolver import FOLDER
from ..planning.rows import PlannedRow
from ..planning.spec import MODEL_KEYS
from ..provenance import parts
from ..provenance.digests import Code
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import Part, Provenance, WeightsDigest, describe_code
from ..provenance.weights import weights_digest
from ..training import stage
from ..training.config import TrainConfig
from ..training.inputs import Inputs

TRAINING, GENERATION = "training", "generation"
_SAMPLING_ONLY = ("steps", "guidance")
_CACHED = ("codec", "backbone", "teacher", "estimator")
"""The kinds of component whose outputs are cached. The code that calls them counts as part of theirs."""


def data_part(choice: Choice, dataset: object) -> Part:
    if choice.name == FOLDER:
        return describe_code(FOLDER, type(dataset).clips)  # type: ignore[attr-defined]
    return parts.describe("dataset", choice)


def with_weights(part: Part, held: dict[str, Tensor] | None) -> Part:
    """Count in a component's digest the weights that it `held` when the run began."""
    return attrs.evolve(part, weights=fingerprint(part.weights, Code(held).digest)) if held else part


def completed(recorded: Provenance) -> Provenance:
    """Give a recorded provenance the settings that have been added since."""
    found = {role: parts.completed(part) for role, part in recorded.items()}
    if TRAINING in found:
        of_model = {key: value for key, value in migrations.earlier_values(ModelConfig).items() if key in MODEL_KEYS}
        settings = of_model | migrations.completed(found[TRAINING].config, TrainConfig)
        found[TRAINING] = attrs.evolve(found[TRAINING], config=settings)
    if "control" in found:
        settings = {"pace": migrations.earlier_values(ModelConfig)["pace"]} | found["control"].config
        found["control"] = attrs.evolve(found["control"], config=settings)
    for role in found.keys() & {TRAINING, GENERATION}:
        if sampler := found[role].config.get("sampler"):
            settings = found[role].config | {"sampler": migrations.completed(sampler, Sampler)}
            found[role] = attrs.evolve(found[role], config=settings)
    return found


class RowParts:
    """Each part is described once, when the run starts, so that a file saved meanwhile changes nothing."""

    def __init__(self, plan: Plan, codec: Codec, digest: WeightsDigest = weights_digest) -> None:
        self._plan, self._digest = plan, digest
        spec, settings = plan.spec, plan.spec.shared()
        model, hashes = spec.model, plan.splits.hashes()
        sampler = unstructure(model.sampler)
        training = {
            **settings["train"],
            **{key: settings["model"][key] for key in MODEL_KEYS if key != "base"},  # the base counts by its weights
            "sampler": {key: value for key, value in sampler.items() if key not in _SAMPLING_ONLY},
            "clips": hashes.get(TRAIN),
        }
        generating = {"sampler": sampler, "horizon": spec.score.horizon, "clips": hashes}
        self._testing = {"horizon": spec.score.horizon, "clips": {test: hashes[test] for test in plan.splits.tests}}
        data = data_part(spec.dataset, plan.dataset)
        self.shared: Provenance = {
            "data set": attrs.evolve(data, name="clips", config={}, kind=None),  # the hashes stand for its settings
            "codec": self._codec(codec),
            "backbone": self._describe("backbone", model.backbone, model.base),
            TRAINING: describe_code(TRAINING, stage.train, config=training),
            GENERATION: describe_code(GENERATION, MemoryVideos, config=generating),
        }
        if plan.checkpoint:
            self.shared["checkpoint"] = Part("checkpoint", weights=digest(plan.checkpoint.folder))
        self.teacher = None if plan.teacher is None else self._describe("teacher", plan.teacher)
        self._of_controls = {
            "control": describe_code("control", ControlVideos, config={"pace": model.pace}),
            GENERATION: describe_code(GENERATION, ControlVideos, config=generating),
        }
        self._planned = {row.name: self._own_parts(row) for row in plan.rows}

    def _describe(self, kind: str, choice: Choice, *weights: str | Path | None) -> Part:
        return parts.describe(kind, choice, *weights, run_by=[Inputs] if kind in _CACHED else [], digest=self._digest)

    def _codec(self, codec: Codec) -> Part:
        model = self._plan.spec.model
        part = self._describe("codec", model.codec, model.base)
        return with_weights(part, None if self._plan.fits_codec else codec.stored())

    @functools.cached_property
    def depth(self) -> Part:
        """Where the depth of a memory that needs some comes from."""
        if self._plan.has_true_depth:
            return describe_code("true depth", Inputs)
        return self._describe("estimator", self._plan.spec.depth_estimator)

    @functools.cached_property
    def _of_policies(self) -> Provenance:
        """The parts that all policies share. A run without policies does not know their model."""
        backbone = siblings.load("backbones.wan_causal").CausalWan
        spec = self._plan.spec
        settings = {
            "budget": spec.model.memory_frames,
            "steps": self._plan.policy_steps,
            "bfloat16": spec.train.bfloat16,
        }
        found = {role: self.shared[role] for role in ("data set", "codec")}
        found[GENERATION] = describe_code(GENERATION, PolicyVideos, backbone, config=self._testing | settings)
        if causal := self._plan.causal:
            found["causal model"] = Part("causal model", weights=self._digest(causal.folder))
        return found

    @functools.cached_property
    def _of_models(self) -> Provenance:
        generation = describe_code(GENERATION, ModelVideos, config=self._testing)
        return {"data set": self.shared["data set"], GENERATION: generation}

    def _of_kind(self, kind: str) -> Provenance:
        """Return the parts that all rows of a kind share."""
        if kind == "policy":
            return self._of_policies
        if kind == "model":
            return self._of_models
        if kind == "control":
            return self._of_controls | {role: self.shared[role] for role in ("data set", "codec")}
        return self.shared if kind == "memory" else {"data set": self.shared["data set"]}

    def _own_parts(self, row: PlannedRow) -> Provenance:
        own = {"depth": self.depth} if row.needs_depth else {}
        if row.memory is not None:
            own["memory"] = with_weights(self._describe("operator", row.memory), row.weights)
            objectives = row.objectives if self._plan.spec.train.steps else ()
            own |= {f"objective {choice.name}": self._describe("objective", choice) for choice in objectives}
            own |= {"teacher": self._describe("teacher", row.teacher)} if row.teacher else {}
        elif row.policy is not None:
            own["policy"] = self._describe("policy", row.policy)
        elif row.model is not None:
            own["model"] = self._describe("model", row.model, *model_rows.build(row.model).weights())
        elif row.predictor is not None:  # nothing can tell whether a function still does what it did, so it always runs
            own["predictor"] = Part(row.name, weights=uuid.uuid4().hex)
        else:
            own["control"] = attrs.evolve(self._of_controls["control"], name=row.name)
        return self._of_kind(row.kind) | own

    def of(self, row: PlannedRow) -> Provenance:
        return self._planned.get(row.name) or self._own_parts(row)

    def today(self, recorded: Provenance) -> Provenance:
        """Return the provenance that a row which was not asked for would have, were it made now."""
        kind = next((role for role in ("memory", "policy", "model", "control") if role in recorded), "prediction")
        known = self.of(PlannedRow(recorded[kind].name)) if kind == "control" else self._of_kind(kind)
        known = known | ({"depth": self.depth} if "depth" in recorded else {})
        accept_changes = self._plan.request.accept_changes
        now = {}
        for role, part in recorded.items():
            options = {"run_by": [Inputs] if part.kind in _CACHED else [], "digest": self._digest}
            current = known.get(role) or parts.as_it_is_now(part, accept_changes, **options)
            now[role] = attrs.evolve(current, seed=part.seed)
        return now
