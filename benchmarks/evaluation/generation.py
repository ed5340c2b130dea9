"""MIND's protocol for one clip: observe the frames before its mark, and generate the rest."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import Chunk, Codec, Rollout, WorldModel
from memops.state import size_in_bytes
from memops.storage import read_tensors, write_tensors

from ..datasets import video
from ..datasets.clip import Clip, latent_count


def chunks(mark: int, count: int, stride: int, length: int) -> list[tuple[int, int]]:
    """The spans of latents that cover `count` frames from `mark`. Frames after the last whole latent get one more."""
    whole = latent_count(mark + count, stride)
    spans = [(start, min(start + length, whole)) for start in range(latent_count(mark, stride), whole, length)]
    return spans + [(whole, whole + 1)] * bool((mark + count - 1) % stride)


class _Timed(Rollout):
    backbone_seconds = 0.0

    def _sample(self, chunk: Chunk, noise: Tensor) -> Tensor:
        began = time.perf_counter()
        latents = super()._sample(chunk, noise).cpu()  # the copy waits for a GPU
        self.backbone_seconds = time.perf_counter() - began
        return latents


def generate(
    model: WorldModel,
    clip: Clip,
    context: Tensor,
    count: int,
    *,
    seed: int,
    text: Tensor | None,
    path: Path,
    save_every: float,
    report: Callable[[int], None] = lambda _: None,
) -> tuple[list[Tensor], dict[str, Any]]:
    """Each chunk's latents, and notes on cost. They are kept at `path` as they come, and resumed from there."""
    stride = model.codec.stride
    rollout = _Timed(model, seed=seed, clip=clip.name, text=text)
    rollout.observe(clip.with_latents(context, 0, stride))
    saved, notes = read_tensors(path) if path.exists() else ({}, {"chunks": []})
    done: list[tuple[Tensor, Any]] = [(saved[str(i)], note) for i, note in enumerate(notes["chunks"])]
    stored, since = len(done), time.monotonic()

    def save() -> None:
        if len(done) > stored:
            latents, remarks = zip(*done)
            write_tensors(path, {str(i): x for i, x in enumerate(latents)}, {"chunks": remarks})

    try:
        for number, (start, stop) in enumerate(chunks(clip.mark, count, stride, model.config.chunk)):
            if number < len(done):
                frames = clip.with_latents(done[number][0], start, stride)
                rollout.observe(attrs.evolve(frames, observed=~frames.observed))
                rollout.chunk += 1
                continue
            began = time.perf_counter()
            latents = rollout.step(*clip.conditions(start, stop, stride)).latents[0]
            seconds, tokens = time.perf_counter() - began, rollout.tokens
            assert tokens is not None
            kept = [] if tokens.source is None else tokens.source[tokens.source >= 0].unique().tolist()
            note = {"tokens": len(tokens), "kept": kept, "seconds": seconds, "backbone": rollout.backbone_seconds}
            done.append((latents, note))
            report(len(done))
            if time.monotonic() - since >= save_every:
                save()
                stored, since = len(done), time.monotonic()
    finally:
        save()
    return [x for x, _ in done], {"chunks": [note for _, note in done], "state_bytes": size_in_bytes(rollout.state)}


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
