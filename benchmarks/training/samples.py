"""Training samples, as a function of the seed and the step alone."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from memops import Cameras, Frames, seeds
from memops.learner import Batch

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
        return 1 if rng.random() < self.config.context_dropout else int(rng.integers(longest // 4, longest) + 1)

    def _frames(self, item: Encoded, start: int, count: int) -> Frames:
        return item.clip.with_latents(item.latents[start : start + count], start, self.stride)

    def _one(self, step: int, index: int, length: int, features: Collection[str]) -> dict[str, Any]:
        rng = np.random.default_rng(seeds.derive(self.seed, step, index))
        item = self.clips[rng.integers(np.searchsorted(self.lengths, length + self.chunk), len(self.clips))]
        start = int(rng.integers(item.latents.shape[0] - length - self.chunk + 1))
        # A replay asks for frames that are in the history, which teaches reading long before revisits would.
        replay = rng.random() < self.config.replay
        first = start + (int(rng.integers(length - self.chunk + 1)) if replay and length > self.chunk else length)
        probe, blank = int(rng.integers(length)), rng.random() < self.config.text_dropout
        history, target = self._frames(item, start, length), self._frames(item, first, self.chunk)
        noise = torch.from_numpy(rng.standard_normal(target.latents.shape, dtype=np.float32))
        sample = {
            "noise": noise,
            # One level from each of `batch` equal ranges, which steadies the gradient.
            "level": torch.tensor([(index + rng.random()) / self.config.batch]),
            "probe": history.cameras.take(slice(probe, probe + 1)),
        }
        if self.config.recolour:
            history, target = _recoloured(rng, history, target)
        if self.config.drift:
            history = _drifted(rng, history, self.config.drift)
        if item.text is not None:
            sample["text"] = item.text[:][None] * (not blank)
        if item.features is not None:
            spans = {"history": slice(start + probe, start + probe + 1), "target": slice(first, first + self.chunk)}
            sample |= {f"{name} features": item.features[spans[name]][None] for name in features}
        return sample | {"history": history, "target": target}

    def batch(self, step: int, indices: Sequence[int], features: Collection[str] = ()) -> Batch:
        """Part of a step's global batch, with the teacher's features for "history" or "target" frames."""
        length = self.history_length(step)
        samples = [self._one(step, index, length, features) for index in indices]
        parts = {name: [sample[name] for sample in samples] for name in samples[0]}
        return Batch(
            history=Frames.cat(parts["history"], 0),
            target=Frames.cat(parts["target"], 0),
            noise=torch.cat(parts["noise"]),
            level=torch.cat(parts["level"]),
            probe=Cameras.cat(parts["probe"], 0),
            features={name: torch.cat(parts[f"{name} features"]) for name in features},
            text=torch.cat(parts["text"]) if "text" in parts else None,
            read_seed=seeds.derive(self.seed, step, "read"),
        )


def _recoloured(rng: np.random.Generator, *parts: Frames) -> list[Frames]:
    """Shuffle, scale and shift the channels of thumbnails, so that a few clips cannot be learned by heart."""
    order = torch.from_numpy(rng.permutation(3))
    gain = float(rng.uniform(0.7, 1.5) * rng.choice([-1, 1], p=[0.3, 0.7]))
    shift = torch.tensor(rng.normal(0, 0.2) + rng.normal(0, 0.1, (3, 1, 1)), dtype=torch.float32)
    centre = parts[0].latents.mean()
    return [attrs.evolve(part, latents=(part.latents[:, :, order] - centre) * gain + centre + shift) for part in parts]


def _drifted(rng: np.random.Generator, history: Frames, strength: float) -> Frames:
    """Usually, pass the newest frames off as generated, and add to them one error that grows with time.

    A model that has only seen true history copies its own errors, and over hundreds of chunks they take over.
    """
    count = int(rng.integers(len(history))) if rng.random() < 0.75 else 0
    if not count:
        return history
    growth = (torch.arange(count + 1 - len(history), count + 1).clamp_min(0) / count).sqrt() * rng.random()
    shape = history.latents.shape[2:]
    pattern, tint = (rng.standard_normal(size, dtype=np.float32) for size in (shape, (shape[0], 1, 1)))
    error = strength * growth.view(-1, 1, 1, 1) * torch.from_numpy(pattern + tint)
    return attrs.evolve(history, latents=history.latents + error, observed=(growth == 0)[None])
