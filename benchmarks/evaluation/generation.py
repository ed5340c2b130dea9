"""MIND's protocol for one clip: observe the frames before its mark, and generate the rest."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import Codec, Frames, Rollout, WorldModel
from memops.state import size_in_bytes
from memops.storage import read_tensors, write_tensors

from ..datasets import video
from ..datasets.clip import Clip, latent_count
from ..experiment.damage import read_or_discard


@attrs.frozen
class ChunkNote:
    """A chunk's number of memory tokens, the latents that it drew on, and its seconds in all and in the backbone."""

    tokens: int
    kept: list[int]
    seconds: float
    backbone: float


@attrs.define
class Generated:
    """Each chunk's latents [L, C, H, W] and its note, and the size of the memory's state after the last."""

    latents: list[Tensor] = attrs.field(factory=list)
    notes: list[ChunkNote] = attrs.field(factory=list)
    state_bytes: int = 0

    def save(self, path: Path) -> None:
        notes = [attrs.asdict(note) for note in self.notes]
        # An interruption may have come between a chunk's latents and its note.
        write_tensors(path, {str(i): self.latents[i] for i in range(len(notes))}, {"chunks": notes})

    @classmethod
    def load(cls, path: Path) -> "Generated":
        tensors, saved = read_tensors(path)
        notes = [ChunkNote(**note) for note in saved["chunks"]]
        return cls([tensors[str(i)] for i in range(len(notes))], notes)


def chunks(mark: int, count: int, stride: int, length: int) -> list[tuple[int, int]]:
    """The spans of latents that cover `count` frames from `mark`. Frames after the last whole latent get one more."""
    complete = latent_count(mark + count, stride)
    spans = [(start, min(start + length, complete)) for start in range(latent_count(mark, stride), complete, length)]
    if (mark + count - 1) % stride:
        spans.append((complete, complete + 1))
    return spans


def context_frames(clip: Clip, latents: Tensor, stride: int, depth: Tensor | None = None) -> Frames:
    """The context's latents [T, C, H, W], and perhaps its depth [T, h, w], with the clip's cameras."""
    return attrs.evolve(clip.with_latents(latents, 0, stride), depth=None if depth is None else depth[None])


def _note(rollout: Rollout, seconds: float, with_sources: bool) -> ChunkNote:
    assert rollout.tokens is not None
    sources = rollout.sources if with_sources else None
    kept = [] if sources is None else sources[sources >= 0].unique().tolist()
    return ChunkNote(len(rollout.tokens), kept, seconds, rollout.backbone_seconds)


def generate(
    model: WorldModel,
    clip: Clip,
    context: Frames,
    count: int,
    *,
    seed: int,
    text: Tensor | None,
    path: Path | None = None,
    save_every: float = 0.0,
    with_sources: bool = False,
    report: Callable[[int], None] = lambda _: None,
) -> Generated:
    """The latents of `count` frames. With a `path`, they are kept there as they come, and resumed from there."""
    stride = model.codec.stride
    rollout = Rollout(model, seed=seed, clip=clip.name, text=text)
    rollout.observe(context)
    made = (path and read_or_discard(path, Generated.load)) or Generated()
    stored, last_saved = len(made.notes), time.monotonic()
    try:
        for number, (start, stop) in enumerate(chunks(clip.mark, count, stride, model.config.chunk)):
            if number < len(made.notes):
                rollout.replay(clip.with_latents(made.latents[number], start, stride))
                continue
            began = time.perf_counter()
            made.latents.append(rollout.step(*clip.conditions(start, stop, stride)).latents[0])
            made.notes.append(_note(rollout, time.perf_counter() - began, with_sources))
            report(len(made.notes))
            if path and time.monotonic() - last_saved >= save_every:
                made.save(path)
                stored, last_saved = len(made.notes), time.monotonic()
    finally:
        if path and len(made.notes) > stored:
            made.save(path)
    made.state_bytes = size_in_bytes(rollout.state)
    return made


def decode(codec: Codec, context: Tensor, generated: list[Tensor], mark: int, count: int) -> Iterator[Tensor]:
    """Exactly the `count` frames from `mark` on. The decoder is warmed up on the end of the context."""
    lead = min(codec.lead_in, len(context))
    skip = mark - codec.stride * (len(context) - lead)
    return islice(codec.decode(chain(context[len(context) - lead :], *generated)), skip, skip + count)


def write_video(path: Path, frames: Iterable[Tensor], clip: Clip, codec: Codec) -> None:
    """In the shape of the truth, so that cropping either to a scoring size keeps them aligned."""
    size = video.in_shape_of(codec.size, clip.footage.info.size)
    with torch.no_grad():
        video.write(path, (video.resize(frame, size) for frame in frames), clip.fps)
