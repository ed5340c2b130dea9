"""Roll out a causal model under a cache policy."""

import functools
import time
from collections import defaultdict
from pathlib import Path

import attrs
import torch

from memops import CachePolicy, Cameras, Frames, create_policy, seeds
from memops.causal.model import CausalModel
from memops.causal.rollout import CausalRollout
from memops.config import Choice

from ...datasets.clip import Clip
from ...support.damaged_files import read_or_discard
from ...training.acceleration import inference
from ...training.inputs import Inputs
from .. import generation
from ..stage import VideoMaker
from ..videos import ChunkNote, Notes


@attrs.define(eq=False)
class _Video:
    """One clip of a batch: the blocks made so far, and the most bytes that its cache has held."""

    clip: Clip
    context: Frames
    partial: Path
    made: generation.Generated
    device_bytes: int = 0
    host_bytes: int = 0


@attrs.frozen(eq=False, slots=False, kw_only=True)
class PolicyVideos(VideoMaker):
    """All policies share the model in the folder `checkpoint`. A `swapped` row is handed another clip's context."""

    checkpoint: Path
    steps: int | None
    """Denoising steps a block, in place of the model's own."""
    policy: Choice
    budget: int
    inputs: Inputs
    swapped: bool
    bfloat16: bool
    compiled: bool
    save_every: float

    @functools.cached_property
    def model(self) -> CausalModel:
        settings = {} if self.steps is None else {"sampler.steps": self.steps, "sampler.levels": ()}
        return CausalModel.from_pretrained(self.checkpoint, settings=settings)

    @functools.cached_property
    def _policy(self) -> CachePolicy:
        with seeds.seeded("policy", self.job.seed):
            return create_policy(self.policy.name, budget=self.budget, **self.policy.config)

    def make(self, test: str, clips: list[Clip], missing: list[Clip]) -> None:
        """Roll out together the clips whose blocks line up, all of them, so that their rounding is always the same."""
        groups = defaultdict(list)
        for clip in clips:
            groups[clip.mark, self.job.count(test, clip)].append(clip)
        for (mark, count), group in groups.items():
            if not any(clip in missing for clip in group):
                continue
            videos = [self._video(test, clip) for clip in group]
            spans = generation.chunks(mark, count, self.inputs.codec.stride, self.model.config.block)
            with inference(self.model, self.job.device, self.bfloat16, self.compiled):  # type: ignore[arg-type]
                self._roll_out(videos, spans)
            for video in videos:
                if video.clip in missing:
                    self._write(test, video, count)

    def _video(self, test: str, clip: Clip) -> _Video:
        context = self.inputs.context(
            clip, self._policy.needs_depth, self.job.donor(test, clip) if self.swapped else None
        )
        partial = self.job.videos.partial(test, clip)
        return _Video(
            clip, context, partial, read_or_discard(partial, generation.Generated.load) or generation.Generated()
        )

    def _start(self, videos: list[_Video], length: int) -> CausalRollout:
        """Make a rollout that has observed each clip's context."""
        texts = [self.inputs.text(video.clip, self.model.backbone) for video in videos]
        rollout = CausalRollout(
            self.model,
            self._policy,
            seed=[seeds.derive(self.job.seed, video.clip.name) for video in videos],
            text=torch.cat([text for text in texts if text is not None]) if self.model.has_text else None,
            length=length,
        )
        rollout.cache.seed = self.job.seed  # so that a policy's draws do not depend on which clip leads the batch
        context = Frames.cat([video.context for video in videos], 0)
        rollout.observe(context.latents, context.cameras, context.depth)
        return rollout

    def _roll_out(self, videos: list[_Video], spans: list[tuple[int, int]]) -> None:
        """Replay the blocks that all the clips have saved, and generate the rest."""
        rollout = self._start(videos, length=spans[-1][1])
        saved, last_saved = min(len(video.made.notes) for video in videos), time.monotonic()
        for video in videos:
            del video.made.notes[saved:], video.made.latents[saved:]
        try:
            for number, span in enumerate(spans):
                cameras = Cameras.cat(
                    [video.clip.conditions(*span, self.inputs.codec.stride)[0] for video in videos], 0
                )
                if number < saved:
                    rollout.replay(torch.stack([video.made.latents[number] for video in videos]), cameras)
                else:
                    _step(rollout, videos, cameras)
                for video, usage in zip(videos, rollout.cache.usage()):
                    video.device_bytes = max(video.device_bytes, usage.device_bytes)
                    video.host_bytes = max(video.host_bytes, usage.host_bytes)
                if time.monotonic() - last_saved >= self.save_every:
                    _save(videos)
                    last_saved = time.monotonic()
        finally:
            _save(videos)

    def _write(self, test: str, video: _Video, count: int) -> None:
        codec, clip = self.inputs.codec, video.clip
        frames = generation.decode(codec, video.context.latents[0], video.made.latents, clip.mark, count)
        generation.write_video(self.job.videos.path(test, clip), frames, clip, codec)
        _, rows, columns = codec.latent_shape
        tokens_a_latent = rows * columns // self.model.backbone.config.patch**2
        notes = Notes(
            chunks=video.made.notes,
            budget=self.budget * tokens_a_latent if self._policy.bounded else None,
            device_bytes=video.device_bytes,
            host_bytes=video.host_bytes,
        )
        self.job.videos.finish(test, clip, notes)


def _step(rollout: CausalRollout, videos: list[_Video], cameras: Cameras) -> None:
    """Generate a block of each video, and note what it attended to."""
    began = time.perf_counter()
    latents = rollout.step(cameras)
    seconds = (time.perf_counter() - began) / len(videos)
    for video, own, attended, usage in zip(videos, latents, rollout.cache.attended(), rollout.cache.usage()):
        video.made.latents.append(own)
        video.made.notes.append(ChunkNote(usage.tokens, attended, seconds, seconds, len(videos)))


def _save(videos: list[_Video]) -> None:
    for video in videos:
        video.made.save(video.partial)
