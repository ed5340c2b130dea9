"""Which parts each row of a run rests on."""

import functools
import uuid

import attrs

from memops import Codec, Rollout, WorldModel
from memops.config import Choice
from memops.learner import Learner

from ..datasets.base import TRAIN
from ..evaluation import generation
from ..evaluation.controls import CONTROLS
from ..planning.plan import Plan
from ..planning.resolver import FOLDER
from ..planning.rows import PlannedRow
from ..provenance.digests import Code, weights_digest
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import Part, Provenance, as_it_is_now, describe, describe_code
from ..training import loop
from ..training.cache import Cache

GENERATION = "generation"
"""The one role that training does not rest on."""
_SAMPLING_ONLY = ("steps", "guidance")


def data_part(choice: Choice, dataset: object) -> Part:
    if choice.name == FOLDER:
        return describe_code(FOLDER, type(dataset).clips)  # type: ignore[attr-defined]
    return describe("dataset", choice)


class Lineage:
    """Each part is described once, when the run starts, so that a file saved meanwhile changes nothing."""

    def __init__(self, plan: Plan, codec: Codec) -> None:
        self._plan = plan
        spec, settings = plan.spec, plan.spec.shared()
        model, hashes = spec.model, plan.splits.hashes()
        sampler = settings["model"]["sampler"]
        training = {
            **settings["train"],
            **{key: settings["model"][key] for key in ("size", "chunk", "memory_frames", "pace")},
            "sampler": {key: value for key, value in sampler.items() if key not in _SAMPLING_ONLY},
            "clips": hashes.get(TRAIN),
        }
        generating = {"sampler": sampler, "horizon": spec.score.horizon, "clips": hashes}
        data = data_part(spec.dataset, plan.dataset)
        self.shared: Provenance = {
            "data set": attrs.evolve(data, name="clips", config={}, kind=None),  # the hashes stand for its settings
            "codec": self._codec(codec, fitted_on=(hashes.get(TRAIN), data.source)),
            "backbone": describe("backbone", model.backbone, model.base),
            "training": describe_code("training", loop.train, Learner, Cache, WorldModel, config=training),
            GENERATION: describe_code(GENERATION, generation.generate, Rollout, config=generating),
        }
        if plan.checkpoint:
            self.shared["checkpoint"] = Part("checkpoint", weights=weights_digest(plan.checkpoint.folder))
        self.teacher = None if plan.teacher is None else describe("teacher", plan.teacher)
        self._controls = describe_code("controls", *(control.predict for control in CONTROLS.values()))
        self._own = {(row.name, row.seed): self._own_parts(row) for row in plan.rows}

    def _codec(self, codec: Codec, fitted_on: object) -> Part:
        model = self._plan.spec.model
        part = describe("codec", model.codec, model.base)
        if codec.needs_fitting and self._plan.checkpoint is None:
            return attrs.evolve(part, weights=fingerprint(part.weights, fitted_on))
        held = codec.stored()
        return attrs.evolve(part, weights=fingerprint(part.weights, Code(held).digest)) if held else part

    @functools.cached_property
    def true_depth(self) -> bool:
        return self._plan.spec.data.true_depth and self._plan.splits.has_depth

    @functools.cached_property
    def depth(self) -> Part:
        """Where the depth of a memory that needs some comes from."""
        if self.true_depth:
            return describe_code("true depth", Cache)
        part = describe("estimator", self._plan.spec.depth_estimator)
        return attrs.evolve(part, source=fingerprint(part.source, Code(Cache).digest))

    def _own_parts(self, row: PlannedRow) -> Provenance:
        if row.memory is None:  # nothing can tell whether a function still does what it did, so it always runs
            return {"predictor": Part(row.name, weights=uuid.uuid4().hex)}
        memory = describe("operator", row.memory)
        if row.weights is not None:
            memory = attrs.evolve(memory, weights=fingerprint(memory.weights, Code(row.weights).digest))
        parts = {"memory": memory}
        if self._plan.spec.train.steps:
            parts |= {f"objective {choice.name}": describe("objective", choice) for choice in row.objectives}
        if row.teacher and self.teacher:
            parts["teacher"] = self.teacher
        if row.needs_depth:
            parts["depth"] = self.depth
        return parts

    def of(self, row: PlannedRow) -> Provenance:
        if row.predictor is not None:
            return self._own[row.name, row.seed] | {"data set": self.shared["data set"]}
        if row.memory is None:
            control = attrs.evolve(self._controls, name=row.name)
            return {"control": control} | {role: self.shared[role] for role in ("data set", "codec", GENERATION)}
        own = self._own.get((row.name, row.seed)) or self._own_parts(row)
        return own | self.shared

    def today(self, recorded: Provenance) -> Provenance:
        """The provenance that a row which was not asked for would have, were it made now."""
        now = {role: self.shared.get(role) or as_it_is_now(part) for role, part in recorded.items()}
        return now | ({"depth": self.depth} if "depth" in recorded else {})
