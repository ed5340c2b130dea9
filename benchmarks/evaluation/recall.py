"""Recall: the share of the needed surface that lies in the frames which a memory kept. Nothing is trained."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import Codec, Frames, MemopsError, MemoryOperator, PatchEmbed, seeds
from memops.config import Choice
from memops.files.storage import load_strictly
from memops.registry import create
from memops.scale import Ruler

from ..datasets import visibility
from ..datasets.clip import Clip

_WIDTH, _PATCH = 64, 4
_PROBES = slice(1, None, 3)
"""The rows and columns of a target's depth map whose points stand for its surface."""

MemoryFactory = Callable[..., MemoryOperator]
"""Takes the keywords `width`, `latent_shape` and `budget`."""


def memory_factory(choice: Choice, weights: dict[str, Tensor] | None) -> MemoryFactory:
    def build(**sizes: Any) -> MemoryOperator:
        memory = create("operator", choice.name, choice.config, **sizes)
        if weights is not None:
            load_strictly(memory, weights, choice.name)
        return memory

    return build


class NoSources(MemopsError):
    """The memory does not say which frames it drew on."""


@attrs.frozen(eq=False)
class Question:
    """One read, for the frames `start` to `stop`. `sights` [start, P] says which frames show which needed points."""

    start: int
    stop: int
    sights: Tensor


@attrs.frozen
class Recall:
    """`share` is None if no read needed anything. `frames` is how many different frames a read kept, on average."""

    share: float | None
    frames: float


def _question(clip: Clip, depth: Tensor, start: int, stop: int, recent: int) -> Question:
    """Needed is what the targets show and the history showed, except in its `recent` newest frames."""
    cameras, targets = visibility.true_cameras(clip), slice(start, stop)
    known = depth[targets, _PROBES, _PROBES] > 0
    points = visibility.surface_points(cameras.take(targets), depth[targets])[:, _PROBES, _PROBES][known]
    _, sights = visibility.sights(cameras.take(slice(start)), depth[:start], points, visibility.depth_error(clip))
    if isinstance(clip.footage, visibility.Changing):
        since = clip.footage.current_since(targets, visibility.GRID)[:, _PROBES, _PROBES][known]
        sights &= torch.arange(start, device="cpu")[:, None] >= since
    needed = sights.any(0) & ~sights[-recent:].any(0)
    return Question(start, stop, sights[:, needed])


class Exam:
    """What a clip asks of any memory: one read a chunk from the mark on, with the true frames written between.

    The `codec` must make one latent of each frame. `memory_frames` is the budget, in frames of tokens, and `pace`
    scales the poses as a model's does.
    """

    def __init__(self, clip: Clip, codec: Codec, *, chunk: int, memory_frames: int, pace: float | None = None) -> None:
        depth = visibility.depth_maps(clip, len(clip))
        if depth is None:
            raise MemopsError(f"recall needs true depth, and the clip '{clip.name}' has none")
        self.clip, self.memory_frames, self.pace = clip, memory_frames, pace
        self.questions = [
            _question(clip, depth, start, min(start + chunk, len(clip)), recent=chunk)
            for start in range(clip.mark, len(clip), chunk)
        ]
        latents = torch.stack(list(codec.encode(clip.pixels(codec.size))))
        self._frames = clip.with_latents(latents, 0, stride=1)

    @functools.cached_property
    def _frames_with_depth(self) -> Frames:
        height, width = self._frames.latents.shape[3:]
        depth = visibility.depth_maps(self.clip, len(self.clip), (height, width))
        assert depth is not None
        return attrs.evolve(self._frames, depth=depth[None])

    @torch.no_grad()
    def kept(self, factory: MemoryFactory, seed: int = 0) -> list[Tensor]:
        """For each question, the different frames that an untrained memory drew on."""
        channels, height, width = self._frames.latents.shape[2:]
        with seeds.seeded(seed, "recall"):
            embed = PatchEmbed(_WIDTH, (channels, height, width), _PATCH)
            budget = self.memory_frames * embed.grid[0] * embed.grid[1]
            memory = factory(width=_WIDTH, latent_shape=(channels, height, width), budget=budget).eval()
            memory.setup(embed)
        frames = self._frames_with_depth if memory.needs_depth else self._frames

        state, written, kept, ruler = None, 0, [], Ruler(self.pace)
        for question in self.questions:
            # Copies, since every memory is shown the same frames.
            seen = frames.take(slice(written, question.start)).clone()
            target = frames.cameras.take(slice(question.start, question.stop)).clone()
            ruler = ruler.after(seen.cameras, seen.depth)
            state, written = memory.write(state, ruler.frames(seen), embed), question.start
            target = ruler.after(target).cameras(target)
            tokens = memory.read(state, target, embed, seeds.generator(seed, self.clip.name, written))
            kept.append(_named_frames(memory.sources(state, target, tokens), written))
        if not any(map(len, kept)):
            raise NoSources("it names no frames in Tokens.source or `sources`, so it has no recall")
        return kept

    def recall(self, factory: MemoryFactory, seed: int = 0) -> Recall:
        """Every needed point counts the same, whichever read needed it."""
        kept = self.kept(factory, seed)
        found = sum(int(question.sights[frames].any(0).sum()) for question, frames in zip(self.questions, kept))
        needed = sum(question.sights.shape[1] for question in self.questions)
        return Recall(found / needed if needed else None, fmean(map(len, kept)))


def _named_frames(sources: Tensor | None, history: int) -> Tensor:
    if sources is None:
        return torch.zeros(0, dtype=torch.long, device="cpu")
    frames = sources[sources >= 0].unique().cpu().long()
    if len(frames) and frames[-1] >= history:
        raise MemopsError(f"its sources name frame {int(frames[-1])}, and the history has only {history}")
    return frames
