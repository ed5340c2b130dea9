"""What all rows of a run share: the codec, the caches, the scorer, and their provenance."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from memops import Backbone, Codec, Estimator, Frames, MemopsError, Teacher, WorldModel, seeds
from memops.config import Choice
from memops.errors import one_line
from memops.registry import create
from memops.storage import load_strictly, read_tensors, write_tensors

from ..datasets.base import MEMORY_TEST, TRAIN
from ..datasets.clip import Clip, latent_count
from ..evaluation import generation
from ..evaluation.scoring import Scorer
from ..planning import teacher_choice
from ..planning.plan import Plan
from ..planning.rows import PlannedRow
from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard
from ..support.faults import Faults
from ..support.messages import log
from ..training.arrays import Array
from ..training.cache import Cache
from ..training.processes import Cluster
from .row_provenance import Lineage

Share = Callable[[Sequence[Clip], str], Iterable[Clip]]
"""Of the clips in a stage with this title, those that one process is to take."""


@contextmanager
def blaming(component: str) -> Iterator[None]:
    """An error in the block names the component that raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the system's own, such as a full disk
        raise MemopsError(f"{component}: {one_line(error)}") from error


def _build_codec(plan: Plan) -> Codec:
    model = plan.spec.model
    with seeds.seeded("codec"):
        codec = create("codec", model.codec.name, model.codec.config, size=model.size, base=model.base)
    if plan.checkpoint and (path := plan.checkpoint.folder / "codec.safetensors").exists():
        codec.restore(read_tensors(path)[0], path)
    return codec


class Experiment:
    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster = plan, cluster
        self.spec, self.splits, self.out = plan.spec, plan.splits, plan.out
        self.codec = _build_codec(plan)
        self.codec.device = cluster.device
        self.codec_is_ready = plan.checkpoint is not None or not self.codec.needs_fitting
        self.lineage = Lineage(plan, self.codec)
        data_source = self.lineage.shared["data set"].source
        self.cache = Cache(plan.cache, self.codec, self.lineage.shared["codec"], data_source)
        self.scorer = Scorer(self.spec.scoring, plan.cache, cluster.device, data_source)
        chunk = self.spec.model.chunk
        self.train_clips = [clip for clip in self.splits.train if latent_count(len(clip), self.codec.stride) > chunk]

    def fit_codec(self) -> None:
        """A codec that learns is fitted once on the training clips, and its weights are cached."""
        if self.codec_is_ready:
            return
        path = self.plan.cache / "codecs" / f"{fingerprint(self.cache.codec_part.key, self.codec.size)}.safetensors"
        with self.cluster.together():
            if self.cluster.is_main and read_or_discard(path, read_tensors) is None:
                log.info(f"fitting the codec on the {TRAIN} clips")
                self.codec.fit([functools.partial(clip.pixels, self.codec.size) for clip in self.splits.train])
                write_tensors(path, self.codec.stored())
        self.codec.restore(read_tensors(path)[0], path)
        self.codec_is_ready = True

    def build_teacher(self) -> Teacher | None:
        """Its weights load on first use, and are freed with it."""
        return None if self.plan.teacher is None else teacher_choice.build(self.plan.teacher, self.spec)

    def features(self, clip: Clip, teacher: Teacher) -> Array:
        assert self.lineage.teacher is not None
        with blaming(f"teacher '{self.lineage.teacher.name}'"):
            return self.cache.features(clip, teacher, self.lineage.teacher)

    def latents(self, clip: Clip, frames: int) -> Array:
        with blaming(f"codec '{self.spec.model.codec.name}', clip '{clip.name}'"):
            return self.cache.latents(clip, frames)

    @functools.cached_property
    def _depth_estimator(self) -> Estimator | None:
        choice = self.spec.depth_estimator
        return None if self.lineage.true_depth else create("estimator", choice.name, choice.config)

    def depth(self, clip: Clip, frames: int) -> Array:
        with blaming(f"the depth of clip '{clip.name}'"):
            return self.cache.depth(clip, frames, self.lineage.depth, self._depth_estimator)

    def texts(self, clips: Sequence[Clip], backbone: Backbone) -> list[Array] | None:
        return self.cache.texts(clips, backbone, self.lineage.shared["backbone"])

    def text(self, clip: Clip, backbone: Backbone) -> Tensor | None:
        """[1, tokens, channels]"""
        texts = self.texts([clip], backbone)
        return None if texts is None else texts[0][:][None]

    def context(self, clip: Clip, with_depth: bool, donor: Clip | None = None) -> Frames:
        """What a model observes of a clip. With a `donor`, that clip's pictures stand at this one's cameras."""
        source, stride = donor or clip, self.codec.stride
        latents = self.latents(source, source.mark)[:]
        places = [place % len(latents) for place in range(latent_count(clip.mark, stride))]
        depth = self.depth(source, source.mark)[:][places] if with_depth else None
        return generation.context_frames(clip, latents[places], stride, depth)

    def starting_model(self, memory: Choice, seed: int = 0) -> WorldModel:
        config = self.spec.with_memory(memory)
        if self.plan.checkpoint:
            return self.plan.checkpoint.load(config, self.codec)
        return WorldModel.initial(config, seed, self.codec)

    def model_to_train(self, row: PlannedRow) -> WorldModel:
        assert row.memory is not None
        model = self.starting_model(row.memory, row.seed)
        if row.weights is not None:
            sizes = {name: getattr(model.memory, name) for name in ("width", "latent_shape", "budget")}
            load_strictly(model.memory, row.weights, f"the instance of '{row.name}' must be built with {sizes}, but")
        return model

    def fill_caches(self, training: bool, share: Share) -> None:
        """What rows have in common, for this process's `share` of the clips."""
        teacher, faults = self.build_teacher() if training else None, Faults()
        for clip in share(self.train_clips if training else [], "encoding training clips"):
            with faults.caught():
                self.latents(clip, len(clip))
            try:
                if teacher is not None:
                    self.features(clip, teacher)
            except MemopsError:
                teacher = None  # it is left to fail its own rows
        for clip in share(self.splits.with_truth, "encoding and measuring test clips"):
            with faults.caught():
                self.latents(clip, clip.mark)
                self.scorer.floor(clip)
                if clip in self.splits.tests[MEMORY_TEST]:
                    self.scorer.since_seen(clip)
        faults.check()
