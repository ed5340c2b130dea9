"""What all rows of a run share, and the record that each of a row's stages is given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from memops import MemopsError

from ..datasets.base import MEMORY_TEST
from ..datasets.clip import Clip
from ..evaluation.makers.control import ControlVideos
from ..evaluation.makers.function import FunctionVideos
from ..evaluation.makers.memory import MemoryVideos
from ..evaluation.makers.model import ModelVideos
from ..evaluation.makers.policy import PolicyVideos
from ..evaluation.scoring import Scorer
from ..evaluation.stage import Generation, VideoMaker
from ..evaluation.videos import Videos
from ..planning.plan import Plan
from ..planning.rows import PlannedRow
from ..provenance.parts import Provenance
from ..report import views
from ..support.faults import Faults
from ..training.cache import Cache
from ..training.checkpoint import RowModel
from ..training.inputs import Inputs, build_codec
from ..training.processes import Cluster
from ..training.stage import Training, long_enough
from .lineage import Lineage
from .row_folder import RowFolder
from .row_provenance import GENERATION, TRAINING

Share = Callable[[Sequence[Clip], str], Iterable[Clip]]
"""Of the clips in a stage with this title, those that one process is to take."""


class Experiment:
    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster = plan, cluster
        self.spec, self.splits, self.out = plan.spec, plan.splits, plan.out
        model = plan.spec.model
        checkpoint = plan.checkpoint.folder if plan.checkpoint else None
        self.codec = build_codec(model.codec, model.size, model.base, checkpoint)
        self.codec.device = cluster.device
        self.codec_is_ready = not plan.fits_codec
        self.lineage = Lineage(plan, self.codec)
        self.inputs = Inputs(
            cache=Cache(plan.cache, self.codec, self.lineage.key, model.pace),
            codec_name=model.codec.name,
            teacher=plan.teacher,
            depth_estimator=None if plan.has_true_depth else plan.spec.depth_estimator,
        )
        data_source = self.lineage.parts.shared["data set"].source  # never translated, so scores are measured again
        self.scorer = Scorer(self.spec.scoring, plan.cache, cluster.device, data_source)
        self.train_clips = long_enough(self.splits.train, self.codec.stride, model.chunk)

    @property
    def only_evaluates(self) -> bool:
        """Whether its models are the checkpoint as it is, so that rows save none of their own."""
        return self.plan.checkpoint is not None and not self.spec.train.steps

    def row_model(self, row: PlannedRow) -> RowModel:
        assert row.memory is not None
        config = self.spec.with_memory(row.memory)
        return RowModel(config=config, seed=row.seed, checkpoint=self.plan.checkpoint, weights=row.weights)

    def training(self, row: PlannedRow) -> Training:
        return Training(
            model=self.row_model(row),
            config=self.spec.train,
            objectives=row.objectives,
            clips=self.splits.train,
            inputs=self.inputs,
        )

    def video_maker(self, row: PlannedRow) -> VideoMaker:
        spec = self.spec
        job = Generation(
            seed=row.seed,
            tests=self.splits.tests_for(has_model=row.kind != "control"),
            score=spec.score,
            videos=Videos(row.folder(self.out), self.splits.perspective),
            device=self.cluster.device,
            shown=views.shown(self.splits.tests[MEMORY_TEST]),
        )
        if row.predictor is not None:
            return FunctionVideos(job=job, predictor=row.predictor)
        if row.model is not None:
            return ModelVideos(job=job, choice=row.model)
        if not row.reads_latents:
            return ControlVideos(job=job, name=row.name, codec=self.codec, pace=spec.model.pace)
        rolling_out: dict[str, Any] = {
            "job": job,
            "batch_size": spec.run.batch,
            "inputs": self.inputs,
            "swapped": row.swapped,
            "bfloat16": spec.train.bfloat16,
            "compiled": spec.run.compile,
            "save_every": spec.train.save_every,
        }
        if row.policy is not None:
            assert self.plan.causal is not None
            return PolicyVideos(
                checkpoint=self.plan.causal.folder,
                steps=self.plan.policy_steps,
                policy=row.policy,
                budget=spec.model.memory_frames,
                **rolling_out,
            )
        trained = None if self.only_evaluates else RowFolder(row.home(self.out)).checkpoint
        return MemoryVideos(start=self.row_model(row), trained=trained, **rolling_out)

    def provenance(self, row: PlannedRow) -> Provenance:
        """Return the row's parts, with the seeds that its stages are given."""
        found = self.lineage.of(row)
        if TRAINING in found:
            found[TRAINING] = attrs.evolve(found[TRAINING], seed=self.training(row).model.seed)
        if GENERATION in found:
            found[GENERATION] = attrs.evolve(found[GENERATION], seed=self.video_maker(row).job.seed)
        return found

    def fit_codec(self) -> None:
        """Fit a codec that learns, once for all processes."""
        if self.codec_is_ready:
            return
        with self.cluster.together():
            if self.cluster.is_main:
                self.inputs.fit_codec(self.splits.train)
        self.inputs.restore_codec()
        self.codec_is_ready = True

    def fill_caches(self, training: bool, share: Share) -> None:
        """Compute what rows have in common, for this process's `share` of the clips."""
        inputs, faults = self.inputs, Faults()
        teacher = inputs.build_teacher() if training else None
        for clip in share(self.train_clips if training else [], "encoding training clips"):
            with faults.caught():
                inputs.latents(clip, len(clip))
            try:
                if teacher is not None:
                    inputs.features(clip, teacher)
            except MemopsError:
                teacher = None  # it is left to fail its own rows
        for clip in share(self.splits.with_truth, "encoding and measuring test clips"):
            with faults.caught():
                if any(row.reads_latents for row in self.plan.rows):
                    inputs.latents(clip, clip.mark)
                self.scorer.floor(clip)
                if clip in self.splits.tests[MEMORY_TEST]:
                    self.scorer.since_seen(clip)
        faults.check()
