"""Training samples, as a function of the seed and the step alone."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import Cameras, Frames, seeds
from memops.nn.flow import shifted
from memops.nn.learner import Batch

from ..datasets.clip import Clip
from .cache import Array
from .config import TrainConfig


@attrs.frozen
class Encoded:
    """A training clip with its cached arrays."""

    clip: Clip
    latents: Array
    features: Array | None
    text: Array | None
    depth: Array | None = None
    """True z-depth [latents, h, w]. It goes into the history, and never into the targets."""


class Samples:
    """Every memory, process count and restart gets the same clips, windows, noise and noise levels."""

    def __init__(self, clips: Sequence[Encoded], config: TrainConfig, chunk: int, stride: int, seed: int) -> None:
        self.config, self.chunk, self.stride, self.seed = config, chunk, stride, seed
        self.clips = sorted(clips, key=lambda item: item.latents.shape[0])
        self.lengths = np.array([item.latents.shape[0] for item in self.clips])

    def history_length(self, step: int) -> int:
        """One length for the whole global batch, so that nothing is padded."""
        rng = np.random.default_rng(seeds.derive(self.seed, step, "history"))
        longest = int(np.median(self.lengths)) - self.chunk  # at least half of the clips can supply it
        longest = min(longest, self.config.max_history or longest)
        if rng.random() < self.config.context_dropout:
            return 1
        return int(rng.integers(longest // 4, longest)) + 1

    def own_length(self, step: int) -> int:
        """How many of the history's newest latents the model generates: whole chunks, after at least one true frame."""
        rng = np.random.default_rng(seeds.derive(self.seed, step, "own"))
        if rng.random() >= self.config.own_history:
            return 0
        room = (self.history_length(step) - 1) // self.chunk
        return self.chunk * min(int(rng.integers(self.config.own_chunks)) + 1, room)

    def _frames(self, item: Encoded, start: int, count: int) -> Frames:
        return item.clip.with_latents(item.latents[start : start + count], start, self.stride)

    def _one(self, step: int, index: int, length: int, own: int, features: Collection[str]) -> dict[str, Any]:
        """A sample's parts. Seeded results depend on the order of these draws, so a new one goes last."""
        rng = np.random.default_rng(seeds.derive(self.seed, step, index))
        first_long_enough = np.searchsorted(self.lengths, length + self.chunk)
        item = self.clips[rng.integers(first_long_enough, len(self.clips))]
        start = int(rng.integers(item.latents.shape[0] - length - self.chunk + 1))
        # A replay asks for frames that are in the history, which teaches reading long before revisits would.
        replay = rng.random() < self.config.replay
        first = start + length
        if replay and length > self.chunk:
            first = start + int(rng.integers(length - self.chunk + 1))
        probe = int(rng.integers(length))
        drop_text = rng.random() < self.config.text_dropout

        history = self._frames(item, start, length)
        if item.depth is not None:
            history = attrs.evolve(history, depth=item.depth[start : start + length][None])
        target = self._frames(item, first, self.chunk)
        noise = _noise(rng, target.latents.shape)
        # One level from each of `batch` equal ranges, which steadies the gradient.
        level = (index + rng.random()) / self.config.batch
        sample = {
            "noise": noise,
            "level": torch.tensor([shifted(level, self.config.noise_shift)], device="cpu"),
            "probe": history.cameras.take(slice(probe, probe + 1)),
        }
        if self.config.recolour:
            history, target = _recoloured(rng, history, target)
        if self.config.drift:
            history = _drifted(rng, history, self.config.drift)
        if own:
            sample["own noise"] = _noise(rng, (1, own, *noise.shape[2:]))
        if item.text is not None:
            text = item.text[:][None]
            sample["text"] = torch.zeros_like(text) if drop_text else text
        if item.features is not None:
            spans = {"history": slice(start + probe, start + probe + 1), "target": slice(first, first + self.chunk)}
            sample |= {f"{name} features": item.features[spans[name]][None] for name in features}
        return sample | {"history": history, "target": target}

    def batch(self, step: int, indices: Sequence[int], features: Collection[str] = ()) -> Batch:
        """Part of a step's global batch, with the teacher's features for "history" or "target" frames."""
        length, own = self.history_length(step), self.own_length(step)
        samples = [self._one(step, index, length, own, features) for index in indices]
        parts = {name: [sample[name] for sample in samples] for name in samples[0]}
        return Batch(
            history=Frames.cat(parts["history"], 0),
            target=Frames.cat(parts["target"], 0),
            noise=torch.cat(parts["noise"]),
            level=torch.cat(parts["level"]),
            probe=Cameras.cat(parts["probe"], 0),
            features={name: torch.cat(parts[f"{name} features"]) for name in features if f"{name} features" in parts},
            text=torch.cat(parts["text"]) if "text" in parts else None,
            read_seed=seeds.derive(self.seed, step, "read"),
            own_noise=torch.cat(parts["own noise"]) if own else None,
            loss=self.config.loss,
        )


def _noise(rng: np.random.Generator, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def _recoloured(rng: np.random.Generator, *parts: Frames) -> list[Frames]:
    """Shuffle, scale and shift the channels of thumbnails, so that a few clips cannot be learned by heart."""
    order = torch.from_numpy(rng.permutation(3))
    gain = float(rng.uniform(0.7, 1.5) * rng.choice([-1, 1], p=[0.3, 0.7]))
    shift = torch.from_numpy(rng.normal(0, 0.2) + rng.normal(0, 0.1, (3, 1, 1))).float()
    centre = parts[0].latents.mean()
    offset = centre * (1 - gain) + shift
    return [attrs.evolve(part, latents=part.latents.index_select(2, order).mul_(gain).add_(offset)) for part in parts]


def _drifted(rng: np.random.Generator, history: Frames, strength: float) -> Frames:
    """Usually, pass the newest frames off as generated, and add to them one error that grows with time.

    A model that has only seen true history copies its own errors, and over hundreds of chunks they take over.
    """
    count = int(rng.integers(len(history))) if rng.random() < 0.75 else 0
    if not count:
        return history
    since_last_true = torch.arange(count + 1 - len(history), count + 1, device="cpu").clamp_min(0)
    growth = (since_last_true / count).sqrt() * rng.random()
    shape = history.latents.shape[2:]
    pattern = _noise(rng, shape)
    tint = _noise(rng, (shape[0], 1, 1))
    error = strength * growth.view(-1, 1, 1, 1) * (pattern + tint)
    observed = (growth == 0)[None]
    depth = None if history.depth is None else history.depth * observed[..., None, None]
    return attrs.evolve(history, latents=history.latents + error, observed=observed, depth=depth)
