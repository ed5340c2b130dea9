"""MIND's protocol for one clip: observe the frames before its mark, and generate the rest."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import Cameras, Codec, Frames, Rollout, WorldModel
from memops.files.state import size_in_bytes
from memops.files.storage import read_tensors, write_tensors

from ..datasets import video
from ..datasets.clip import Clip, latent_count
from ..support.damaged_files import read_or_discard
from .videos import ChunkNote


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


@attrs.frozen(eq=False)
class Order:
    """`count` frames of a clip, to generate. With a `path`, latents are kept there as they come, and resumed."""

    clip: Clip
    context: Frames
    count: int
    text: Tensor | None = None
    path: Path | None = None
    with_sources: bool = False
    unit: float | None = None
    """A metre's length in the clip's poses, where that is known. Otherwise it is measured."""


def _unit(model: WorldModel, order: Order) -> float | None:
    """Find the poses' unit from the context, or else from the whole path, whose first steps may still gather speed."""
    if order.unit is not None:
        return order.unit
    clip, context, stride = order.clip, order.context, model.codec.stride
    ruler = model.ruler().after(context.cameras, context.depth)
    if (latents := latent_count(len(clip), stride)) > len(context):
        ruler = ruler.after(clip.conditions(len(context), latents, stride)[0])
    return None if ruler.unit is None or ruler.unit.isinf() else float(ruler.unit)


class _Progress:
    """An order's rollout, and what it has made so far."""

    def __init__(self, model: WorldModel, order: Order, seed: int) -> None:
        self.order, self.stride = order, model.codec.stride
        self.spans = chunks(order.clip.mark, order.count, self.stride, model.config.chunk)
        self.rollout = Rollout(model, seed=seed, clip=order.clip.name, text=order.text, unit=_unit(model, order))
        self.rollout.observe(order.context)
        self.made = (order.path and read_or_discard(order.path, Generated.load)) or Generated()
        self.is_saved = True

    def conditions(self, number: int) -> tuple[Cameras, Tensor]:
        return self.order.clip.conditions(*self.spans[number], self.stride)

    def replay(self, number: int) -> None:
        start, _ = self.spans[number]
        self.rollout.replay(self.order.clip.with_latents(self.made.latents[number], start, self.stride))

    def keep(self, number: int, frames: Frames, seconds: float, batch: int) -> None:
        rollout = self.rollout
        assert rollout.tokens is not None
        sources = rollout.sources if self.order.with_sources else None
        kept = [] if sources is None else sources[sources >= 0].unique().tolist()
        self.is_saved = False
        del self.made.notes[number:]
        self.made.latents[number:] = [frames.latents[0]]
        self.made.notes.append(ChunkNote(len(rollout.tokens), kept, seconds, rollout.backbone_seconds, batch))

    def save(self) -> None:
        if self.order.path and not self.is_saved:
            self.made.save(self.order.path)
            self.is_saved = True


def _advance(batch: Sequence[_Progress], number: int) -> None:
    """Unless all have that chunk, all make it, so that resuming never changes a batch and with it the rounding."""
    if all(number < len(clip.made.notes) for clip in batch):
        for clip in batch:
            clip.replay(number)
        return
    began = time.perf_counter()
    made = Rollout.step_together([clip.rollout for clip in batch], [clip.conditions(number) for clip in batch])
    seconds = (time.perf_counter() - began) / len(batch)
    for clip, frames in zip(batch, made):
        clip.keep(number, frames, seconds, len(batch))


def generate(
    model: WorldModel,
    orders: Sequence[Order],
    *,
    seed: int,
    save_every: float = 0.0,
    report: Callable[[int], None] = lambda _: None,
) -> list[Generated]:
    """The latents of several clips, as one batch. `report` hears how many chunks are done."""
    clips = [_Progress(model, order, seed) for order in orders]
    last_saved = time.monotonic()
    try:
        for number in range(max(len(clip.spans) for clip in clips)):
            _advance([clip for clip in clips if number < len(clip.spans)], number)
            report(number + 1)
            if time.monotonic() - last_saved >= save_every:
                for clip in clips:
                    clip.save()
                last_saved = time.monotonic()
    finally:
        for clip in clips:
            clip.save()
    return [attrs.evolve(clip.made, state_bytes=size_in_bytes(clip.rollout.state)) for clip in clips]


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
