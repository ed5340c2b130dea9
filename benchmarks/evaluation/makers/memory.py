"""Roll out a world model with a memory."""

import functools
from pathlib import Path

import attrs

from memops import WorldModel

from ...datasets.base import MEMORY_TEST
from ...datasets.clip import Clip
from ...training.acceleration import inference
from ...training.checkpoint import RowModel
from ...training.inputs import Inputs
from .. import generation, timing
from ..stage import VideoMaker
from ..videos import Notes


@attrs.frozen(eq=False, slots=False, kw_only=True)
class MemoryVideos(VideoMaker):
    """Rollouts always come from saved weights, in `trained`, so that a resumed run makes the same ones.

    A `swapped` row is handed another clip's context.
    """

    start: RowModel
    trained: Path | None
    inputs: Inputs
    swapped: bool
    bfloat16: bool
    compiled: bool
    save_every: float

    @functools.cached_property
    def model(self) -> WorldModel:
        return self.start.trained(self.inputs.codec, self.trained)

    def _order(self, test: str, clip: Clip) -> generation.Order:
        donor = self.job.donor(test, clip) if self.swapped else None
        return generation.Order(
            clip=clip,
            context=self.inputs.context(clip, self.model.memory.needs_depth, donor),
            count=self.job.count(test, clip),
            text=self.inputs.text(clip, self.model.backbone),
            path=self.job.videos.partial(test, clip),
            with_sources=clip in self.job.shown,
        )

    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        """Roll the whole batch out, even for one missing video, so that its rounding is always the same."""
        job, codec, model = self.job, self.inputs.codec, self.model
        orders = [self._order(test, clip) for clip in clips]
        is_timed = test == MEMORY_TEST and clips == job.tests[test][:1] and not self.swapped
        with inference(model, job.device, self.bfloat16, compiled=False):  # the first batch: nothing is compiled yet
            flops = timing.chunk_flops(model, orders[0], job.seed) if is_timed else None
        with inference(model, job.device, self.bfloat16, self.compiled):
            made = generation.generate(model, orders, seed=job.seed, save_every=self.save_every)
            repeats = timing.chunk_repeats(model, orders[0], job.seed) if is_timed else None
        parameters = sum(parameter.numel() for parameter in model.memory.parameters())
        for clip, order, own in zip(clips, orders, made):
            if clip in missing:
                frames = generation.decode(codec, order.context.latents[0], own.latents, clip.mark, order.count)
                generation.write_video(job.videos.path(test, clip), frames, clip, codec)
                notes = Notes(
                    chunks=own.notes,
                    repeats=repeats,
                    flops=flops,
                    state_bytes=own.state_bytes,
                    budget=model.memory.budget,
                    parameters=parameters,
                )
                job.videos.finish(test, clip, notes)
