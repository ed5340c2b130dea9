"""Time stages of the work on one core, in whichever checkout is on `PYTHONPATH`: this one, or the last release.

It reads a stage's name from each line of its input, and answers with the CPU seconds. Its argument is a folder of
models, which the first checkout to need one writes, so that both have the same settings.
"""

import functools
import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import attrs
import torch

from benchmarks.datasets.clip import Clip
from benchmarks.evaluation.metrics.ssim import ssim
from benchmarks.speed.workloads import Size, Workload, walk
from benchmarks.training import loop
from benchmarks.training.config import TrainConfig
from benchmarks.training.samples import Encoded, Samples
from memops import Frames, Rollout, WorldModel, create_objective, prune
from memops.config import Choice

Call = Callable[[], Any]
STEP = Size(width=384, layers=4, frames=8, pixels=(128, 256), keep=8)
"""1,024 memory, 1,024 target and 512 text tokens."""
ENCODER = Size(width=128, layers=1, pixels=(128, 256), text_width=8)
"""The paper's 200 frames into 20, with about as many tokens a frame as channels."""
_LATENTS, _GRID, _CHANNELS = 64, (4, 5), 12
_TRAINING = {"steps": 8, "batch": 8, "micro_batch": 8, "muon_rate": 0.01, "recompute": False, "loss": "clean"}


def _small_model(memory: str) -> WorldModel:
    folder = Path(sys.argv[1], memory)
    if not folder.exists():
        resolve = importlib.import_module("benchmarks.experiment.resolver").resolve  # the release's
        WorldModel.initial(resolve("cpu", {}).with_memory(Choice(memory))).save_pretrained(folder)
    return WorldModel.from_pretrained(folder)


def _frames(model: WorldModel) -> Frames:
    shape = model.codec.latent_shape
    return Frames(torch.randn(1, _LATENTS, *shape), walk(_LATENTS), depth=torch.full((1, _LATENTS, *shape[1:]), 3.0))


def _training(memory: str) -> Call:
    model = _small_model(memory)
    frames = _frames(model)
    clip = Clip("walk", None, frames.cameras, torch.zeros(_LATENTS, 4, dtype=torch.long), mark=_LATENTS)  # type: ignore[arg-type]
    arrays: list[Any] = [frames.latents[0], torch.randn(_LATENTS, *_GRID, _CHANNELS), None]
    samples = Samples([Encoded(clip, *arrays)], TrainConfig(**_TRAINING), chunk=2, stride=1, seed=0)  # type: ignore[arg-type]
    sizes: dict[str, Any] = {"width": model.backbone.width, "grid": _GRID, "channels": _CHANNELS}
    objectives = {name: create_objective(name, head_width=64, heads=2, **sizes) for name in model.memory.objectives}
    watcher: Any = SimpleNamespace(note=lambda *_: None, is_due=lambda _: False)

    @torch.enable_grad()
    def train() -> None:
        with tempfile.TemporaryDirectory() as folder:
            learner = loop.Learner(model, objectives)  # through `loop`, since the two checkouts keep it elsewhere
            loop.train(learner, samples, loop.Cluster("cpu"), Path(folder, "snapshot"), watcher)

    return train


def _rollout(memory: str) -> Call:
    model = _small_model(memory)
    rollout, path = Rollout(model), walk(2, seed=1)
    rollout.observe(_frames(model))
    return lambda: [rollout.fork().step(path) for _ in range(20)]


def _ssim() -> Call:
    a, b = torch.rand(2, 1, 3, 720, 1280)
    return lambda: [ssim(a, b) for _ in range(5)]


def _pruning() -> Call:
    cameras = walk(1088)
    return lambda: [prune(cameras, 200) for _ in range(5)]


STAGES: dict[str, Callable[[], Call]] = {
    "pruning 1,088 latents to 200": _pruning,
    "GIM's encoder": lambda: Workload(ENCODER).encoder,
    "a denoising step": lambda: Workload(STEP).step(),
    "a chunk with cached memory": lambda: (
        Workload(attrs.evolve(STEP, steps=4), memory_attention="cached").denoise_chunk
    ),
    "chunk 100 of a rollout": lambda: Workload(attrs.evolve(STEP, steps=2)).rollout_chunk(100),
    "SSIM at 1280×720": _ssim,
}
for name in ("gim", "context-as-memory", "framepack", "ssm"):
    STAGES[f"training the small {name}"] = functools.partial(_training, name)
    STAGES[f"a rollout of the small {name}"] = functools.partial(_rollout, name)


@torch.no_grad()
def main() -> None:
    built = functools.cache(lambda stage: STAGES[stage]())
    for line in sys.stdin:
        call = built(line.strip())
        began = time.process_time()
        call()
        print(time.process_time() - began, flush=True)


if __name__ == "__main__":
    main()
